"""Records what actors do for some seconds, in the Trace Event format that Perfetto opens."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections.abc import Iterator, Sequence
from typing import Any

from aiodag.channels import frames
from aiodag.driver.members import Member
from aiodag.driver.replicas import Replica
from aiodag.errors import ActorDiedError, InvalidInputError
from aiodag.worker.figures import MOST_SLICES, Slice

_LONGEST_SECONDS = 60
_GRACE_SECONDS = 10
"""For an actor that is inside a `def` when the recording ends."""


async def record(replicas: Sequence[Replica], seconds: float) -> dict[str, Any]:
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise InvalidInputError(f"seconds: a recording lasts more than 0 and at most {_LONGEST_SECONDS}, not {seconds}")
    leaders = [replica.leader for replica in replicas]
    for leader in filter(None, leaders):
        leader.link.send(frames.RECORD)
    start = time.time()
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        for leader in filter(None, leaders):
            leader.link.send(frames.RECORDED)
        raise
    events: list[dict[str, Any]] = []
    tracks = await asyncio.gather(*map(_track, leaders))
    for number, (replica, (remark, slices)) in enumerate(zip(replicas, tracks, strict=True), 1):
        cut = [each._replace(start=max(each.start - start, 0), end=min(each.end - start, seconds)) for each in slices]
        events += _events(number, replica.name + remark, [each for each in cut if each.start < each.end])
    return {"traceEvents": events, "displayTimeUnit": "ms"}


async def _track(leader: Member | None) -> tuple[str, list[Slice]]:
    if leader is None:
        return " (down)", []
    try:
        async with asyncio.timeout(_GRACE_SECONDS):
            slices = await leader.ask(frames.RECORDED)
    except ActorDiedError:
        return " (died)", []
    except TimeoutError:
        return " (inside a call that has not ended)", []
    return f" (the last {MOST_SLICES} calls)" if len(slices) >= MOST_SLICES else "", slices


def _events(number: int, name: str, slices: list[Slice]) -> Iterator[dict[str, Any]]:
    """Slices on one thread must not overlap, so coroutines that do get further lanes of the actor's track."""
    yield {"ph": "M", "pid": number, "name": "process_name", "args": {"name": name}}
    yield {"ph": "M", "pid": number, "name": "process_sort_index", "args": {"sort_index": number}}
    taken: list[tuple[float, int]] = []
    free: list[int] = []
    for node, requests, start, end in sorted(slices, key=lambda each: each.start):
        while taken and taken[0][0] <= start:
            heapq.heappush(free, heapq.heappop(taken)[1])
        lane = heapq.heappop(free) if free else len(taken)
        heapq.heappush(taken, (end, lane))
        yield {
            "ph": "X",
            "pid": number,
            "tid": number << 16 | lane,
            "name": node,
            "ts": round(start * 1e6, 1),
            "dur": round((end - start) * 1e6, 1),
            "args": {"requests": requests},
        }
