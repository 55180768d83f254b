"""Keeps a worker's or a client's sockets, each under a ticket, from when they are made until they are used.

If both ends are on the driver's host, the controller hands each a descriptor. Otherwise one listens and one connects.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from aiodag.protocol import messages
from aiodag.serialization.values import Payload, unpack
from aiodag.transport import handshake
from aiodag.transport.link import Link
from aiodag.transport.tcp import family_of


class Sockets:
    def __init__(self) -> None:
        self._sockets: dict[int, socket.socket] = {}
        self._on_their_way: dict[int, asyncio.Task[None]] = {}

    def handlers(self, link: Link) -> dict[type[messages.Message], Callable[[Any, Payload], Any]]:
        """Each takes a step that the controller asks for on this link."""
        return {
            messages.TakeSocket: lambda message, _: self.put(message.ticket, link.take_descriptor()),
            messages.Listen: lambda message, _: self.listen(message.ticket, message.host),
            messages.Connect: lambda message, endpoint: self.connect(message.ticket, unpack(endpoint)),
            messages.ListenForStore: lambda message, _: self.listen_for_store(message.ticket, message.host),
            messages.DiscardSocket: lambda message, _: self.discard(message.ticket),
        }

    def put(self, ticket: int, descriptor: int) -> None:
        self._sockets[ticket] = socket.socket(fileno=descriptor)

    def listen(self, ticket: int, host: str | None) -> handshake.Endpoint:
        listener = handshake.Listener(host)
        self._expect(ticket, listener.accept).add_done_callback(lambda _: listener.close())
        return listener.endpoint

    def connect(self, ticket: int, endpoint: handshake.Endpoint) -> None:
        self._expect(ticket, lambda: handshake.connect(endpoint))

    def listen_for_store(self, ticket: int, host: str) -> int:
        listener = self._sockets[ticket] = socket.create_server((host, 0), family=family_of(host))
        return int(listener.getsockname()[1])

    def _expect(self, ticket: int, connect: Callable[[], Awaitable[socket.socket]]) -> asyncio.Task[None]:
        async def wait() -> None:
            self._sockets[ticket] = await connect()

        task = self._on_their_way[ticket] = asyncio.create_task(wait())
        return task

    async def take(self, ticket: int) -> socket.socket:
        if task := self._on_their_way.get(ticket):
            await task
        return self._sockets.pop(ticket)

    def discard(self, ticket: int) -> None:
        if (task := self._on_their_way.pop(ticket, None)) and not task.cancel() and not task.cancelled():
            task.exception()  # The controller has had it, or no longer cares.
        if sock := self._sockets.pop(ticket, None):
            sock.close()

    def close(self) -> None:
        for ticket in [*self._on_their_way, *self._sockets]:
            self.discard(ticket)
