"""What `dag.stats()` returns. Actors report their figures five times a second while they work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

from aiodag.driver.admission import Admission
from aiodag.driver.graphs import OpenGraph
from aiodag.driver.replicas import Replica
from aiodag.driver.watch import Waiting

_MOST_LISTED = 100


@dataclass(frozen=True)
class NodeStats:
    actor: str
    calls: int
    errors: int
    seconds: float


@dataclass(frozen=True)
class ActorStats:
    pid: int | None
    """That of its first replica, or of that one's rank 0."""
    alive: bool
    """Whether any replica is up."""
    calls: int
    seconds: float
    pids: list[int | None]
    """One for each replica: None while it is down."""
    restarts: int
    start_seconds: float
    """How long its latest start took, on the slowest replica."""


@dataclass(frozen=True)
class Stats:
    inflight: int
    queued: int
    ready: bool
    nodes: Mapping[str, NodeStats]
    actors: Mapping[str, ActorStats]
    waiting: Sequence[Waiting]
    """Where each slow request is, oldest first. One may wait at several nodes."""


def waiting_at_entrance(admission: Admission, target: object) -> list[Waiting]:
    found = admission.waiting(_MOST_LISTED)
    if isinstance(target, OpenGraph):
        found += [(request, "its turn to run again") for request in target.reruns.waiting]
    return [Waiting(request.id, perf_counter() - request.since, None, None, cause) for request, cause in found]


def node_stats(graph: OpenGraph) -> dict[str, NodeStats]:
    names = list(graph.plan.actors.values())
    return {
        call.name: NodeStats(names[call.place], *graph.figures.get(call.number, (0, 0, 0.0)))
        for call in graph.plan.calls
    }


def actor_stats(name: str, replicas: Sequence[Replica], nodes: Mapping[str, NodeStats]) -> ActorStats:
    own = [node for node in nodes.values() if node.actor == name]
    return ActorStats(
        pid=replicas[0].pid,
        alive=any(replica.leader for replica in replicas),
        calls=sum(node.calls for node in own),
        seconds=sum(node.seconds for node in own),
        pids=[replica.leader.pid if replica.leader else None for replica in replicas],
        restarts=sum(replica.restarts for replica in replicas),
        start_seconds=max(replica.start_seconds for replica in replicas),
    )
