"""One run from start to end: its totals, its timeline, and how it is interrupted."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiodag_loadtest.plan import Plan
from aiodag_loadtest.processes import STOP_SIGNALS, TICK, GeneratorDied, Generators
from aiodag_loadtest.tally import Tally

_MOST_POINTS = 400
# Wrappers such as `timeout` deliver one signal twice, and that is no demand to stop without a report.
_ECHO_SECONDS = 1

Point = dict[str, float | None]


@dataclass
class Run:
    plan: Plan
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    total: Tally = field(default_factory=Tally)
    timeline: list[Point] = field(default_factory=list)
    elapsed: float = 0
    """Seconds since the warm-up's end."""
    interrupted: bool = False


class Interruption:
    """Remembers Ctrl-C and SIGTERM, so that they end a run with a report and never strike in the middle of a tally."""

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


def perform(plan: Plan, interruption: Interruption, on_tick: Callable[[Run, Tally], None]) -> Run:
    run = Run(plan)
    ticks_per_point = math.ceil(plan.load.duration / TICK / _MOST_POINTS)
    recent, recent_ticks, ticks = Tally(), 0, 0
    with Generators(plan) as generators:
        try:
            for tick, tally in generators.ticks():
                run.elapsed = time.monotonic() - generators.start
                if interruption.signal is not None and not run.interrupted:
                    run.interrupted = True
                    generators.stop()
                if tick < 0:
                    tally.cpu_seconds = 0
                run.total.add(tally)
                recent.add(tally)
                if tick >= 0:
                    ticks, recent_ticks = tick + 1, recent_ticks + 1
                if recent_ticks == ticks_per_point:
                    _add_point(run, recent, ticks, recent_ticks)
                    recent, recent_ticks = Tally(), 0
                on_tick(run, tally)
        except GeneratorDied:
            run.interrupted = True
    if recent_ticks:
        _add_point(run, recent, ticks, recent_ticks)
    return run


def _add_point(run: Run, recent: Tally, ticks: int, recent_ticks: int) -> None:
    end = min(ticks * TICK, run.elapsed)
    seconds = end - (ticks - recent_ticks) * TICK
    if seconds < TICK / 5:
        return  # The run's last sliver is too short to have a rate.
    p50, p99 = recent.durations["latency"].percentiles([50, 99])
    run.timeline.append(
        {
            "t_s": round(end, 3),
            "sent_per_s": round(recent.sent / seconds, 3),
            "succeeded_per_s": round(recent.succeeded / seconds, 3),
            "failed_per_s": round(recent.failed / seconds, 3),
            "in_flight": run.total.unfinished,
            "latency_p50_ms": p50,
            "latency_p99_ms": p99,
            "ttft_p99_ms": recent.durations["ttft"].percentiles([99])[0],
            "lag_p99_ms": recent.durations["lag"].percentiles([99])[0],
        }
    )
