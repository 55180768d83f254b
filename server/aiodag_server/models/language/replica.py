"""Drives one copy of the model: it keeps a batch on its way for each stage, and gives the results to their requests.

Each batch names the one before it, and a stage that did not run that one refuses it. So a stage that was restarted
never computes from an empty cache. After any failure the cache is forgotten, and the requests go on from their tokens.
"""

import asyncio
import copy
import itertools
import logging
import random
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

import aiodag
from aiodag_server.models.fan_out import abandon
from aiodag_server.models.language.batches import Batch, CacheLostError, Limits, Pick
from aiodag_server.models.language.packing import Chunks, pack_chunks, pack_picks, scored_positions
from aiodag_server.models.language.requests import LogitsError, Request
from aiodag_server.models.language.scheduler import Scheduler
from aiodag_server.models.language.spec import Spec

logger = logging.getLogger("aiodag")

_MOST_UNREAD = 64
"""A request with this many unread items is paused, and gives up its blocks."""
_MOST_LOSSES = 3
"""A request fails if its batch is lost more often than this for one token. It may be what kills the stage."""


class _SentBatch(NamedTuple):
    chunks: Chunks
    scored: list[range]
    result: asyncio.Future[list[Pick]]


class Replica:
    def __init__(self, step: aiodag.Dag, spec: Spec, limits: Limits, needs_histories: bool) -> None:
        self.scheduler: Scheduler[Request] = Scheduler(limits, spec.stages)
        self._step, self._spec, self._needs_histories = step, spec, needs_histories
        self._sent: deque[_SentBatch] = deque()
        self._numbers = itertools.count(random.SystemRandom().getrandbits(62))
        """They start at random, so that they differ from those of an engine that ran before."""
        self._last_number: int | None = None
        self._is_cache_lost = False
        self._wake = asyncio.Event()

    def cost_of(self, request: Request) -> tuple[bool, int, int]:
        """The replica with the least cost gets the request. One with a stage that is down would otherwise look idle."""
        return not self._step.stats().ready, len(self.scheduler), -len(self.scheduler.cached_prefix(request))

    async def stream(self, request: Request) -> AsyncGenerator[Any, None]:
        try:
            if request.capacity == request.prompt_length and request.unscored is None:
                request.finish()
            else:
                self._start(request)
            while request.items or not request.has_ended:
                if request.items:
                    yield request.items.popleft()
                elif request.is_paused:
                    self._start(request)
                else:
                    request.changed.clear()
                    await request.changed.wait()
            if request.error is not None:
                raise request.error
        finally:
            request.has_ended = True
            self.scheduler.remove(request)
            self._wake.set()

    def _start(self, request: Request) -> None:
        request.is_paused = False
        self.scheduler.add(request)
        self._wake.set()

    async def run(self) -> None:
        """Run it outside of any call, because a call's requests are cancelled with it."""
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                try:
                    self._advance()
                except Exception as error:  # If this task ended, every request would wait for ever.
                    logger.exception("the engine failed, and so do its requests")
                    self._fail_all(error)
        finally:
            self._cancel_sent()

    def _advance(self) -> None:
        while self._sent and self._sent[0].result.done():
            self._on_result(self._sent.popleft())
        if self._is_cache_lost and not self._sent:
            self.scheduler.forget_cache()
            self._is_cache_lost, self._last_number = False, None
        while not self._is_cache_lost and len(self._sent) < self._spec.stages:
            if not (chunks := self.scheduler.schedule()):
                break
            self._send(chunks)

    def _send(self, chunks: Chunks) -> None:
        is_alone = not self._sent and len(chunks) == len(self.scheduler) and all(each.is_last for each in chunks)
        follows, self._last_number = self._last_number, next(self._numbers)
        batch = Batch(self._last_number, follows, *pack_chunks(chunks), self.scheduler.allocator.total, is_alone)
        scored = list(map(scored_positions, chunks))
        picks = pack_picks(chunks, scored, self._spec.vocabulary, self._needs_histories)
        result = self._step.execute(batch=batch, picks=picks)
        result.add_done_callback(lambda _: self._wake.set())
        self._sent.append(_SentBatch(chunks, scored, result))

    def _on_result(self, sent: _SentBatch) -> None:
        self.scheduler.complete(sent.chunks)
        result = sent.result
        error = aiodag.ClosedError("the model's stages are closing") if result.cancelled() else result.exception()
        if error is not None or self._is_cache_lost:
            self._lose(sent.chunks, error)
            return
        sampled = iter(picks := result.result())
        scores = itertools.islice(picks, sum(chunk.is_last for chunk in sent.chunks), None)
        for chunk, positions in zip(sent.chunks, sent.scored, strict=True):
            own = list(itertools.islice(scores, len(positions)))
            self._deliver(chunk.sequence, positions.start, own, next(sampled) if chunk.is_last else None)

    def _deliver(self, request: Request, position: int, scores: list[Pick], pick: Pick | None) -> None:
        if request.has_ended:
            return
        try:
            if scores:
                request.on_scored(position, scores)
            if pick is not None:
                request.on_sampled(pick)
        except Exception as error:
            if isinstance(error, LogitsError):
                self.scheduler.allocator.forget(request.digests(len(request.tokens)))
                error = RuntimeError(*error.args)
            request.fail(error)
        request.is_paused = pick is not None and not request.has_ended and len(request.items) >= _MOST_UNREAD
        if request.has_ended or request.is_paused:
            self.scheduler.remove(request)

    def _lose(self, chunks: Chunks, error: BaseException | None) -> None:
        self._is_cache_lost = True
        if error is None:
            return
        if is_unharmed := isinstance(error, CacheLostError):
            error = aiodag.ActorDiedError(f"the model's stages lost their cache {_MOST_LOSSES + 1} times in a row")
        for request in dict.fromkeys(chunk.sequence for chunk in chunks if not chunk.sequence.has_ended):
            request.losses += 1
            if not is_unharmed or request.losses > _MOST_LOSSES:
                self._fail(request, error)

    def _fail(self, request: Request, error: BaseException) -> None:
        # Each gets its own, because an error gathers notes and a traceback on its way.
        own = copy.copy(error)
        own.__cause__, own.__notes__ = error.__cause__, list(getattr(error, "__notes__", ()))
        request.fail(own)
        self.scheduler.remove(request)

    def _fail_all(self, error: Exception) -> None:
        self._cancel_sent()
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            request.fail(error)
        self.scheduler, self._last_number = Scheduler(self.scheduler.limits, self._spec.stages), None

    def _cancel_sent(self) -> None:
        abandon(sent.result for sent in reversed(self._sent))
        self._sent.clear()
