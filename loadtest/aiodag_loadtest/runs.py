"""Drives one run from start to end. It keeps the totals and the timeline, and handles interruption."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiodag_loadtest.metrics import Metrics
from aiodag_loadtest.plan import Plan
from aiodag_loadtest.processes import STOP_SIGNALS, GeneratorDied, Generators
from aiodag_loadtest.timeline import Point, Timeline

# Wrappers such as `timeout` deliver one signal twice, and that is no demand to stop without a report.
_ECHO_SECONDS = 1


@dataclass
class Run:
    plan: Plan
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    total: Metrics = field(default_factory=Metrics)
    timeline: list[Point] = field(default_factory=list)
    elapsed: float = 0
    """This many seconds have passed since the warm-up's end."""
    interrupted: bool = False


class Interruption:
    """Remembers Ctrl-C and SIGTERM, so that they end a run with a report and never strike in the middle of a tick."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._noted_at = 0.0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        before = {each: signal.signal(each, self._note) for each in STOP_SIGNALS}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    def _note(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal, self._noted_at = number, time.monotonic()
        elif time.monotonic() - self._noted_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


def perform(plan: Plan, interruption: Interruption, on_tick: Callable[[Run, Metrics], None]) -> Run:
    run = Run(plan)
    timeline = Timeline(plan.load.duration)
    with Generators(plan) as generators:
        try:
            for tick, metrics in generators.ticks():
                run.elapsed = time.monotonic() - generators.start
                if interruption.signal is not None and not run.interrupted:
                    run.interrupted = True
                    generators.stop()
                if tick < 0:
                    metrics.cpu_seconds = 0
                run.total.add(metrics)
                timeline.add(tick, metrics, run.elapsed)
                on_tick(run, metrics)
        except GeneratorDied:
            run.interrupted = True
    run.timeline = timeline.finish(run.elapsed)
    return run
