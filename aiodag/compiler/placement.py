"""What is known of a graph only once its actors run: which processes they are, and which GPUs they share.

A *route* picks one replica for each place. It is written in mixed radix, and a request's number, modulo the count
of routes, is its route. So every frame carries the route, and branches meet again at the same replica.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiodag.compiler.plan import Edge, GraphPlan
from aiodag.errors import GraphError


@dataclass(frozen=True)
class GroupSetup:
    places: tuple[int, ...]
    """In the order of their ranks."""
    backends: tuple[str, ...]
    addresses: tuple[str, ...]
    """Where the others reach each rank."""
    port: int
    """Where rank 0 serves the store."""
    ticket: int
    """Of the store's listener."""


@dataclass(frozen=True)
class Placement:
    members: Sequence[Sequence[int]]
    """The number of each replica's process, by place."""
    transports: Mapping[int, str]
    """For each edge whose tensors do not take the link."""
    groups: Sequence[GroupSetup]
    couriers: frozenset[int]
    """The places that launch transfers or collectives."""

    @property
    def routes(self) -> int:
        return math.prod(map(len, self.members))

    def route_through(self, replicas: Sequence[int]) -> int:
        route = 0
        for replica, members in zip(reversed(replicas), reversed(self.members), strict=True):
            route = route * len(members) + replica
        return route

    def replicas_on(self, route: int) -> list[int]:
        replicas = []
        for members in self.members:
            route, replica = divmod(route, len(members))
            replicas.append(replica)
        return replicas


def resolve_transports(plan: GraphPlan, gpus: Sequence[str | None], in_one_process: bool) -> dict[int, str]:
    """`gpus` names each place's GPU."""
    resolved = {edge.number: _resolve(plan, edge, gpus, in_one_process) for edge in plan.edges}
    return {number: transport for number, transport in resolved.items() if transport != "shm"}


def _resolve(plan: GraphPlan, edge: Edge, gpus: Sequence[str | None], in_one_process: bool) -> str:
    if edge.transport in ("shm", "gloo"):
        return edge.transport
    ours, theirs = gpus[edge.sender], gpus[edge.receiver]
    asked = f'transport="{edge.transport}" from {plan.source_name(edge.source)}'
    if edge.transport != "auto" and None in (ours, theirs):
        raise GraphError(f'{asked} needs a GPU at both ends, and there is none. Use "gloo", "shm" or "auto"')
    if in_one_process or None in (ours, theirs):
        return "shm"
    if edge.transport == "cuda_ipc" and ours != theirs:
        raise GraphError(f'{asked} needs both actors on one GPU, not on {ours} and {theirs}. Use "nccl" or "auto"')
    return edge.transport if edge.transport != "auto" else "cuda_ipc" if ours == theirs else "nccl"


def needed_groups(
    plan: GraphPlan, transports: Mapping[int, str], gpus: Sequence[str | None]
) -> dict[tuple[int, ...], set[str]]:
    """The backends for each list of places. A round's backend follows its tensors, so it may need either."""
    groups: dict[tuple[int, ...], set[str]] = {}
    for number, transport in transports.items():
        if transport != "cuda_ipc":
            edge = plan.edges[number]
            groups.setdefault(tuple(sorted((edge.sender, edge.receiver))), set()).add(transport)
    for call in plan.calls:
        if call.round is not None and call.round.operation != "barrier":
            on_gpus = all(gpus[place] is not None for place in call.round_places)
            groups.setdefault(call.round_places, set()).update(["gloo", "nccl"] if on_gpus else ["gloo"])
    return groups
