"""Chooses a node for each process, without any I/O. Neighbouring stages go together, and replicas go apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiodag.launchers.base import WorkerSpec
from aiodag.launchers.gpus import NO_GPU_ADVICE

Resources = Mapping[str, float]

_SLACK = 1e-6
_MOST_TRIES = 5000


@dataclass(frozen=True)
class Node:
    id: str
    total: Resources
    free: Resources
    is_here: bool = False
    is_shunned: bool = False


def fits(demand: Resources, room: Resources) -> bool:
    return all(amount <= room.get(name, 0) + _SLACK for name, amount in demand.items())


def less(room: Resources, demand: Resources) -> Resources:
    return {name: amount - demand.get(name, 0) for name, amount in room.items()}


def choose_nodes(
    demands: Mapping[WorkerSpec, Resources], nodes: Sequence[Node], placed: Mapping[WorkerSpec, str]
) -> dict[WorkerSpec, str]:
    """`demands` is in the order of the stages, and `placed` holds earlier choices. What fits nowhere is left out."""
    by_replica = sorted(demands, key=lambda spec: spec.replica)
    largest_first = sorted(
        by_replica, key=lambda spec: [-demands[spec].get(name, 0) for name in ("GPU", "CPU", "memory")]
    )
    chosen = max((_in_turn(order, demands, nodes, placed) for order in (by_replica, largest_first)), key=len)
    if len(chosen) < len(demands) and (found := _search([s for s in largest_first if demands[s]], demands, nodes)):
        return chosen | found
    return chosen


def _search(
    specs: Sequence[WorkerSpec], demands: Mapping[WorkerSpec, Resources], nodes: Sequence[Node]
) -> dict[WorkerSpec, str] | None:
    """Searches depth first for any way to fit them. Those with the fewest choices are placed first."""
    specs = sorted(specs, key=lambda spec: sum(fits(demands[spec], node.free) for node in nodes))
    ways: list[tuple[list[str], dict[str, Resources]]] = [([], {node.id: node.free for node in nodes})]
    worst_first = sorted(nodes, key=lambda node: not node.is_shunned)
    for _ in range(_MOST_TRIES):
        if not ways:
            break
        picks, free = ways.pop()
        if len(picks) == len(specs):
            return dict(zip(specs, picks, strict=True))
        demand = demands[specs[len(picks)]]
        able = [node.id for node in worst_first if fits(demand, free[node.id])]
        ways += [([*picks, each], free | {each: less(free[each], demand)}) for each in able]
    return None


def _in_turn(
    specs: Sequence[WorkerSpec],
    demands: Mapping[WorkerSpec, Resources],
    nodes: Sequence[Node],
    placed: Mapping[WorkerSpec, str],
) -> dict[WorkerSpec, str]:
    free = {node.id: node.free for node in nodes}
    chosen: dict[WorkerSpec, str] = {}

    def drawbacks(node: Node, spec: WorkerSpec, chain: Sequence[WorkerSpec]) -> tuple[int, ...]:
        everyone = {**placed, **chosen}
        siblings = sum(o.actor is spec.actor and o.replica != spec.replica for o in everyone if everyone[o] == node.id)
        room, stages = free[node.id], 0
        while stages < len(chain) and fits(demands[chain[stages]], room):
            room, stages = less(room, demands[chain[stages]]), stages + 1
        # One that restarts goes back to where it was.
        neighbours = [each for other, each in chosen.items() if other.replica == spec.replica] or [placed.get(spec, "")]
        # A head or a front end that offers nothing is asking not to be given work.
        offers_nothing = not (node.total.get("CPU") or node.total.get("GPU"))
        return node.is_shunned, offers_nothing, siblings, node.id != neighbours[-1], -stages, not node.is_here

    for index, spec in enumerate(specs):
        chain = [each for each in specs[index:] if each.replica == spec.replica]
        if able := [node for node in nodes if fits(demands[spec], free[node.id])]:
            best = chosen[spec] = min((drawbacks(node, spec, chain), node.id) for node in able)[1]
            free[best] = less(free[best], demands[spec])
    return chosen


def describe(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "nothing"


def shortage(demands: Mapping[WorkerSpec, Resources], nodes: Sequence[Node]) -> str:
    """Says why these do not fit into what the nodes have free."""
    wanted: Counter[str] = Counter()
    for spec, demand in demands.items():
        wanted.update(demand)
        if not any(fits(demand, node.free) for node in nodes):
            lacks_gpus = "GPU" in demand and not any(node.total.get("GPU") for node in nodes)
            advice = NO_GPU_ADVICE if lacks_gpus else ""
            return f"{spec.name} asks for {describe(demand)}, but {_offers(nodes, demand)}{advice}"
    names = ", ".join(spec.name for spec, demand in demands.items() if demand)
    return f"the actors ({names}) ask for {describe(wanted)} in all, but {_offers(nodes, wanted)}"


def _offers(nodes: Sequence[Node], demand: Resources) -> str:
    offers = Counter(describe({name: max(node.free.get(name, 0), 0) for name in demand}) for node in nodes)
    return " and ".join(f"{n} Ray {'node has' if n == 1 else 'nodes have'} {offer}" for offer, n in offers.items())
