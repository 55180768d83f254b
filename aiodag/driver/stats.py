"""What `dag.stats()` returns. Actors report their figures five times a second while they work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from aiodag.driver.graphs import OpenGraph
from aiodag.driver.members import Member


@dataclass(frozen=True)
class NodeStats:
    actor: str
    calls: int
    errors: int
    seconds: float


@dataclass(frozen=True)
class ActorStats:
    pid: int | None
    alive: bool
    calls: int
    seconds: float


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


def actor_stats(name: str, member: Member, nodes: Mapping[str, NodeStats]) -> ActorStats:
    own = [node for node in nodes.values() if node.actor == name]
    return ActorStats(
        member.pid, member.death is None, sum(node.calls for node in own), sum(node.seconds for node in own)
    )
