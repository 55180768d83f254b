"""What `dag.stats()` returns. Actors report their figures five times a second while they work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiodag.compiler.plan import CALLER, INPUT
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
    wait_seconds: float
    """From when calls had their arguments until they started."""
    batches: int
    queued: int
    """Calls that have their arguments, and now wait for their actor."""


@dataclass(frozen=True)
class EdgeStats:
    source: str
    receiver: str
    transport: str
    bytes: int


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
    busy_seconds: float
    """Of computing, for any graph, averaged over the replicas. Its rate of growth is the busy share."""
    lost: bool = False
    """Whether every replica is down for good, as opposed to restarting."""


@dataclass(frozen=True)
class Stats:
    inflight: int
    queued: int
    ready: bool
    nodes: Mapping[str, NodeStats]
    actors: Mapping[str, ActorStats]
    waiting: Sequence[Waiting]
    """Where each slow request is, oldest first. One may wait at several nodes."""
    edges: Sequence[EdgeStats]
    lost: str | None = None
    """Why the graph will never run a request again. None while it serves, and while it may recover."""


def waiting_at_entrance(admission: Admission, target: object, now: float) -> list[Waiting]:
    found = admission.waiting(_MOST_LISTED)
    if isinstance(target, OpenGraph):
        found += [(request, "its turn to run again") for request in target.reruns.waiting]
    return [Waiting(request.id, now - request.since, None, None, cause) for request, cause in found]


def node_stats(graph: OpenGraph, prefix: str) -> dict[str, NodeStats]:
    names = list(graph.plan.actors.values())
    queued: Counter[int] = Counter()
    for installation in graph.installations:
        for link, counts in installation.queued.items():
            queued.update({} if link.closed else counts)
    return {
        prefix + call.name: NodeStats(names[call.place], *graph.figures[call.number], queued=queued[call.number])  # type: ignore[misc]
        for call in graph.plan.calls
    }


def edge_stats(graph: OpenGraph, prefix: str) -> list[EdgeStats]:
    """A source may reach one actor by two edges, as a stream and with its end. They count as one."""
    names = {CALLER: "caller", **dict(enumerate(graph.plan.actors.values()))}
    sizes: Counter[tuple[str, str, str]] = Counter()
    for edge in graph.plan.edges:
        source = "input" if edge.source == INPUT else graph.plan.source_name(edge.source)
        sizes[prefix + source, names[edge.receiver], graph.current.transport(edge)] += graph.edge_bytes[edge.number]
    return [EdgeStats(*key, size) for key, size in sizes.items()]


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
        busy_seconds=sum(replica.busy_seconds for replica in replicas) / len(replicas),
        lost=all(replica.loss for replica in replicas),
    )
