"""What an actor measures of its own work, and tells the caller for `stats()` and timelines."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Coroutine, Generator, Iterable
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aiodag.worker.graphs import InstalledGraph
    from aiodag.worker.runs import Run

MOST_SLICES = 100_000
_RECENT_SLICES = 16


class Slice(NamedTuple):
    """A stretch of time in which a method ran: a call, a batch, or the making of one item."""

    node: str
    requests: list[int | str]
    start: float
    end: float


def wall_clock_lead() -> float:
    """Over `perf_counter`. A pause between the two readings makes it seem less, so the greatest of a few counts."""
    return max(time.time() - perf_counter() for _ in range(3))


class Timesheet:
    def __init__(self) -> None:
        self.busy_seconds = 0.0
        """In which this actor's thread ran a call or handled its values. Polling and awaiting do not count."""
        self.busy_since = 0.0
        """The start of a stretch that is not in `busy_seconds` yet, or 0."""
        self.recordings = 0
        self._slices: deque[Slice] = deque(maxlen=_RECENT_SLICES)
        """Between recordings, the latest slow ones: one of them may be what keeps a recording from starting."""
        self._marks = (0.0, 0.0)

    def busy_until_now(self) -> float:
        """From another thread. A stretch is cleared before it is added, so it is never counted twice."""
        return self.busy_seconds + (perf_counter() - since if (since := self.busy_since) else 0)

    def mark(self, polling_seconds: float) -> None:
        self._marks = (time.thread_time() - polling_seconds, self.busy_seconds)

    def add_untimed(self, polling_seconds: float) -> None:
        """Work outside the timed stretches, such as unpickling or a method's own tasks, shows as CPU time."""
        cpu, busy = self._marks
        self.busy_seconds = max(self.busy_seconds, busy + time.thread_time() - polling_seconds - cpu)

    def note(self, node: str, runs: list[Run], started: float, ended: float) -> None:
        self._slices.append(Slice(node, [run.name for run in runs], started, ended))

    def begin_recording(self) -> None:
        self.recordings += 1
        self._slices = deque(self._slices, MOST_SLICES)

    def end_recording(self, still_open: Iterable[Slice]) -> list[Slice]:
        """Their times are the wall clock's, which hosts share."""
        lead = wall_clock_lead()
        slices = [Slice(*each[:2], each.start + lead, each.end + lead) for each in (*self._slices, *still_open)]
        self.recordings -= 1
        if not self.recordings:
            self._slices = deque(self._slices, _RECENT_SLICES)
        return slices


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
    queued: Counter[int] = Counter()
    for run in (each for each in graph.runs.values() if not each.aborted):
        if run.queued:
            queued[graph.steps[run.cursor].call.number] += 1
        for call in (each for each in graph.program.calls if each.maps):
            if not any(writer.full for writer in run.streams.writers.values()):  # Else it waits for its reader.
                queued[call.number] += min(len(reader.entries) for reader in run.streams.readers[call.number])
    return {
        "calls": {step.call.number: step.take_figures() for step in graph.steps},
        "bytes": sent,
        "queued": dict(queued),
    }
