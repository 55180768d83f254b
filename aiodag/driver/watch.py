"""Finds out what an installation's slow requests wait for, logs those that are stuck, and enforces `call_timeout`.

It asks the actors only while some request is older than a tick, so quick requests and idle graphs cost nothing.
"""

from __future__ import annotations

import asyncio
import logging
import math
import pickle
from collections.abc import Iterator
from contextvars import Context
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames
from aiodag.compiler.plan import INPUT, Call, GraphPlan
from aiodag.driver.members import Member
from aiodag.worker.progress import Progress

if TYPE_CHECKING:
    from aiodag.driver.installations import Installation, Route

logger = logging.getLogger("aiodag")

_TICK_SECONDS = 0.25
_SILENCE_GRACE_SECONDS = 0.5
_STUCK_SECONDS = 10.0
"""A request is logged once it has got no further for this long."""
_MOST_LOGGED = 5
_NOTHING = Progress({}, {}, set(), None)


@dataclass(frozen=True)
class Waiting:
    request: int | str
    seconds: float
    """Since it was made."""
    node: str | None
    actor: str | None
    """Both are None while it waits to start."""
    waits_for: str

    def __str__(self) -> str:
        place = f" at {self.node}" if self.node else ""
        return f"request {self.request}, {self.seconds:.1f} s old, waits{place} for {self.waits_for}"


class Watch:
    def __init__(self, installation: Installation, plan: GraphPlan, call_timeout: float | None) -> None:
        self.timer: asyncio.TimerHandle | None = None
        self._installation = installation
        self._plan = plan
        self._members = {member.number: member for members in installation.members for member in members}
        self._limits = {
            member: limit
            for actor, members in zip(plan.actors, installation.members, strict=True)
            for member in members
            if (limit := actor._options.call_timeout or call_timeout)
        }
        self._tick_seconds = min([_TICK_SECONDS, *(max(limit / 4, 0.01) for limit in self._limits.values())])
        self._progress: dict[Member, Progress] = {}
        self._silent: dict[Member, int] = {}
        """For how many ticks a probe has gone unanswered. Not seconds: this loop may have been the slow one."""
        self._asked: set[int] = set()
        self._known: set[int] = set()
        """The requests that were out when the answers at hand were asked for."""
        self._changed_at: dict[int, tuple[Any, float]] = {}

    def wake(self) -> None:
        # It serves all requests, and its log lines must not bear the name of the one that woke it.
        self.timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick, context=Context())

    def close(self) -> None:
        if self.timer is not None:
            self.timer.cancel()

    def _slow_requests(self) -> dict[int, Any]:
        before = perf_counter() - self._tick_seconds
        everything: list[tuple[int, Any]] = [*self._installation.remains.items(), *self._installation.requests.items()]
        return {number: request for number, request in everything if request.since < before}

    def _tick(self) -> None:
        self.timer = None
        if self._installation.requests or self._installation.remains:
            self.wake()
        slow = self._slow_requests()
        self._known = self._asked
        self._log_stuck(slow)
        self._asked = set(slow)
        question = pickle.dumps(self._asked)
        for member in {member for request in slow.values() for member in request.route.members}:
            member.check_links()
            if member in self._silent:
                self._on_silence(member)
            else:
                self._silent[member] = 0
                member.reporter.send(frames.PROBE, self._installation.number, 0, member.number, question)

    def _on_silence(self, member: Member) -> None:
        self._silent[member] += 1
        limit = self._limits.get(member)
        if limit and self._silent[member] * self._tick_seconds > limit + _SILENCE_GRACE_SECONDS:
            member.kill(f"the actor {member.name} was stopped: it did not stir for its call_timeout of {limit:g} s")

    def on_progress(self, number: int, payload: bytes) -> None:
        member = self._members[number]
        del self._silent[member]
        progress = self._progress[member] = pickle.loads(payload)
        if not self._silent:
            self._known = self._asked
        if limit := self._limits.get(member):
            for (_, call), state in progress.open_calls.items():
                if not isinstance(state, str) and state > limit:
                    name = self._plan.source_name(call)
                    member.kill(f"the actor {member.name} was stopped: {name} ran past its call_timeout of {limit:g} s")

    def waiting(self, now: float) -> list[Waiting]:
        return [each for number, request in self._slow_requests().items() for each in self._waits(number, request, now)]

    def _waits(self, number: int, request: Any, now: float) -> Iterator[Waiting]:
        if number in self._known:
            is_halted = number in self._installation.remains
            for call, cause in self._causes(number, request.route, is_halted):
                actor = request.route.replicas[call.place].name
                cause += ", though it has been cancelled" if is_halted else ""
                yield Waiting(request.id, now - request.since, call.name, actor, cause)

    def _causes(self, number: int, route: Route, is_halted: bool) -> Iterator[tuple[Call, str]]:
        """The calls that are open, and those that only their actor keeps from starting."""
        reports = [self._progress.get(member, _NOTHING) for member in route.members]
        started, ended = {INPUT}, {INPUT}
        upcoming: list[Call] = []
        for program, progress in zip(self._plan.programs, reports, strict=True):
            count = progress.started.get(number, 0)
            upcoming += program.calls[count : count + 1]
            for index, call in enumerate(program.calls):
                if (state := progress.open_calls.get((number, call.number))) is not None:
                    yield call, state if isinstance(state, str) else "its method to return"
                    started.add(call.number)
                elif index < count:
                    ended.add(call.number)
        for call in [] if is_halted else upcoming:
            streams = {self._plan.edges[edge].source for edge in (*call.maps, *(each.edge for each in call.wholes))}
            if call.number not in started and call.needs <= ended and streams <= started | ended:
                yield call, self._obstacle(number, call, route, reports[call.place])

    def _obstacle(self, number: int, call: Call, route: Route, progress: Progress) -> str:
        name = route.replicas[call.place].name
        if self._silent.get(route.members[call.place]):
            return f"{name}, which does not answer: it holds the GIL, or is stopped"
        if number in progress.held:
            return "its readers to take earlier results"
        if progress.blocker:
            return f"{name}, which is inside {progress.blocker}"
        return f"a batch on {name}" if call.batching else f"its turn on {name}"

    def _log_stuck(self, slow: dict[int, Any]) -> None:
        now, stuck, changed_at = perf_counter(), [], {}
        for number, request in slow.items():
            if now - request.since > _STUCK_SECONDS / 2:
                waits = list(self._waits(number, request, now))
                state = ([(each.node, each.waits_for) for each in waits], getattr(request, "items", 0))
                before, since = self._changed_at.get(number, (state, request.since))
                since = since if before == state else now
                if now - since > _STUCK_SECONDS:
                    stuck += waits
                    since = math.inf  # Logged once, until it moves.
                changed_at[number] = (state, since)
        self._changed_at = changed_at
        for each in stuck[:_MOST_LOGGED]:
            logger.warning("%s", each)
        if len(stuck) > _MOST_LOGGED:
            logger.warning("%d more calls have not moved either; stats().waiting has all", len(stuck) - _MOST_LOGGED)
