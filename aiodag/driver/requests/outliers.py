"""Keeps traffic from a replica that fails far more often than its peers. It does no I/O.

A replica that fails at once is never busy, so it would otherwise attract the most. Replicas are only compared with each
other, so bad input, which fails on all of them, singles out none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Final

_WEIGHT: Final = 1 / 16
"""The latest outcome has this share in a failure rate."""
_MARGIN: Final = 0.2
"""An outlier's rate is this much above twice its best peer's. Four failures in a row take a sound replica there."""
_CHANCE: Final = 1e-4
"""A run of failures that is less likely than this at the best peer's rate makes an outlier too."""
_FIRST_GAP: Final = 4
_LONGEST_GAP: Final = 64


class _Record:
    def __init__(self) -> None:
        self.rate = 0.0
        self.failures_in_a_row = 0
        self.gap = _FIRST_GAP
        """While it is an outlier, it gets one trial after this many requests have gone to its peers."""
        self.passed_over = 0

    def is_far_worse_than(self, best: float) -> bool:
        """Amid much bad input no rate can be twice another, but an unbroken run of failures still shows."""
        if not self.failures_in_a_row or self.rate == best:
            return False
        return self.rate > 2 * best + _MARGIN or math.pow(max(best, _MARGIN), self.failures_in_a_row) < _CHANCE


class Outliers:
    def __init__(self) -> None:
        self.records: dict[int, _Record] = {}
        """Only the workers that have failed lately have one."""

    def on_failure(self, worker: int) -> None:
        record = self.records.setdefault(worker, _Record())
        record.rate += _WEIGHT * (1 - record.rate)
        record.failures_in_a_row += 1

    def on_success(self, worker: int) -> None:
        if (record := self.records.get(worker)) is not None:
            record.rate -= _WEIGHT * record.rate
            record.failures_in_a_row, record.gap, record.passed_over = 0, _FIRST_GAP, 0
            if record.rate < 0.001:
                del self.records[worker]

    def among(self, workers: Sequence[int]) -> list[int]:
        """Gives the outliers among the replicas of one actor. The best of them is never one."""
        records = [self.records.get(worker) for worker in workers]
        best = min([0.0 if each is None else each.rate for each in records])
        return [
            worker
            for worker, each in zip(workers, records, strict=True)
            if each is not None and each.is_far_worse_than(best)
        ]

    def is_due_for_trial(self, worker: int) -> bool:
        record = self.records[worker]
        return record.passed_over >= record.gap

    def on_choice(self, outliers: Sequence[int], chosen: Sequence[int]) -> None:
        for worker in outliers:
            record = self.records[worker]
            if worker in chosen:
                record.gap, record.passed_over = min(2 * record.gap, _LONGEST_GAP), 0
            else:
                record.passed_over += 1

    def keep_only(self, workers: set[int]) -> None:
        self.records = {worker: record for worker, record in self.records.items() if worker in workers}
