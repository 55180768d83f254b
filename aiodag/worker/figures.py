"""What an actor measures of its own work, and tells the caller for `stats()` and timelines."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine, Generator
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aiodag.worker.graphs import InstalledGraph
    from aiodag.worker.runs import Run

MOST_SLICES = 100_000


class Slice(NamedTuple):
    """A stretch of time in which a method ran: a call, a batch, or the making of one item."""

    node: str
    requests: list[int | str]
    start: float
    end: float


class Timesheet:
    def __init__(self) -> None:
        self.busy_seconds = 0.0
        """In which this actor's thread ran a call or handled its values. Polling and awaiting do not count."""
        self.busy_since = 0.0
        """The start of a stretch that is not in `busy_seconds` yet, or 0."""
        self.recordings: list[list[Slice]] = []

    def busy_until_now(self) -> float:
        """From another thread. A stretch is cleared before it is added, so it is never counted twice."""
        return self.busy_seconds + (perf_counter() - since if (since := self.busy_since) else 0)

    def note(self, node: str, runs: list[Run], started: float, ended: float) -> None:
        requests = [(run.tag and run.tag.request_id) or run.request for run in runs]
        for slices in self.recordings:
            if len(slices) < MOST_SLICES:
                slices.append(Slice(node, requests, started, ended))

    async def record(self, seconds: float) -> list[Slice]:
        """Their times are the wall clock's, which hosts share."""
        slices: list[Slice] = []
        self.recordings.append(slices)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.recordings[:] = [each for each in self.recordings if each is not slices]
        offset = time.time() - perf_counter()
        return [Slice(node, requests, start + offset, end + offset) for node, requests, start, end in slices]


class Timed(Coroutine[Any, Any, None]):
    """Adds the time between a coroutine's awaits to a timesheet."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], timesheet: Timesheet) -> None:
        self._coroutine = coroutine
        self._timesheet = timesheet

    def send(self, value: Any) -> Any:
        started = self._timesheet.busy_since = perf_counter()
        try:
            return self._coroutine.send(value)
        finally:
            self._timesheet.busy_since = 0.0
            self._timesheet.busy_seconds += perf_counter() - started

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, None]:
        raise TypeError("it is for `create_task`")


def take_figures(graph: InstalledGraph) -> dict[str, Any]:
    """What has been done since the last time, and how many calls wait for this actor now."""
    sent = {}
    for step in graph.steps:
        for outlet in (*step.outlets, *step.stream_outlets):
            sent[outlet.number], outlet.bytes = outlet.bytes, 0
    waiting = (run for run in graph.runs.values() if run.queued and not run.aborted)
    return {
        "calls": {step.call.number: step.take_figures() for step in graph.steps},
        "bytes": sent,
        "queued": dict(Counter(graph.steps[run.cursor].call.number for run in waiting)),
    }
