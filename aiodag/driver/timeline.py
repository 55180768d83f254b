"""Records what actors do for some seconds, in the Trace Event format that Perfetto opens."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from aiodag.channels import frames
from aiodag.driver.replicas import Replica
from aiodag.errors import ActorDiedError, InvalidInputError
from aiodag.worker.figures import MOST_SLICES, Slice

_LONGEST_SECONDS = 60
_GRACE_SECONDS = 10
"""For an actor that is inside a `def` when the recording starts or ends."""


async def record(replicas: Sequence[Replica], seconds: float) -> dict[str, Any]:
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise InvalidInputError(f"seconds: a recording lasts more than 0 and at most {_LONGEST_SECONDS}, not {seconds}")
    tracks = await asyncio.gather(*(_track(replica, seconds) for replica in replicas))
    origin = min((each.start for _, slices in tracks for each in slices), default=0.0)
    events = [event for number, track in enumerate(tracks, 1) for event in _events(number, *track, origin)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


async def _track(replica: Replica, seconds: float) -> tuple[str, list[Slice]]:
    if replica.leader is None:
        return f"{replica.name} (down)", []
    try:
        async with asyncio.timeout(seconds + _GRACE_SECONDS):
            slices = await replica.leader.ask(frames.RECORD, 0, pickle.dumps(seconds))
    except ActorDiedError:
        return f"{replica.name} (died)", []
    except TimeoutError:
        return f"{replica.name} (did not answer)", []
    return replica.name + (f" (first {MOST_SLICES} calls)" if len(slices) == MOST_SLICES else ""), slices


def _events(number: int, name: str, slices: list[Slice], origin: float) -> Iterator[dict[str, Any]]:
    """Slices on one thread must not overlap, so coroutines that do get further lanes of the actor's track."""
    yield {"ph": "M", "pid": number, "name": "process_name", "args": {"name": name}}
    yield {"ph": "M", "pid": number, "name": "process_sort_index", "args": {"sort_index": number}}
    lanes: list[float] = []
    for node, requests, start, end in sorted(slices, key=lambda each: each.start):
        lane = next((at for at, free_at in enumerate(lanes) if free_at <= start), len(lanes))
        lanes[lane : lane + 1] = [end]
        yield {
            "ph": "X",
            "pid": number,
            "tid": number << 16 | lane,
            "name": node,
            "ts": round((start - origin) * 1e6, 1),
            "dur": round((end - start) * 1e6, 1),
            "args": {"requests": requests},
        }
