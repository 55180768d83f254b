"""Decides when requests start: at most `max_inflight` run, and the rest wait at the entrance, in order."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from aiodag.driver.requests import Request
from aiodag.errors import ClosedError, OverloadedError
from aiodag.logs import request_id

_LET_GO_SECONDS = 5.0
"""How long a drain waits for calls whose requests have failed or been cancelled."""
_DRAIN_CHECK_SECONDS = 0.05

_ids = itertools.count(1)


class Admission:
    def __init__(self, max_inflight: int | None, max_queued: int | None) -> None:
        self._max_inflight = max_inflight
        self._max_queued = math.inf if max_queued is None else max_queued
        self._room = max_inflight or math.inf
        self.inflight: set[Request] = set()
        self._queue: OrderedDict[Request, None] = OrderedDict()
        self._held: set[Request] = set()
        """Requests that wait for an earlier one of their sequence."""
        self._producers: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._filling = False
        self._empty = asyncio.Event()
        self.closing = False
        self.on_enter: Callable[[Request], None] | None = None
        self.paused = False
        """Whether requests wait for an actor to come back."""

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._held)

    @property
    def is_full(self) -> bool:
        return (self._room <= 0 or self.paused) and self.queued >= self._max_queued

    def refuses(self, *, hold: bool) -> bool:
        """Whether `enter` would fail a request with OverloadedError."""
        return self.queued >= self._max_queued if hold else self.is_full

    def waiting(self, most: int) -> list[tuple[Request, str]]:
        """The first of the requests that have not started, with what they wait for."""
        cause = "an actor to restart" if self.paused else "room in max_inflight"
        held = [(request, "an earlier request of its sequence") for request in itertools.islice(self._held, most)]
        return [(request, cause) for request in itertools.islice(self._queue, most)] + held

    def enter(self, request: Request, values: Sequence[Any], *, hold: bool = False) -> None:
        """Start, queue or fail `request`. One that is held goes no further until `resume`."""
        request.admission = self
        request.id = request_id.get() or next(_ids)
        request.since = perf_counter()
        if self.on_enter is not None:
            self.on_enter(request)
        starts_now = self._room > 0 and not (hold or self.paused)
        try:
            if self.closing:
                raise ClosedError("the graph is closed")
            if not starts_now and self.queued >= self._max_queued:
                raise OverloadedError(
                    f"the queue is full (max_inflight={self._max_inflight}, max_queued={self._max_queued})"
                )
            request.capture(values, starts_now)
        except Exception as error:
            # The traceback would tie the request to its future, and both would wait for the collector.
            request.fail(error.with_traceback(None))
            return
        if starts_now:
            self._start(request)
        elif hold:
            self._held.add(request)
        else:
            self._queue[request] = None

    def resume(self, request: Request) -> None:
        self._held.remove(request)
        self._queue[request] = None
        self._fill()

    def pause(self) -> None:
        self.paused = True

    def unpause(self) -> None:
        self.paused = False
        self._fill()

    def _start(self, request: Request) -> None:
        self._room -= 1
        self.inflight.add(request)
        request.started = True
        request.start()

    def leave(self, request: Request) -> None:
        if request.started:
            self.inflight.remove(request)
            self._room += 1
            if self._queue or self._producers:
                self._fill()
        else:
            self._queue.pop(request, None)
            self._held.discard(request)
        if self.closing and not self.inflight and not self.queued:
            self._empty.set()

    def _fill(self) -> None:
        # A request can end as it starts, which would come back here once for each one in the queue.
        if self._filling or self.paused:
            return
        self._filling = True
        while self._room > 0 and self._queue:
            self._start(self._queue.popitem(last=False)[0])
        while self._room > 0 and self._producers:
            turn = self._producers.popitem(last=False)[0]
            if not turn.done():
                self._room -= 1
                turn.set_result(None)
        self._filling = False

    async def wait_for_room(self) -> None:
        """On return there is room for one request, until the next await."""
        if (self._room > 0 and not self.paused) or self.closing:
            return
        turn = asyncio.get_running_loop().create_future()
        self._producers[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            self._producers.pop(turn, None)
            if turn.done() and not turn.cancelled() and turn.exception() is None:
                self._room += 1
                self._fill()
            raise
        self._room += 1

    def offer_room(self) -> None:
        """Pass on room that `wait_for_room` gave and that was not used."""
        if self._room > 0:
            self._fill()

    def close(self) -> None:
        self.closing = True
        while self._producers:
            if not (turn := self._producers.popitem()[0]).done():
                turn.set_exception(ClosedError("the graph is closed"))

    def end_all(self, error: Callable[[], Exception] | None) -> None:
        """Fail every request or, with no `error`, cancel it."""
        # Those that wait go first, so that none starts in the room that another leaves.
        for request in [*self._held, *self._queue, *self.inflight]:
            if error is None:
                request.cancel()
            else:
                request.fail(error())

    def cancel_left_streams(self) -> None:
        """A stream that this task has begun to read, and has left behind on its way out of `async with`."""
        for request in [each for each in self.inflight if each.reader is asyncio.current_task()]:
            request.cancel()

    async def drain(self, closer: asyncio.Task[Any] | None) -> None:
        """Wait until the requests have ended. `closer` is the task that waits."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + _LET_GO_SECONDS
        orphans_end_at = loop.time() + _LET_GO_SECONDS
        while self.inflight or self.queued:
            for request in list(self.inflight):
                holder = request.reader if request.reader and not request.reader.done() else request.creator
                if holder is closer and request.is_stalled():
                    request.fail(ClosedError("the graph was closed by the task that had to read this stream"))
                elif holder and holder.done() and loop.time() > orphans_end_at and request.is_stalled():
                    request.fail(ClosedError("the graph was closed while nobody read this stream"))
            if self.queued or not all(request.settled for request in self.inflight):
                give_up_at = loop.time() + _LET_GO_SECONDS
            elif loop.time() > give_up_at:
                return
            await self.wait_until_empty(_DRAIN_CHECK_SECONDS)

    async def wait_until_empty(self, timeout: float) -> None:
        if self.inflight or self.queued:
            try:
                async with asyncio.timeout(timeout):
                    await self._empty.wait()
            except TimeoutError:
                return
