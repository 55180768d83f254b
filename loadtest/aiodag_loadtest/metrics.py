"""Counts and histograms of a stretch of a run. Their size is fixed, and those of several processes add up exactly."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from hdrh.histogram import HdrHistogram

_LONGEST_MICROSECONDS = 24 * 3600 * 10**6
_SIGNIFICANT_FIGURES = 3


class Durations:
    """Takes seconds and gives milliseconds."""

    def __init__(self) -> None:
        self._histogram = HdrHistogram(1, _LONGEST_MICROSECONDS, _SIGNIFICANT_FIGURES)
        self._sum = 0.0

    def __del__(self) -> None:
        # A histogram and its encoder refer to each other. Left to the collector, which goes by the number of objects
        # and not their size, hundreds of them would pile up.
        self._histogram.encoder = None

    def __len__(self) -> int:
        return int(self._histogram.get_total_count())

    def __getstate__(self) -> tuple[bytes, float]:
        return self._histogram.encode(), self._sum

    def __setstate__(self, state: tuple[bytes, float]) -> None:
        self._histogram, self._sum = HdrHistogram.decode(state[0]), state[1]

    def record(self, seconds: float) -> None:
        self._histogram.record_value(min(max(round(seconds * 1e6), 0), _LONGEST_MICROSECONDS))
        self._sum += seconds

    def add(self, other: "Durations") -> None:
        self._histogram.add(other._histogram)
        self._sum += other._sum

    def mean(self) -> float | None:
        return round(self._sum / len(self) * 1e3, 3) if self else None

    def percentiles(self, levels: Sequence[float]) -> list[float | None]:
        if not self:
            return [None] * len(levels)
        found = self._histogram.get_percentile_to_value_dict(levels)
        return [found[level] / 1e3 for level in levels]


class _Measures(dict[str, Durations]):
    def __missing__(self, name: str) -> Durations:
        return self.setdefault(name, Durations())


@dataclass
class Metrics:
    sent: int = 0
    succeeded: int = 0
    good: int = 0
    disconnected: int = 0
    items: int = 0
    cpu_seconds: float = 0
    first_success: float = math.inf
    last_success: float = 0
    failures: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    over_limit: Counter[str] = field(default_factory=Counter)
    durations: _Measures = field(default_factory=_Measures)

    @property
    def failed(self) -> int:
        return self.failures.total()

    @property
    def unfinished(self) -> int:
        return self.sent - self.succeeded - self.failed - self.disconnected

    def add(self, other: "Metrics") -> None:
        self.sent += other.sent
        self.succeeded += other.succeeded
        self.good += other.good
        self.disconnected += other.disconnected
        self.items += other.items
        self.cpu_seconds += other.cpu_seconds
        self.first_success = min(self.first_success, other.first_success)
        self.last_success = max(self.last_success, other.last_success)
        self.failures.update(other.failures)
        self.examples = other.examples | self.examples
        self.over_limit.update(other.over_limit)
        for name, durations in other.durations.items():
            self.durations[name].add(durations)
