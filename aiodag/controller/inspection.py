"""Asks the workers' control threads for timelines, and for the metrics that actors keep themselves."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from aiodag.controller.replica_sets import Directory, ReplicaSet
from aiodag.controller.replicas import Replica
from aiodag.controller.workers import WorkerHandle
from aiodag.errors import InvalidInputError
from aiodag.observability.prometheus import add_labels
from aiodag.observability.timeline import trace_events
from aiodag.protocol.messages import CollectMetrics, Record

_LONGEST_SECONDS = 60
_TIMELINE_SECONDS = 10.0
_METRICS_SECONDS = 2.0
"""A worker that does not answer within these times, as when it holds the GIL, is left out."""


async def record(replicas: Sequence[Replica], seconds: float) -> dict[str, Any]:
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise InvalidInputError(f"seconds: a recording lasts more than 0 and at most {_LONGEST_SECONDS}, not {seconds}")
    leaders = {replica: replica.leader for replica in replicas if replica.leader}
    for leader in leaders.values():
        leader.control.tell(Record(is_on=True))
    start = time.time()
    try:
        await asyncio.sleep(seconds)
    finally:
        replies = {replica: leader.call(Record(is_on=False)) for replica, leader in leaders.items()}
    results = await asyncio.gather(*(_list_from(each, _TIMELINE_SECONDS) for each in replies.values()))
    slices = dict(zip(replies, results, strict=True))

    def remark(replica: Replica) -> str:
        if replica not in leaders:
            return " (down)"
        return " (died)" if leaders[replica].death else " (did not answer)" if replies[replica].cancelled() else ""

    return trace_events([(each.name + remark(each), slices.get(each, [])) for each in replicas], start, seconds)


async def collect_metrics(directory: Directory) -> dict[str, list[Any]]:
    async def of_worker(worker: WorkerHandle, name: str) -> list[Any]:
        spec = worker.spec
        rank = {"rank": str(spec.rank)} if spec.actor._options.ranks > 1 else {}
        families = await _list_from(worker.call(CollectMetrics()), _METRICS_SECONDS)
        return add_labels(families, {"actor": name, "replica": str(spec.replica)} | rank)

    async def of_actor(name: str, running: ReplicaSet) -> tuple[str, list[Any]]:
        replicas = running.replicas
        found = await asyncio.gather(*(of_worker(w, name) for each in replicas if each.leader for w in each.workers))
        return name, [family for families in found for family in families]

    return dict(await asyncio.gather(*(of_actor(*each) for each in directory.values())))


async def _list_from(reply: asyncio.Future[Any], timeout: float) -> list[Any]:
    """Gives an empty list if the worker has died, or does not answer in time."""
    try:
        async with asyncio.timeout(timeout):
            result = await reply
    except TimeoutError:
        return []
    return [] if isinstance(result, Exception) else list(result)
