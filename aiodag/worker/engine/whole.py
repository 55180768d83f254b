"""Gives a method the iterator that stands for `aiodag.whole(node)`. It can be read from any thread's loop."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any, Self

from aiodag.concurrency import run_on
from aiodag.errors import ClosedError
from aiodag.graph.skipping import SKIP
from aiodag.transport.streams import BrokenOff, Reader
from aiodag.worker.engine.activity import Activity
from aiodag.worker.engine.ops import Op
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.table import ACTIVE


class WholeStream:
    def __init__(self, reader: Reader, part: int, op: Op, run: Run, activity: Activity, source: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._op = op
        self._run = run
        self._activity = activity
        self._wait = f"an item of {source}"
        self._reader = reader
        self._part = part
        self._is_closed = False
        self._fetched: deque[Any] = deque()
        """An item waits here for a reader on another loop, so that a cancelled read does not lose it."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._fetched:
            await (self._fetch() if self._loop is asyncio.get_running_loop() else run_on(self._loop, self._fetch))
        return self._fetched.popleft()

    async def _fetch(self) -> None:
        with self._activity.waiting_for(self._wait):
            try:
                while (item := (await self._reader.read())[self._part]) is SKIP:
                    pass
                self._fetched.append(item)
                if turn := self._op.turn_for(self._run):
                    await turn
            except StopAsyncIteration:
                # A task that outlives the method must not take part of a stream for the whole.
                if self._reader.has_missed_items and not self._is_closed:
                    raise ClosedError(f"{self._activity.label.name} has ended, so its stream was cut short") from None
                raise
            except BrokenOff:
                # The method must not take a broken stream for a whole one, so it waits for its cancellation.
                if self._run.phase is not ACTIVE:
                    raise asyncio.CancelledError from None
                cancellation = self._loop.create_future()
                self._run.cancellers += (cancellation.cancel,)
                await cancellation

    async def aclose(self) -> None:
        if self._loop is not asyncio.get_running_loop():
            await run_on(self._loop, self.aclose)
        else:
            self._is_closed = True
            self._fetched.clear()
            self._reader.leave()
