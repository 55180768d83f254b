"""`dag.stats()` returns these. The workers' metrics are read five times a second while a graph is in use."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

from aiodag.compiler import spreading
from aiodag.compiler.plan import GraphPlan, Plan
from aiodag.compiler.program import CLIENT
from aiodag.controller.counters import Counters
from aiodag.controller.deployment import Deployment
from aiodag.controller.replica_sets import Directory, ReplicaSet
from aiodag.observability.waiting import Waiting

_NONE = (0, 0, 0.0, 0.0, 0, 0)


@dataclass(frozen=True)
class NodeStats:
    """These are one node's totals since its graph opened."""

    actor: str
    """The node runs on the actor of this name."""
    calls: int
    """It counts each entry of a batch, and each item that the method is called for."""
    errors: int
    """This many calls have raised."""
    seconds: float
    """The method has run for this long in all, with its awaits."""
    wait_seconds: float
    """Calls have waited this long in all, from when they had their arguments until they started."""
    batches: int
    """A batched method has run this many batches."""
    queued: int
    """This many calls have their arguments, and now wait for their actor.

    This and `wait_seconds` include the requests that the caller holds back because the actor has no room for them.
    """


@dataclass(frozen=True)
class EdgeStats:
    """An edge carries one node's results to one process."""

    source: str
    """This is the node's name, or `input`."""
    receiver: str
    """This is the actor's name, or `caller`."""
    transport: str
    """This says how the values travel, such as `shm`, `tcp` or `nccl`."""
    bytes: int
    """The edge has carried this many bytes."""


@dataclass(frozen=True)
class ActorStats:
    """These describe one actor, with all its replicas."""

    pid: int | None
    """This is the process id of its first replica, or of that replica's rank 0."""
    alive: bool
    """It is true while any replica is up."""
    calls: int
    """This is the sum of its nodes' calls."""
    seconds: float
    """This is the sum of its nodes' seconds."""
    pids: list[int | None]
    """Each replica has its process id here, or None while it is down. Those that are being removed are left out."""
    restarts: int
    """Its replicas have been restarted this often."""
    start_seconds: float
    """Its latest start took this long on the slowest replica."""
    busy_seconds: float
    """It has computed for this long, for any graph, averaged over the replicas.

    The rate of growth is its busy share.
    """
    lost: bool = False
    """It is true once every replica is down for good, as opposed to restarting."""
    wanted_replicas: int = 1
    """It should have this many replicas."""
    ready_replicas: int = 0
    """This many take requests. Those that are starting or draining do not count."""


@dataclass(frozen=True)
class Stats:
    """`Dag.stats` gives this snapshot."""

    inflight: int
    """This many requests have been admitted, and have not ended."""
    queued: int
    """This many requests wait at the entrance."""
    ready: bool
    """It is true while the graph can start requests."""
    nodes: Mapping[str, NodeStats]
    """Each node has its `NodeStats` here, by name."""
    actors: Mapping[str, ActorStats]
    """Each actor has its `ActorStats` here, by name."""
    waiting: Sequence[Waiting]
    """Each `Waiting` says where a slow request is, with the oldest first. A request may wait at several nodes.

    It lists the first hundred queued requests, and every running one that is older than about half a second.
    """
    edges: Sequence[EdgeStats]
    """Each edge has its `EdgeStats` here."""
    lost: str | None = None
    """It says why the graph will never run a request again. It is None while the graph serves or may recover."""
    version: int = 1
    """It is 1 when the graph opens, and grows by one with each update."""

    @staticmethod
    def empty() -> Stats:
        return Stats(0, 0, False, {}, {}, [], [])


def read_stats(plan: Plan, prefix: str, directory: Directory, counters: Counters, waiting: Sequence[Waiting]) -> Stats:
    """Gives the controller's part, which leaves out the clients' queues. `plan` has this prefix within the counters."""
    totals, deployments = counters.totals(), _deployments(counters, "")
    for name, running in directory.values():
        totals.add(running.counters.totals(), f"{name}/")
        deployments += _deployments(running.counters, f"{name}/")
    transports = {
        (at, each.plan.edge_name(each.plan.edges[number])): transport
        for at, each in deployments
        for number, transport in each.transports.items()
    }
    parts = _parts(plan, prefix, directory)
    nodes: dict[str, NodeStats] = {}
    edges: dict[tuple[str, str], EdgeStats] = {}
    for counted_as, shown, graph in parts:
        if not isinstance(graph, GraphPlan):
            continue
        names = list(graph.actors.values())
        for call in (each for each in graph.calls if each.place != CLIENT):
            nodes[shown + call.name] = NodeStats(names[call.place], *totals.nodes.get(counted_as + call.name, _NONE))
        # A source may reach one actor by two edges, as a stream and with its end. They count as one.
        for source, receiver in map(graph.edge_name, graph.edges):
            transport = transports.get((counted_as, (source, receiver)), "shm")
            size = totals.edges[counted_as + source, receiver]
            edges[shown + source, receiver] = EdgeStats(shown + source, receiver, transport, size)
    shown_as, now = {counted_as: shown for counted_as, shown, _ in parts}, perf_counter()
    in_actors = [
        dataclasses.replace(each, node=each.node and shown_as.get(at, at) + each.node)
        for at, deployment in deployments
        if at in shown_as or not prefix
        for each in deployment.watchdog.waiting(now)
    ]
    running_sets = [running for _, running in directory.values()]
    is_ready = all(
        not each.replicas or any(r.leader or not r.pid for r in each.replicas if not r.outage) for each in running_sets
    )
    return Stats(
        inflight=0,
        queued=0,
        ready=is_ready,
        nodes=nodes,
        actors={name: _actor_stats(name, running, nodes) for name, running in directory.values()},
        waiting=[*waiting, *in_actors],
        edges=list(edges.values()),
        lost=next(((each.replicas or each.stopped)[0].loss for each in running_sets if _is_lost(each)), None),
    )


def _parts(plan: Plan, prefix: str, directory: Directory) -> list[tuple[str, str, Plan]]:
    """Gives each plan within this one, after the prefixes that its nodes have in the counters and in the stats."""
    parts = [(prefix + at, at, part) for at, part in plan.parts()]
    for holder, held in {a: h for _, part in plan.all_parts() for a, h in part.held.items()}.items():
        for name, inner in held.items():
            parts += [(at, at, part) for at, part in inner.parts(f"{directory[holder][0]}/{name}/")]
    return [(spreading.shown(counted_as), spreading.shown(at), part) for counted_as, at, part in parts]


def _deployments(counters: Counters, prefix: str) -> list[tuple[str, Deployment]]:
    return [(prefix + at, deployment) for deployment, at in counters.deployments.items()]


def _is_lost(running: ReplicaSet) -> bool:
    replicas = running.replicas or running.stopped
    return bool(replicas) and all(replica.loss for replica in replicas)


def _actor_stats(name: str, running: ReplicaSet, nodes: Mapping[str, NodeStats]) -> ActorStats:
    own, replicas = [node for node in nodes.values() if node.actor == name], running.replicas or running.stopped
    return ActorStats(
        pid=replicas[0].pid if replicas else None,
        alive=any(replica.leader for replica in replicas),
        calls=sum(node.calls for node in own),
        seconds=sum(node.seconds for node in own),
        pids=[replica.leader.pid if replica.leader else None for replica in replicas],
        restarts=running.restarts,
        start_seconds=max((replica.start_seconds for replica in replicas), default=0.0),
        busy_seconds=running.busy_seconds(),
        lost=_is_lost(running),
        wanted_replicas=len(running.replicas),
        ready_replicas=sum(replica.leader is not None for replica in replicas),
    )
