"""`dag.stats()` returns these. The workers' metrics are read five times a second while a graph is in use."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

from aiodag.compiler.program import CLIENT, INPUT
from aiodag.controller.replicas import Directory, Replica
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.graph_client import GraphClient
from aiodag.observability.waiting import Waiting


@dataclass(frozen=True)
class NodeStats:
    actor: str
    calls: int
    errors: int
    seconds: float
    wait_seconds: float
    """Calls have waited this long in all, from when they had their arguments until they started."""
    batches: int
    queued: int
    """This many calls have their arguments, and now wait for their actor."""


@dataclass(frozen=True)
class EdgeStats:
    source: str
    receiver: str
    transport: str
    bytes: int


@dataclass(frozen=True)
class ActorStats:
    pid: int | None
    """This is the process id of its first replica, or of that replica's rank 0."""
    alive: bool
    """It is true while any replica is up."""
    calls: int
    seconds: float
    pids: list[int | None]
    """Each replica has its process id here, or None while it is down."""
    restarts: int
    start_seconds: float
    """Its latest start took this long on the slowest replica."""
    busy_seconds: float
    """It has computed for this long, for any graph, averaged over the replicas.

    The rate of growth is its busy share.
    """
    lost: bool = False
    """It is true once every replica is down for good, as opposed to restarting."""


@dataclass(frozen=True)
class Stats:
    inflight: int
    queued: int
    ready: bool
    nodes: Mapping[str, NodeStats]
    actors: Mapping[str, ActorStats]
    waiting: Sequence[Waiting]
    """It says where each slow request is, oldest first. One may wait at several nodes."""
    edges: Sequence[EdgeStats]
    lost: str | None = None
    """It says why the graph will never run a request again. It is None while the graph serves or may recover."""


def read_stats(clients: Sequence[tuple[str, BaseClient]], calls: Iterable[BaseClient], directory: Directory) -> Stats:
    """The first of `clients` is the Dag's own. The others are those of a flow's graphs, each with its prefix."""
    graphs = [(prefix, client) for prefix, client in clients if isinstance(client, GraphClient)]
    nodes: dict[str, NodeStats] = {}
    # A source may reach one actor by two edges, as a stream and with its end. They count as one.
    sizes: Counter[tuple[str, str, str]] = Counter()
    for prefix, client in graphs:
        plan, totals = client.deployment.plan, client.deployment.watchdog.totals()
        names = {CLIENT: "caller", **dict(enumerate(plan.actors.values()))}
        for call in plan.calls:
            counts = (*totals.calls.get(call.number, (0, 0, 0.0, 0.0, 0)), totals.queued.get(call.number, 0))
            nodes[prefix + call.name] = NodeStats(names[call.place], *counts)
        for edge in plan.edges:
            source = "input" if edge.source == INPUT else plan.source_name(edge.source)
            sent = (client.context if edge.source == INPUT else totals).sent_bytes.get(edge.number, 0)
            sizes[prefix + source, names[edge.receiver], client.deployment.transports[edge.number]] += sent
    actors = {name: _actor_stats(name, replicas, nodes) for name, replicas in directory.values()}
    now, table = perf_counter(), clients[0][1].table
    waiting = [
        dataclasses.replace(each, node=each.node and prefix + each.node)
        for prefix, client in (*clients, *(("", each) for each in calls))
        for each in client.waiting(now)
    ]
    return Stats(
        inflight=len(table.admitted),
        queued=table.queued,
        ready=all(client.table.is_ready and not client.table.is_closed for _, client in clients),
        nodes=nodes,
        actors=actors,
        waiting=sorted(waiting, key=lambda each: -each.seconds),
        edges=[EdgeStats(*key, size) for key, size in sizes.items()],
        lost=next(filter(None, (client.deployment.loss for _, client in graphs)), None),
    )


def _actor_stats(name: str, replicas: Sequence[Replica], nodes: Mapping[str, NodeStats]) -> ActorStats:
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
