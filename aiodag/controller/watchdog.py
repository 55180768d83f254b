"""A deployment's watchdog probes its workers. It keeps their metrics, logs stuck requests, and enforces `call_timeout`.

It probes only while the graph is in use, so an idle graph costs nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from aiodag.compiler.plan import GraphPlan
from aiodag.controller.workers import WorkerHandle
from aiodag.observability.waiting import Report, SlowRequest, Status, Waiting, diagnose
from aiodag.protocol.messages import Probe

logger = logging.getLogger("aiodag")

_TICK_SECONDS = 0.2
_IDLE_TICKS = 2
"""This many probes follow the last sign of work. The first has the CPU time measured, and the second collects it."""
_SILENCE_GRACE_SECONDS = 0.5
_REFRESH_SECONDS = 2.0
"""If a worker holds the GIL for longer than this, the totals miss what it has done since the last probe."""
_STUCK_SECONDS = 10.0
"""A request is logged once it has got no further for this long."""
_MOST_LOGGED = 5


@dataclass
class _Watched:
    worker: WorkerHandle
    place: int
    name: str
    call_timeout: float | None
    status: Status = field(default_factory=Status)
    heartbeats: int = 0
    silent_ticks: int | None = None
    """A probe has gone unanswered for this many ticks. Seconds would not do: this loop may have been slow."""


class Watchdog:
    def __init__(
        self,
        deployment: int,
        plan: GraphPlan,
        requests_before: Callable[[float], list[SlowRequest]],
        call_timeouts: Sequence[float | None],
    ) -> None:
        """`call_timeouts` is by place."""
        self.is_awake = False
        """It says whether `wake` has been called since the last tick."""
        self._deployment = deployment
        self._plan = plan
        self._requests_before = requests_before
        self._call_timeouts = call_timeouts
        self._tick_seconds = min([_TICK_SECONDS, *(max(limit / 4, 0.01) for limit in call_timeouts if limit)])
        self._watched: dict[int, _Watched] = {}
        self._departed = Status()
        """It holds the totals of the workers that have died."""
        self._timer: asyncio.TimerHandle | None = None
        self._ticks_left = self._holds = 0
        self._is_closed = False
        self._asked: set[int] = set()
        self._known: set[int] = set()
        """These requests were out when the statuses at hand were asked for."""
        self._changed_at: dict[int, tuple[Any, float]] = {}

    def add(self, worker: WorkerHandle, place: int, name: str) -> None:
        self._watched[worker.id] = _Watched(worker, place, name, self._call_timeouts[place])

    def remove(self, worker: WorkerHandle) -> None:
        if watched := self._watched.pop(worker.id, None):
            self._departed.add_totals(watched.status)

    def totals(self) -> Status:
        totals = Status()
        for status in (self._departed, *(each.status for each in self._watched.values())):
            totals.add_totals(status)
            for call, count in status.queued.items():
                totals.queued[call] = totals.queued.get(call, 0) + count
        return totals

    def present(self) -> Counter[int]:
        """Gives how many requests each place had in hand at the last probe."""
        present = Counter[int]()
        for each in self._watched.values():
            present[each.place] += each.status.present
        return present

    @property
    def is_watching(self) -> bool:
        return self._timer is not None

    async def refresh(self) -> None:
        """Reads the workers' totals now, because what they did since the last probe is about to be lost."""
        replies = {each.worker.call(Probe(self._deployment, self._asked)): each for each in self._watched.values()}
        for reply in (await asyncio.wait(replies, timeout=_REFRESH_SECONDS))[0] if replies else ():
            if isinstance(status := reply.result(), Status) and status.calls:
                replies[reply].status.calls, replies[reply].status.sent_bytes = status.calls, status.sent_bytes

    def wake(self) -> None:
        self.is_awake = True
        if self._timer is None and not self._is_closed:
            self._set_timer()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Probes even with no request out, because a worker that does not answer holds up its neighbour's start."""
        self._holds += 1
        self.wake()
        try:
            yield
        finally:
            self._holds -= 1

    def _set_timer(self) -> None:
        # It serves all requests, so its log lines must not bear the name of the one that woke it.
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick, context=Context())

    def close(self) -> None:
        self._is_closed = True
        for watched in list(self._watched.values()):
            self.remove(watched.worker)
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        slow = self._requests_before(perf_counter() - self._tick_seconds)
        # A late answer may be from before the last calls.
        is_unsettled = any(each.status.is_busy or each.silent_ticks is not None for each in self._watched.values())
        is_busy = self.is_awake or self._holds or slow or is_unsettled
        self.is_awake, self._timer = False, None
        self._ticks_left = _IDLE_TICKS if is_busy else self._ticks_left - 1
        if self._ticks_left > 0:
            self._set_timer()
        self._known = self._asked
        self._log_stuck(slow)
        self._asked = {each.attempt for each in slow}
        for watched in list(self._watched.values()):
            watched.worker.check_links()
            if watched.silent_ticks is None:
                watched.silent_ticks = 0
                reply = watched.worker.call(Probe(self._deployment, self._asked))
                reply.add_done_callback(functools.partial(self._on_status, watched))
            elif watched.heartbeats != watched.worker.heartbeats:
                watched.heartbeats, watched.silent_ticks = watched.worker.heartbeats, 0
            else:
                watched.silent_ticks += 1
                limit = watched.call_timeout
                if limit and watched.silent_ticks * self._tick_seconds > limit + _SILENCE_GRACE_SECONDS:
                    watched.worker.kill_unless_draining(f"it did not stir for its call_timeout of {limit:g} s")

    def _on_status(self, watched: _Watched, reply: asyncio.Future[Any]) -> None:
        watched.silent_ticks = None
        if isinstance(status := reply.result(), Status):
            if not status.calls:  # A worker that is stopping has dropped the graph, and the totals with it.
                status.calls, status.sent_bytes = watched.status.calls, watched.status.sent_bytes
            watched.status, worker = status, watched.worker
            worker.busy_seconds = max(worker.busy_seconds, status.busy_seconds)
            if status.overdue is not None:
                worker.kill_unless_draining(status.overdue)
        if all(each.silent_ticks is None for each in self._watched.values()):
            self._known = self._asked

    def waiting(self, now: float) -> list[Waiting]:
        return [
            each for request in self._requests_before(now - self._tick_seconds) for each in self._waits(request, now)
        ]

    def _waits(self, request: SlowRequest, now: float) -> list[Waiting]:
        if request.attempt not in self._known:
            return []
        on_route = map(self._watched.get, request.workers)
        reports = [
            Report(w.name, w.status, bool(w.silent_ticks)) if w else Report("", Status(), False) for w in on_route
        ]
        return list(diagnose(self._plan, request, reports, now))

    def _log_stuck(self, slow: list[SlowRequest]) -> None:
        now, stuck, changed_at = perf_counter(), [], {}
        for request in slow:
            if now - request.since > _STUCK_SECONDS / 2:
                waits = self._waits(request, now)
                state = ([(each.node, each.waits_for) for each in waits], request.items)
                before, since = self._changed_at.get(request.attempt, (state, request.since))
                since = since if before == state else now
                if now - since > _STUCK_SECONDS:
                    stuck += waits
                    since = math.inf  # It is logged once, until it moves.
                changed_at[request.attempt] = (state, since)
        self._changed_at = changed_at
        for each in stuck[:_MOST_LOGGED]:
            logger.warning("%s", each)
        if len(stuck) > _MOST_LOGGED:
            logger.warning("%d more calls have not moved either; stats().waiting has all", len(stuck) - _MOST_LOGGED)
