"""Tracks the requests that a service has in flight, so that it can time them out, bound their bytes and drain."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any, Protocol, TypeVar

from aiodag_server.http import front_ends
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.problems import Problem
from aiodag_server.settings import Settings

SMALL_BODY_BYTES = 64 << 10
"""Bodies and replies below this are bounded by their number, and are not refused because large ones fill a budget."""
WATCH_AFTER_SECONDS = 0.01
"""Watching for a disconnect or a deadline costs a task, which a request that is answered sooner does not need."""
_DRAIN_CHECK_SECONDS = 0.02

Result = TypeVar("Result")


class TrackedRequest(Protocol):
    """This is the part of a request context that the tracker uses."""

    loop: asyncio.AbstractEventLoop
    held_bytes: int

    def start_watching(self) -> None: ...

    def check_client(self, now: float) -> None: ...

    def release_body(self) -> None: ...


class InflightTracker:
    """Two timers serve all requests, because nearly every request would end before a timer of its own could fire."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.decoder = Decoder(
            settings.max_nesting, settings.max_tensor_bytes, settings.max_containers, settings.max_image_pixels
        )
        # A body that the whole budget cannot hold would be told to retry for ever.
        self.largest_body = min(settings.max_body_bytes, max(settings.max_queued_bytes, SMALL_BODY_BYTES - 1))
        self.largest_unchecked_body = min(self.largest_body, SMALL_BODY_BYTES - 1)
        """A body up to this size breaks no limit, and does not count against the budget."""
        self.draining = False
        self.loop: asyncio.AbstractEventLoop | None = None
        """It is set during the app's lifespan. Asking asyncio for it costs a system call before Python 3.12."""
        self.recent: dict[TrackedRequest, bool] = {}
        """These requests are too young to be watched. The value says whether the timer has seen one before."""
        self._requests: set[TrackedRequest] = set()
        self._body_bytes = self._reply_bytes = 0
        self._shared: Any = front_ends.others.counts if front_ends.others else None
        """With several front ends, the bytes of all are counted here."""
        self._sweep_seconds = min(1.0, settings.body_timeout / 4, settings.stall_timeout / 4)
        self._sweeping_loop: asyncio.AbstractEventLoop | None = None
        self._watching_loop: asyncio.AbstractEventLoop | None = None

    @property
    def reply_bytes(self) -> int:
        """Clients have yet to take this many bytes. Replies have a budget of their own, as large as the bodies'."""
        return self._reply_bytes if self._shared is None else int(self._shared.all_bytes()[1])

    def __contains__(self, request: TrackedRequest) -> bool:
        return request in self._requests

    async def track(self, request: TrackedRequest, work: Awaitable[Result]) -> Result:
        """Await `work`, and count the request as in flight until it ends."""
        loop = request.loop
        self._requests.add(request)
        self.recent[request] = False
        if self._sweeping_loop is not loop:
            self._sweeping_loop = loop
            loop.call_later(self._sweep_seconds, self._sweep, loop)
        if self._watching_loop is not loop:
            self._watching_loop = loop
            loop.call_later(WATCH_AFTER_SECONDS, self._watch_slow_requests, loop)
        try:
            return await work
        finally:
            self._requests.discard(request)
            self.recent.pop(request, None)
            if request.held_bytes:
                request.release_body()

    def _watch_slow_requests(self, loop: asyncio.AbstractEventLoop) -> None:
        for request in [each for each, was_seen in self.recent.items() if was_seen]:
            del self.recent[request]
            request.start_watching()
        self.recent = dict.fromkeys(self.recent, True)
        if self.recent:
            loop.call_later(WATCH_AFTER_SECONDS, self._watch_slow_requests, loop)
        else:
            self._watching_loop = None

    def _sweep(self, loop: asyncio.AbstractEventLoop) -> None:
        """Let each request check whether it has waited too long for its client."""
        now = loop.time()
        for request in self._requests:
            request.check_client(now)
        if self._requests:
            loop.call_later(self._sweep_seconds, self._sweep, loop)
        else:
            self._sweeping_loop = None

    def check_room(self, size: int) -> None:
        """Raise a Problem if `size` more bytes of bodies would not fit their budget."""
        held = self._body_bytes if self._shared is None else self._shared.all_bytes()[0]
        if held + size > (budget := self.settings.max_queued_bytes):
            raise Problem(429, f"the bodies that wait for an answer have reached the limit of {budget} bytes")

    def add_body_bytes(self, change: int) -> None:
        self._body_bytes += change
        if self._shared is not None:
            self._shared.add_bytes(change, 0)

    def add_reply_bytes(self, change: int) -> None:
        self._reply_bytes += change
        if self._shared is not None:
            self._shared.add_bytes(0, change)

    def check_open(self) -> None:
        if self.draining:
            raise Problem(503, "the server is stopping")

    def accept_requests(self) -> None:
        """Undo an earlier drain, because an app's lifespan can run more than once."""
        self.draining = False

    async def drain(self) -> None:
        """Refuse new requests, and wait for those in flight."""
        self.draining = True
        while self._requests:
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)
