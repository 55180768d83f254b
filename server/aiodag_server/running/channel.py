"""The controller and a front end call each other's methods over a socket that only they hold."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
import socket
import struct
from typing import Any

from aiodag_server.errors import report_of

_SIZE = struct.Struct("<Q")


class ChannelError(Exception):
    """The other process raised, or is gone."""


class GoneError(ChannelError):
    pass


class Channel:
    def __init__(self, sock: socket.socket, answerer: object) -> None:
        """The other end's calls go to the coroutines of `answerer` whose names begin with `on_`."""
        self._answerer = answerer
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answers: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count()
        self._connecting = asyncio.ensure_future(asyncio.open_unix_connection(sock=sock))
        self.life = asyncio.create_task(self._read())

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.life.done():
            raise GoneError("its process is gone")
        reply = self._calls[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        try:
            await self._send(number, method, arguments)
            return await reply
        finally:
            del self._calls[number]

    async def _send(self, *message: Any) -> None:
        data, (_, writer) = pickle.dumps(message), await asyncio.shield(self._connecting)
        if not writer.is_closing():
            writer.write(_SIZE.pack(len(data)) + data)

    async def _read(self) -> None:
        reader, writer = await self._connecting
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    (size,) = _SIZE.unpack(await reader.readexactly(_SIZE.size))
                    self._on_message(*pickle.loads(await reader.readexactly(size)))
        finally:
            writer.close()
            for task in self._answers:
                task.cancel()
            for reply in self._calls.values():
                if not reply.done():
                    reply.set_exception(GoneError("its process is gone"))

    def _on_message(self, number: int, method: str | None, value: Any) -> None:
        if method is not None:
            self._answers.add(task := asyncio.create_task(self._answer(number, method, value)))
            task.add_done_callback(self._answers.discard)
        elif (reply := self._calls.get(number)) and not reply.done():
            reply.set_exception(value) if isinstance(value, ChannelError) else reply.set_result(value)

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            await self._send(number, None, await getattr(self._answerer, f"on_{method}")(*arguments))
        except (Exception, SystemExit) as error:
            await self._send(number, None, ChannelError(report_of(error)))
