"""What `dag.stats()` returns. Actors report their figures five times a second while they work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiodag.driver.graphs import OpenGraph
from aiodag.driver.replicas import Replica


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
    """One for each replica."""
    restarts: int


@dataclass(frozen=True)
class Stats:
    inflight: int
    queued: int
    ready: bool
    nodes: Mapping[str, NodeStats]
    actors: Mapping[str, ActorStats]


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
        pids=[replica.pid for replica in replicas],
        restarts=sum(replica.restarts for replica in replicas),
    )
