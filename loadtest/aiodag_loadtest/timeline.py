"""A timeline holds a run's metrics over time, in a bounded number of points."""

import math

from aiodag_loadtest.metrics import Metrics
from aiodag_loadtest.processes import TICK

_MOST_POINTS = 400
_TIMER_SLACK = 0.01
"""A tick can come this much early, and still be a whole one."""

Point = dict[str, float | None]


class Timeline:
    """A point is made once the next interval is complete, because the run's last, partial one joins the one before.

    Alone, it could be so short that the replies of one batch would make its rate a spike.
    """

    def __init__(self, duration: float) -> None:
        self._ticks_per_point = math.ceil(duration / TICK / _MOST_POINTS)
        self._points: list[Point] = []
        self._complete, self._partial = Metrics(), Metrics()
        self._start = self._end = 0.0
        """The complete interval runs between these two times."""
        self._in_flight = 0

    def add(self, tick: int, metrics: Metrics, elapsed: float) -> None:
        self._partial.add(metrics)
        end = (tick + 1) * TICK
        if tick >= 0 and (tick + 1) % self._ticks_per_point == 0 and elapsed > end - _TIMER_SLACK:
            self._add_point()
            self._complete, self._partial = self._partial, Metrics()
            self._start, self._end = self._end, end

    def finish(self, elapsed: float) -> list[Point]:
        self._complete.add(self._partial)
        self._end = elapsed
        self._add_point()
        return self._points

    def _add_point(self) -> None:
        metrics, seconds = self._complete, self._end - self._start
        if seconds <= 0:
            return
        self._in_flight += metrics.unfinished
        p50, p99 = metrics.durations["latency"].percentiles([50, 99])
        self._points.append(
            {
                "t_s": round(self._end, 3),
                "sent_per_s": round(metrics.sent / seconds, 3),
                "succeeded_per_s": round(metrics.succeeded / seconds, 3),
                "failed_per_s": round(metrics.failed / seconds, 3),
                "in_flight": self._in_flight,
                "latency_p50_ms": p50,
                "latency_p99_ms": p99,
                "ttft_p99_ms": metrics.durations["ttft"].percentiles([99])[0],
                "lag_p99_ms": metrics.durations["lag"].percentiles([99])[0],
            }
        )
