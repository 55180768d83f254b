"""Reads a live input from its client: the pieces of a raw body, or the messages of a WebSocket.

It reads only a little ahead of the graph, so a client that sends faster is slowed by its connection. That little is
enough to see most clients leave while their requests wait.
"""

from __future__ import annotations

import abc
import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Self

from starlette.types import Message

from aiodag_server.http.context import RequestContext
from aiodag_server.http.problems import Disconnected, Problem
from aiodag_server.http.streaming import WINDOW_BYTES, WINDOW_ITEMS

_AHEAD_MESSAGES, _AHEAD_BYTES = 256, 256 << 10


class LiveReader(abc.ABC):
    """It is the only reader of its connection, from its making until the connection or the reply ends."""

    def __init__(self, context: RequestContext) -> None:
        self.convert: Callable[[Any], Awaitable[Any]] | None = None
        """It checks a message, and gives its item."""
        self.count = 0
        """This many messages have been taken."""
        self._context = context
        self._buffer: deque[str | bytes] = deque()
        self._bytes = 0
        self._recent_sizes: deque[int] = deque(maxlen=WINDOW_ITEMS)
        self._ending: Exception | type[Exception] | None = None
        self._room, self._gone = asyncio.Event(), asyncio.Event()
        self._waiter: asyncio.Future[None] | None = None
        self._silent_since: float | None = None
        self._receive, peeked = context.leave_reading_to(self._wait_for_disconnect, self._check_silence)
        if peeked is not None:
            self.on_message(peeked)
        self._task = context.loop.create_task(self._read_ahead())

    def stop(self) -> None:
        self._task.cancel()

    @abc.abstractmethod
    def on_message(self, message: Message) -> None:
        """It calls `add` or `end`, or raises a Problem."""

    def add(self, data: str | bytes) -> None:
        self.hold(len(data))
        self._buffer.append(data)
        self._bytes += len(data)
        self._wake()

    def hold(self, size: int) -> None:
        """Count an item in the budget for bodies. The latest ones before it may still be on their way."""
        if size > self._context.tracker.largest_unchecked_body or self._recent_sizes:
            earlier = min(sum(self._recent_sizes), WINDOW_BYTES)
            self._recent_sizes.append(size)
            self._context.hold(max(size, min(size + earlier, self._context.tracker.settings.max_queued_bytes // 4)))

    def end(self, ending: Exception | type[Exception] = StopAsyncIteration) -> None:
        if self._ending is None:
            self._ending = ending
            self._wake()
            self._room.set()

    def on_gone(self) -> None:
        self._gone.set()
        if self._ending is None:
            self._buffer.clear()
        self.end(Disconnected)

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def _read_ahead(self) -> None:
        try:
            while not (message := await self._receive())["type"].endswith(".disconnect"):
                try:
                    if self._ending is None:
                        self.on_message(message)
                except Problem as problem:
                    self.end(problem)
                del message
                while self._ending is None and (len(self._buffer) >= _AHEAD_MESSAGES or self._bytes >= _AHEAD_BYTES):
                    self._room.clear()
                    await self._room.wait()
        finally:
            self.on_gone()

    async def _wait_for_disconnect(self) -> Message:
        await self._gone.wait()
        return {"type": "http.disconnect"}

    def _check_silence(self, now: float) -> None:
        """Only the time counts in which the graph is ready for more."""
        limit = self._context.tracker.settings.body_timeout
        if self._waiter is None:
            return
        if self._silent_since is None:
            self._silent_since = now
        elif now - self._silent_since >= limit:
            self.end(Problem(408, f"the client sent nothing for {limit:g} s, and had not ended its input"))

    async def peek(self) -> str | bytes:
        """Wait for the next message, and leave it to be taken."""
        while not self._buffer:
            if self._ending is not None:
                raise self._ending
            self._waiter, self._silent_since = self._context.loop.create_future(), None
            try:
                await self._waiter
            finally:
                self._waiter = None
        return self._buffer[0]

    async def take(self) -> str | bytes:
        self._bytes -= len(await self.peek())
        self.count += 1
        self._room.set()
        return self._buffer.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            data = await self.take()
            return data if self.convert is None else await self.convert(data)
        except Problem as problem:
            problem.started = True
            raise

    async def aclose(self) -> None:
        """The graph needs no more, so what else arrives is dropped."""
        self._buffer.clear()
        self.end()


class LiveBody(LiveReader):
    _size = 0

    def on_message(self, message: Message) -> None:
        if data := message.get("body", b""):
            self._size += len(data)
            self._context.check_size(self._size)
            self.add(data)
        if not message.get("more_body", False):
            self.end()
