"""Writes what actors did for some seconds in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

MOST_SLICES = 100_000


class Slice(NamedTuple):
    """A slice is a stretch of time in which a method ran: a call, a batch, or the making of one item."""

    node: str
    requests: list[int | str]
    start: float
    end: float


def wall_clock_lead() -> float:
    """Gives the wall clock less `perf_counter`. A pause between readings lowers that, so the best of three counts."""
    return max(time.time() - perf_counter() for _ in range(3))


def trace_events(tracks: Iterable[tuple[str, list[Slice]]], start: float, seconds: float) -> dict[str, Any]:
    events: list[dict[str, Any]] = []
    for number, (name, slices) in enumerate(tracks, 1):
        name += f" (the last {MOST_SLICES} calls)" if len(slices) >= MOST_SLICES else ""
        cut = [each._replace(start=max(each.start - start, 0), end=min(each.end - start, seconds)) for each in slices]
        events += _events(number, name, [each for each in cut if each.start < each.end])
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(number: int, name: str, slices: list[Slice]) -> Iterator[dict[str, Any]]:
    """Slices on one thread must not overlap, so coroutines that do get further threads in the actor's track."""
    yield {"ph": "M", "pid": number, "name": "process_name", "args": {"name": name}}
    yield {"ph": "M", "pid": number, "name": "process_sort_index", "args": {"sort_index": number}}
    taken: list[tuple[float, int]] = []
    free: list[int] = []
    for node, requests, start, end in sorted(slices, key=lambda each: each.start):
        while taken and taken[0][0] <= start:
            heapq.heappush(free, heapq.heappop(taken)[1])
        thread = heapq.heappop(free) if free else len(taken)
        heapq.heappush(taken, (end, thread))
        yield {
            "ph": "X",
            "pid": number,
            "tid": number << 16 | thread,
            "name": node,
            "ts": round(start * 1e6, 1),
            "dur": round((end - start) * 1e6, 1),
            "args": {"requests": requests},
        }
