"""Counts one graph's requests as they end.

The counts are plain numbers, because a Prometheus metric would take a lock for each request.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from time import perf_counter
from typing import Any

from aiodag_server.http.problems import Disconnected, Problem

BOUNDS = [round(step * 10.0**power, 6) for power in range(-4, 3) for step in (1, 1.5, 2, 3, 5, 7)][:-2]
"""The buckets' upper bounds run from 0.1 ms to 300 s."""

_OUTCOMES = {408: "timeout", 429: "overloaded", 500: "failed", 502: "actor_died", 503: "unavailable", 504: "timeout"}
_USAGE_KEYS = {"finish_reason", "prompt_tokens", "completion_tokens"}


def is_usage(item: Any) -> bool:
    """Say whether an item reports token usage.

    A language model's graph yields such items around its text. The first one comes before the model has run.
    """
    return type(item) is dict and bool(item) and item.keys() <= _USAGE_KEYS


class LatencyHistogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0

    def add_since(self, start: float) -> None:
        """Record the time that has passed since `start`, which is a reading of `perf_counter`."""
        seconds = perf_counter() - start
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds

    def add(self, other: LatencyHistogram) -> None:
        self.counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        self.seconds += other.seconds

    def describe(self) -> dict[str, Any]:
        return {"bounds": BOUNDS, "counts": self.counts, "seconds": self.seconds}


class RequestMetrics:
    def __init__(self) -> None:
        self.latency = LatencyHistogram()
        """Only the requests that succeeded are counted here."""
        self.first_item = LatencyHistogram()
        self._failures = dict.fromkeys(["invalid", "disconnected", *_OUTCOMES.values()], 0)

    def timing_first_item(self, encode: Callable[[Any], bytes], since: float) -> Callable[[Any], bytes]:
        """Wrap `encode` for a stream that has begun with usage.

        The wrapper records when the first item of another kind passes.
        """
        is_timed = False

        def timing(item: Any) -> bytes:
            nonlocal is_timed
            if not (is_timed or is_usage(item)):
                is_timed = True
                self.first_item.add_since(since)
            return encode(item)

        return timing

    def add_failure(self, problem: Problem) -> None:
        outcome = "disconnected" if isinstance(problem, Disconnected) else _OUTCOMES.get(problem.status, "invalid")
        self._failures[outcome] += 1

    def add(self, other: RequestMetrics) -> None:
        self.latency.add(other.latency)
        self.first_item.add(other.first_item)
        for outcome, count in other._failures.items():
            self._failures[outcome] += count

    def outcomes(self) -> dict[str, int]:
        return {"ok": sum(self.latency.counts), **self._failures}

    def describe(self) -> dict[str, Any]:
        return {
            "outcomes": self.outcomes(),
            "latency": self.latency.describe(),
            "first_item": self.first_item.describe(),
        }
