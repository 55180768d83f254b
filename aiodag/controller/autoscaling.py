"""Decides how many replicas an autoscaled actor should have. It is given samples of the load, and does no I/O."""

from __future__ import annotations

import math
import statistics
from collections import deque

from aiodag.graph.autoscale import Autoscale

SAMPLE_SECONDS = 0.2
_RISE_SAMPLES = 3
"""The load must be high in this many samples in a row."""
_MEDIAN_SAMPLES = 5
_TOLERANCE = 0.1
"""A load that is this share of one replica's target above a count does not call for the next."""
_REGRET_SECONDS = 60.0
"""A rise this soon after a fall shows that the fall went too far."""
_LEAST_CAUTION_SECONDS = 60.0
_MOST_CAUTION_SECONDS = 3600.0
_REAL_FALL = 0.3
"""A load below this share of an earlier one is not the same load with other noise."""


class _Lull:
    """It measures a stretch of low load."""

    def __init__(self) -> None:
        self.since = math.inf
        self.peak = 0.0

    def observe(self, now: float, load: float, is_low: bool) -> float:
        """Gives how long it has lasted, which is negative if the load is not low."""
        self.since, self.peak = (min(self.since, now), max(self.peak, load)) if is_low else (math.inf, 0.0)
        return now - self.since


class Autoscaler:
    """It grows by the least of the latest samples, and shrinks by the greatest of their medians. So noise does neither.

    A `def` serves one request at a time, so its load can look low just because it has enough replicas. If a fall
    has to be undone, the next one needs a longer lull, which doubles whenever that happens again.
    """

    def __init__(self, policy: Autoscale) -> None:
        self.policy = policy
        self._samples: deque[float] = deque(maxlen=_MEDIAN_SAMPLES)
        self._lull, self._deep_lull = _Lull(), _Lull()
        self._fall = (-math.inf, 0.0)
        """The latest fall happened at this time, under this load."""
        self._misleading_load = 0.0
        """The latest fall that had to be undone happened under this load."""
        self._patience = policy.down_after

    def decide(self, now: float, count: int, load: float) -> int:
        """`load` is how many requests run or wait for the actor, and is above 0 if any came since the last sample."""
        self._samples.append(load)
        latest = list(self._samples)[-_RISE_SAMPLES:]
        if (needed := self._needed(min(latest) if len(latest) == _RISE_SAMPLES else 0)) > count:
            return self._rise(now, needed)
        usual = statistics.median(self._samples) or statistics.fmean(self._samples)
        is_low = self._needed(usual) < count
        is_far_lower = is_low and usual < _REAL_FALL * self._misleading_load
        if self._deep_lull.observe(now, usual, is_far_lower) >= self.policy.down_after:
            self._patience, self._misleading_load = self.policy.down_after, 0.0
            return self._fall_to(now, self._deep_lull.peak)
        if self._lull.observe(now, usual, is_low) >= self._patience:
            return self._fall_to(now, self._lull.peak)
        return count

    def _rise(self, now: float, count: int) -> int:
        fell_at, fall_load = self._fall
        if now - fell_at < _REGRET_SECONDS and fall_load > 1:
            longer = min(max(2 * self._patience, _LEAST_CAUTION_SECONDS), _MOST_CAUTION_SECONDS)
            self._patience, self._misleading_load = max(longer, self.policy.down_after), fall_load
        self._lull, self._deep_lull, self._fall = _Lull(), _Lull(), (-math.inf, 0.0)
        return count

    def _fall_to(self, now: float, load: float) -> int:
        self._lull, self._deep_lull, self._fall = _Lull(), _Lull(), (now, load)
        return self._needed(load)

    def _needed(self, load: float) -> int:
        count = max(math.ceil(load / self.policy.target - _TOLERANCE), int(load > 0))
        return min(max(count, self.policy.min), self.policy.max)
