"""The requests that a service has under way: the bytes that they hold, the clients that they wait for, their end."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

import aiodag
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.problems import Problem
from aiodag_server.settings import Settings

if TYPE_CHECKING:
    from aiodag_server.http.context import RequestContext

SMALL_BODY_BYTES = 64 << 10
"""Bodies and replies below this are bounded by their number, and are not refused because large ones fill a budget."""
WATCH_AFTER_SECONDS = 0.01
"""Watching for a disconnect or a deadline costs a task, which a request that is answered sooner does not need."""
_DRAIN_CHECK_SECONDS = 0.02


class InflightTracker:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.decoder = Decoder(settings.max_nesting, settings.max_tensor_bytes, settings.max_containers)
        # A body that the whole budget cannot hold would be told to retry for ever.
        self.largest_body = min(settings.max_body_bytes, max(settings.max_queued_bytes, SMALL_BODY_BYTES - 1))
        self.draining = False
        self._held_bytes = 0
        self.reply_bytes = 0
        """Of replies that clients have not taken yet. They have a budget of their own, as large as the bodies'."""
        self._requests: set[RequestContext] = set()
        self._sweep_seconds = min(1.0, settings.body_timeout / 4, settings.stall_timeout / 4)
        self._sweeping_loop: asyncio.AbstractEventLoop | None = None
        self.unwatched: dict[RequestContext, bool] = {}
        """Each with whether the last round found it here already."""
        self._watching_loop: asyncio.AbstractEventLoop | None = None

    def check_open(self) -> None:
        if self.draining:
            raise Problem(503, "the server is stopping")

    def enter(self, context: RequestContext) -> None:
        self._requests.add(context)
        if self._sweeping_loop is not context.loop:
            self._sweeping_loop = context.loop
            context.loop.call_later(self._sweep_seconds, self._sweep, context.loop)

    def leave(self, context: RequestContext) -> None:
        self._requests.discard(context)
        if context.held_bytes:
            self._let_go(context)

    def hold_while_running(self, context: RequestContext, dag: aiodag.Dag, outcome: Any) -> None:
        """A body stays in memory until the actors have let go of it, which can be long after its client has left."""

        def on_release() -> None:
            context.running -= 1
            self._let_go(context)

        context.running += 1
        dag.on_release(outcome, on_release)

    def _let_go(self, context: RequestContext) -> None:
        if not context.running and context not in self._requests:
            self._held_bytes -= context.held_bytes
            context.held_bytes = 0

    def watch_soon(self, context: RequestContext) -> None:
        self.unwatched[context] = False
        if self._watching_loop is not context.loop:
            self._watching_loop = context.loop
            context.loop.call_later(WATCH_AFTER_SECONDS, self._watch_slow_ones, context.loop)

    def _watch_slow_ones(self, loop: asyncio.AbstractEventLoop) -> None:
        for context in [each for each, is_old in self.unwatched.items() if is_old]:
            del self.unwatched[context]
            context.start_watching()
        self.unwatched = dict.fromkeys(self.unwatched, True)
        if self.unwatched:
            loop.call_later(WATCH_AFTER_SECONDS, self._watch_slow_ones, loop)
        else:
            self._watching_loop = None

    def check_room(self, context: RequestContext, size: int) -> None:
        budget = self.settings.max_queued_bytes
        if size >= SMALL_BODY_BYTES and self._held_bytes - context.held_bytes + size > budget:
            raise Problem(429, f"the bodies that wait for an answer have reached the limit of {budget} bytes")

    def hold(self, context: RequestContext, size: int) -> None:
        """Count a body as `size` bytes until its context has left, and its requests are released."""
        if size >= SMALL_BODY_BYTES and size > context.held_bytes:
            self.check_room(context, size)
            self._held_bytes += size - context.held_bytes
            context.held_bytes = size

    async def drain(self) -> None:
        """Refuse new requests, and wait for those under way."""
        self.draining = True
        while self._requests:
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)

    def _sweep(self, loop: asyncio.AbstractEventLoop) -> None:
        """One timer for all, because nearly every wait for a client is over at once."""
        now = loop.time()
        for context in self._requests:
            context.check_client(now)
        if self._requests:
            loop.call_later(self._sweep_seconds, self._sweep, loop)
        else:
            self._sweeping_loop = None
