"""Agree, then launch: decides which collectives and transfers of one graph go ahead.

Every order comes from the caller's one thread, and each courier's link keeps order. So all actors launch what they have
in common in one order, across groups and graphs, and overlapping groups cannot deadlock.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from aiodag.channels import frames
from aiodag.channels.channel import Way
from aiodag.compiler.plan import Call, GraphPlan
from aiodag.errors import CollectiveError
from aiodag.graph.rounds import ReduceOp, Round

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("uint8", "int8", "int32", "int64")


class Offer(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: str

    def __str__(self) -> str:
        return f"shape {self.shape} of {self.dtype} on {self.device}"


class Sequencer:
    def __init__(self, graph: int, plan: GraphPlan, couriers: Mapping[int, Way], on_gpus: Collection[int]) -> None:
        """`couriers` is by place, and `on_gpus` holds the places that have a GPU."""
        self._graph = graph
        self._plan = plan
        self._couriers = couriers
        self._on_gpus = on_gpus
        self._waiting: dict[int, dict[int, tuple[int, Any]]] = {}
        """The ticket and offer of each rank that is ready, by request and call. An offer may be None or "skip"."""

    def on_offer(self, request: int, is_wanted: bool, ticket: int, payload: bytes) -> None:
        """Raises CollectiveError if the ranks disagree; `forget` must then follow."""
        kind, number, detail = pickle.loads(payload)
        if kind == "send":
            # Whatever became of its request, because the receiver pairs transfers with frames by counting.
            edge = self._plan.edges[number]
            self._couriers[edge.receiver].send(frames.RECEIVE, self._graph, 0, number, detail)
            self._couriers[edge.sender].send(frames.GO, self._graph, 0, ticket)
            return
        self._waiting.setdefault(request, {})[number] = (ticket, detail)
        if is_wanted:
            self._launch_if_complete(request, self._plan.calls[number - 1])
        else:
            self.forget(request)

    def _launch_if_complete(self, request: int, call: Call) -> None:
        round, ready = call.round, self._waiting[request]
        assert round is not None
        if not all(number in ready for number in round.calls):
            return
        offers = {self._plan.source_name(number): ready[number][1] for number in round.calls}
        agreed = b""  # Every rank's result is SKIP.
        if "skip" not in offers.values():
            on_gpus = all(place in self._on_gpus for place in call.round_places)
            agreed = pickle.dumps(
                tuple(agree(round, {name: Offer(*each) for name, each in offers.items() if each}, on_gpus))
            )
        for number in round.calls:
            self._answer(number, frames.GO, ready.pop(number)[0], agreed)
        if not ready:
            del self._waiting[request]

    def forget(self, request: int) -> None:
        """The request has failed or been cancelled, so its ranks sit their rounds out."""
        for number, (ticket, _) in self._waiting.pop(request, {}).items():
            self._answer(number, frames.SIT_OUT, ticket)

    def _answer(self, call: int, kind: int, ticket: int, payload: Any = None) -> None:
        self._couriers[self._plan.calls[call - 1].place].send(kind, self._graph, 0, ticket, payload)


def agree(round: Round, offers: dict[str, Offer], on_gpus: bool) -> Offer:
    """Refuses here whatever a backend would hang, abort or miscount on."""
    offer, size = next(iter(offers.values())), len(round.calls)
    if len(set(offers.values())) > 1:
        found = "; ".join(f"{name} has {each}" for name, each in offers.items())
        raise CollectiveError(f"the ranks of {round.operation} disagree: {found}")
    problem = None
    reducible = _FLOATS if round.op is ReduceOp.AVG else _FLOATS + _INTEGERS
    if offer.device != "cpu" and not (offer.device == "cuda" and on_gpus):
        problem = "tensors must be on the CPU, or on GPUs that all its actors were given with num_gpus"
    elif round.op is not None and offer.dtype not in reducible:
        problem = f"{round.op.name} works on {', '.join(reducible)}"
    elif round.operation in ("reducescatter", "alltoall") and not (offer.shape and offer.shape[0] % size == 0):
        problem = f"dimension 0 must divide among {size} ranks"
    if problem is not None:
        raise CollectiveError(f"{' and '.join(offers)} cannot take {offer}: {problem}")
    return offer
