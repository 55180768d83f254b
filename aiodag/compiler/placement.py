"""Decides how a graph's tensors travel. That depends on which GPUs its actors share, so they must be running."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from aiodag.compiler.plan import GraphPlan, Plan
from aiodag.compiler.program import Edge
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor

Key = TypeVar("Key")

CONNECT_SECONDS = 300.0
"""NCCL may take this long to connect. With a wrong network it would try for ever."""


class Affinity(enum.IntEnum):
    """These are in the order of their importance."""

    TOGETHER = 0
    APART = 1
    BETTER_APART = 2


@dataclass(frozen=True)
class Tie(Generic[Key]):
    """A tie says whether two should share a GPU."""

    affinity: Affinity
    one: Key
    other: Key


@dataclass(frozen=True)
class Gpu:
    """An actor reads this after its constructor. NCCL refuses two ranks for which this is equal."""

    uuid: str
    nccl_host: str | None = None
    """This is the actor's NCCL_HOSTID."""


@dataclass(frozen=True)
class GroupSetup:
    places: tuple[int, ...]
    """The places are in the order of their ranks."""
    backends: frozenset[str]
    addresses: tuple[str, ...]
    """The others reach each rank at its address here."""
    port: int
    """Rank 0 serves the store on this port."""
    ticket: int
    """The store's listener is kept under this ticket."""
    is_local: bool
    """It is true if the actors can never have a peer on another host."""


@dataclass(frozen=True)
class Placement:
    transports: Mapping[int, str]
    """It gives the transport of each edge whose tensors do not take the link."""
    groups: Sequence[GroupSetup]


def _collective_places(plan: GraphPlan) -> list[tuple[int, ...]]:
    """Gives the places of each collective that moves tensors."""
    return [call.collective_places for call in plan.calls if call.collective and call.collective.operation != "barrier"]


def gpu_places(plan: GraphPlan) -> set[int]:
    """Gives the places whose transports depend on which GPU they have."""
    edges = [edge.ends for edge in plan.edges if edge.transport not in ("shm", "gloo")]
    actors = list(plan.actors)
    return set().union(
        *(each for each in edges + _collective_places(plan) if all(actors[at]._options.num_gpus for at in each))
    )


def resolve_transports(plan: GraphPlan, gpus: Mapping[int, Gpu], in_one_process: bool) -> dict[int, str]:
    """`gpus` is by place."""
    resolved = {edge.number: _resolve(plan, edge, gpus, in_one_process) for edge in plan.edges}
    return {number: transport for number, transport in resolved.items() if transport != "shm"}


def _resolve(plan: GraphPlan, edge: Edge, gpus: Mapping[int, Gpu], in_one_process: bool) -> str:
    if edge.transport in ("shm", "gloo"):
        return edge.transport
    ours, theirs = gpus.get(edge.sender), gpus.get(edge.receiver)
    asked = f'transport="{edge.transport}" from {plan.source_name(edge.source)}'
    if ours is None or theirs is None:
        if edge.transport == "auto":
            return "shm"
        raise GraphError(f'{asked} needs a GPU at both ends, and there is none. Use "gloo", "shm" or "auto"')
    if in_one_process:
        return "shm"
    if edge.transport == "auto":
        return "cuda_ipc" if ours.uuid == theirs.uuid else "nccl"
    if edge.transport == "cuda_ipc" and ours.uuid != theirs.uuid:
        raise GraphError(
            f'{asked} needs both actors on one GPU, not on {ours.uuid} and {theirs.uuid}. Use "nccl" or "auto"'
        )
    if edge.transport == "nccl" and ours == theirs:
        raise GraphError(
            f"{asked} needs the actors on two GPUs, but both are on {ours.uuid}. "
            'Give each num_gpus=1, or use "cuda_ipc" or "auto"'
        )
    return edge.transport


def needed_groups(
    plan: GraphPlan, transports: Mapping[int, str], gpus: Mapping[int, Gpu]
) -> dict[tuple[int, ...], set[str]]:
    """Gives the backends for each list of places. A collective's backend follows its tensors, so it may need either."""
    groups: dict[tuple[int, ...], set[str]] = {}
    for number, transport in transports.items():
        if transport != "cuda_ipc":
            groups.setdefault(plan.edges[number].ends, set()).add(transport)
    for places in _collective_places(plan):
        on_gpus_of_their_own = len({gpus[place] for place in places if place in gpus}) == len(places)
        groups.setdefault(places, set()).update(["gloo", "nccl"] if on_gpus_of_their_own else ["gloo"])
    return groups


def gpu_ties(plan: Plan) -> set[Tie[Actor]]:
    """Gives what the transports of all the graphs within a plan ask of their actors' GPUs."""
    return set().union(*(_ties_within(part) for _, part in plan.all_parts() if isinstance(part, GraphPlan)))


def _ties_within(plan: GraphPlan) -> set[Tie[Actor]]:
    actors = list(plan.actors)
    kinds = {"cuda_ipc": Affinity.TOGETHER, "nccl": Affinity.APART}
    pairs = [(kinds[edge.transport], edge.ends) for edge in plan.edges if edge.transport in kinds]
    pairs += [
        (Affinity.BETTER_APART, pair) for each in _collective_places(plan) for pair in itertools.combinations(each, 2)
    ]
    return {Tie(affinity, actors[one], actors[other]) for affinity, (one, other) in pairs}
