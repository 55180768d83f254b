"""Reads the iterable that a caller has passed for a live input.

One task has the iterable from its first item to its close, so a generator may hold a timeout or a task group across
its yields. This module is not compiled, because that task runs the user's code.
"""

from __future__ import annotations

import abc
import asyncio
import contextvars
from collections.abc import AsyncIterable
from typing import Any

from aiodag.clock import perf_counter
from aiodag.compiler.inputs import Input
from aiodag.concurrency import close_iterable
from aiodag.errors import InvalidInputError, NodeError
from aiodag.serialization.failures import can_be_raised, summarize
from aiodag.transport.reactor import TURN_SECONDS
from aiodag.transport.streams import Skipped

_EXHAUSTED = object()


class SkippedInput(Skipped, Exception):
    """A method has passed on a stream that was skipped. Its request fails with this, and the method is skipped too."""


class Sink(abc.ABC):
    """A sink takes a live input's items, for one attempt of its request."""

    @abc.abstractmethod
    def put(self, item: Any) -> bool:
        """Captures the item. Gives True if there is no room for another."""

    @abc.abstractmethod
    async def wait_for_room(self) -> None: ...

    @abc.abstractmethod
    def end(self, error: Exception | None) -> None: ...

    def on_closed(self) -> None:  # noqa: B027
        """The iterable has been closed."""


class LiveInput:
    def __init__(self, declared: Input, iterable: Any, tasks: set[asyncio.Task[None]]) -> None:
        """Its task is in `tasks` while it runs."""
        self._declared = declared
        self._iterable: Any = iterable.copy() if type(iterable) is list else iterable
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._task: asyncio.Task[None] | None = None
        self._sink: Sink | None = None
        self._attached = asyncio.Event()
        self._is_wanted, self._is_reading = True, False

    def check(self) -> None:
        name, iterable = self._declared.name, self._iterable
        if isinstance(iterable, bytes | bytearray) and self._declared.annotation is bytes:
            raise InvalidInputError(f"{name} is a stream of bytes. To send these as one item, pass them in a list")
        if not any(hasattr(iterable, each) for each in ("__aiter__", "__iter__", "__getitem__")):
            raise InvalidInputError(f"{name} is a stream, so it takes an iterable, not {type(iterable).__name__}")

    def attach(self, sink: Sink) -> None:
        self._sink = sink
        self._attached.set()
        self._start()

    def detach(self) -> None:
        """Its attempt is lost. An item that comes meanwhile waits for the next."""
        self._sink = None
        self._attached.clear()

    def close(self) -> None:
        """It does not wait. It is safe to repeat."""
        self._is_wanted = False
        if self._is_reading and self._task is not None:
            self._is_reading = False
            if self._task is not asyncio.current_task(self._loop):
                self._task.cancel()
        self._start()

    def _start(self) -> None:
        if self._task is None:
            self._task = self._loop.create_task(self._run(), name="aiodag live input", context=self._context)
            self._tasks.add(self._task)
            self._task.add_done_callback(self._tasks.discard)

    async def _run(self) -> None:
        opened = [self._iterable]
        try:
            self._is_reading = self._is_wanted
            error = await self._read(opened)
            if self._is_wanted:
                (await self._current_sink()).end(error)
        finally:
            self._is_reading, self._iterable = False, None
            for each in reversed(opened):
                await close_iterable(each)
            if self._sink is not None:
                self._sink.on_closed()
            self._sink = None

    async def _current_sink(self) -> Sink:
        while self._sink is None:
            await self._attached.wait()
        return self._sink

    async def _read(self, opened: list[Any]) -> Exception | None:
        """Gives the error that the request must fail with."""
        if not self._is_wanted:
            return None
        try:
            is_async = isinstance(self._iterable, AsyncIterable)
            items: Any = aiter(self._iterable) if is_async else iter(self._iterable)
            opened += [items] if items is not self._iterable else []
            give_way_at = perf_counter() + TURN_SECONDS
            while self._is_wanted:
                item = await anext(items, _EXHAUSTED) if is_async else next(items, _EXHAUSTED)
                if item is _EXHAUSTED or not self._is_wanted:
                    break
                is_full = (sink := self._sink or await self._current_sink()).put(item)
                del item
                if is_full:
                    await sink.wait_for_room()
                if perf_counter() > give_way_at:
                    await asyncio.sleep(0)
                    give_way_at = perf_counter() + TURN_SECONDS
        except Skipped:
            return SkippedInput()
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, Exception) and can_be_raised(error):
                return error
            return NodeError(f"the iterable for {self._declared.name} raised {summarize(error)}")
        return None
