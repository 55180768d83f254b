"""Keeps track of the user code that a worker runs, and of the time that it takes.

The actor's thread writes all of this. The control thread reads it, and copies each collection in one step, which the
GIL makes safe.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Coroutine, Generator, Iterator
from typing import Any, Final

from aiodag.clock import perf_counter
from aiodag.observability.timeline import MOST_SLICES, Slice, wall_clock_lead
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.table import Step

_SHORT_STRETCH_SECONDS: Final = 100e-6


class Label:
    def __init__(self, name: str, call_timeout: float | None, blocks_loop: bool = True, call: int = 0) -> None:
        self.name = name
        self.call_timeout = call_timeout
        self.blocks_loop = blocks_loop
        self.call = call


class Activity:
    """An activity is a call that has started, or other user code, such as the `close` of a State."""

    def __init__(
        self, label: Label, since: float, run: Run | None = None, started: float = 0.0, ready_at: float = 0.0
    ) -> None:
        self.label = label
        self.since = since
        """Its user code last began to run at this time, by `perf_counter`. It is 0 while none runs."""
        self.run = run
        self.started = started
        self.ready_at = ready_at
        self.result: Any = None
        self.arguments: Any = None
        """This is a dict or a list. It and the result are held only here, so that they can be dropped in one place."""
        self.idle = "its turn"
        """It waits for this while none of its user code runs."""
        self.waits: tuple[str, ...] = ()
        """Its method waits for these, which other calls must bring. That does not count towards `call_timeout`."""

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        self.waits += (what,)
        try:
            yield
        finally:
            self.since = self.since and perf_counter()
            index = self.waits.index(what)
            self.waits = self.waits[:index] + self.waits[index + 1 :]


class Tracker:
    def __init__(self) -> None:
        self.activities: set[Activity] = set()
        self.slices: deque[Slice] | None = None
        """It holds the times of calls while a timeline is being recorded."""
        self.busy_seconds = 0.0
        """The actor's thread has run calls, or handled their values, for this long.

        Polling and awaiting do not count.
        """
        self.busy_since = 0.0
        """This is the start of a stretch that is not in `busy_seconds` yet, or 0."""
        self._recordings = 0
        self._marks: tuple[float, float] | None = None

    @contextlib.contextmanager
    def running(self, label: Label, run: Run | None = None) -> Iterator[None]:
        self.activities.add(activity := Activity(label, perf_counter(), run))
        try:
            yield
        finally:
            self.activities.remove(activity)

    def busy_until_now(self) -> float:
        """A stretch is cleared before it is added, so another thread never counts it twice."""
        return self.busy_seconds + (perf_counter() - since if (since := self.busy_since) else 0)

    def add_untimed(self, polling_seconds: float) -> None:
        """Work outside the timed stretches, such as unpickling or a method's own tasks, shows as CPU time."""
        cpu = time.thread_time() - polling_seconds
        if self._marks is not None:
            self.busy_seconds = max(self.busy_seconds, self._marks[1] + cpu - self._marks[0])
        self._marks = (cpu, self.busy_seconds)

    def begin_recording(self) -> None:
        self._recordings += 1
        if self.slices is None:
            self.slices = deque(maxlen=MOST_SLICES)

    def end_recording(self) -> list[Slice]:
        """The slices' times are the wall clock's, which hosts share."""
        lead, slices = wall_clock_lead(), list(self.slices or ())
        for each in self.activities.copy():
            if (since := each.since) and each.run is not None:
                slices.append(Slice(each.label.name, [each.run.name or each.run.id], since, perf_counter()))
        self._recordings -= 1
        if not self._recordings:
            self.slices = None
        return [each._replace(start=each.start + lead, end=each.end + lead) for each in slices]


class TimedCoroutine:
    """This is a coroutine for `create_task`. It counts the time between the inner one's awaits as busy."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], tracker: Tracker, step: Step | None) -> None:
        self._coroutine = coroutine
        self._step = step
        self._tracker = tracker

    def send(self, value: Any) -> Any:
        started = self._tracker.busy_since = perf_counter()
        try:
            return self._coroutine.send(value)
        finally:
            self._tracker.busy_since = 0.0
            self._tracker.busy_seconds += (seconds := perf_counter() - started)
            if (step := self._step) is not None:
                step.short_stretches = step.short_stretches + 1 if seconds < _SHORT_STRETCH_SECONDS else 0

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, None]:
        raise TypeError("it is for `create_task`")
