"""Works out what a slow request waits for, from the statuses of the workers on its route."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import CLIENT, INPUT, Call


class Status(msgspec.Struct):
    """A worker answers a probe with this. Requests go by the ids of their attempts, and calls by their numbers."""

    busy_seconds: float = 0.0
    is_busy: bool = False
    """It is true if the worker holds a request of the graph, or runs any user code."""
    present: int = 0
    """This many of the graph's requests have a call here that runs, or that waits only for the actor."""
    overdue: str | None = None
    """It says which user code has run past its `call_timeout`."""
    blocker: str | None = None
    """This `def` keeps everything else on the worker waiting."""
    started: dict[int, int] = {}
    """For each request that the probe named, this many of the worker's calls have had their turn."""
    open_calls: dict[tuple[int, int], str] = {}
    """It says what each call that has started waits for, by request and call."""
    held: set[int] = set()
    """The next call of each of these requests waits for credit."""
    calls: dict[int, tuple[Any, ...]] = {}
    """Each call has five totals: calls, errors, seconds, seconds of waiting, and batches."""
    queued: dict[int, int] = {}
    sent_bytes: dict[int, int] = {}
    """Each edge has carried this many bytes."""

    def add_totals(self, other: Status) -> None:
        for call, added in other.calls.items():
            self.calls[call] = tuple(map(operator.add, self.calls.get(call, (0,) * len(added)), added))
        for edge, size in other.sent_bytes.items():
            self.sent_bytes[edge] = self.sent_bytes.get(edge, 0) + size


class SlowRequest(NamedTuple):
    attempt: int
    name: int | str
    since: float
    workers: Sequence[int]
    is_cancelled: bool
    items: int
    """It has delivered this many items, which is a sign of progress."""


@dataclass(frozen=True)
class Waiting:
    """This says where a slow request is. Printing it gives one line for a log."""

    request: int | str
    """This is the request's `aiodag.request_id`, or else its number."""
    seconds: float
    """The request was made this long ago."""
    node: str | None
    """It waits at the node of this name. That is None while it waits to start."""
    actor: str | None
    """That node runs on this actor."""
    waits_for: str
    """This says in words what it waits for."""

    def __str__(self) -> str:
        place = f" at {self.node}" if self.node else ""
        return f"request {self.request}, {self.seconds:.1f} s old, waits{place} for {self.waits_for}"


class Report(NamedTuple):
    """A report holds what is known of one worker on a route."""

    name: str
    status: Status
    is_silent: bool


def diagnose(plan: GraphPlan, request: SlowRequest, reports: Sequence[Report], now: float) -> Iterator[Waiting]:
    """Lists the calls that are open, and those that only their actor keeps from starting. `reports` is by place."""
    started, ended = {INPUT, *(call.number for call in plan.calls if call.place == CLIENT)}, {INPUT}
    upcoming: list[Call] = []
    causes: list[tuple[Call, str]] = []
    for program, (_, status, _) in zip(plan.programs, reports, strict=True):
        count = status.started.get(request.attempt, 0)
        upcoming += program.calls[count : count + 1]
        for index, call in enumerate(program.calls):
            if cause := status.open_calls.get((request.attempt, call.number)):
                causes.append((call, f"{cause}, though it has been cancelled" if request.is_cancelled else cause))
                started.add(call.number)
            elif index < count:
                ended.add(call.number)
    for call in [] if request.is_cancelled else upcoming:
        streams = {plan.edges[edge].source for edge in (*call.maps, *(each.edge for each in call.wholes))}
        if call.number not in started and call.needs <= ended and streams <= started | ended:
            causes.append((call, _obstacle(request.attempt, call, reports[call.place])))
    for call, cause in causes:
        yield Waiting(request.name, now - request.since, call.name, reports[call.place].name, cause)


def _obstacle(attempt: int, call: Call, report: Report) -> str:
    if report.is_silent:
        return f"{report.name}, which does not answer: it holds the GIL, or is stopped"
    if attempt in report.status.held:
        return "its readers to take earlier results"
    if report.status.blocker:
        return f"{report.name}, which is inside {report.status.blocker}"
    return f"a batch on {report.name}" if call.batching else f"its turn on {report.name}"
