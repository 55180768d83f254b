"""The coordinator decides when the calls at a rendezvous may go on. A barrier is a collective op with no tensor.

Every verdict comes from the driver's one thread, and each link keeps order. So all workers launch the operations that
they have in common in one order, across groups and graphs, and overlapping groups cannot deadlock.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from aiodag.errors import CollectiveError
from aiodag.graph.collectives import CollectiveOp, ReduceOp
from aiodag.protocol.messages import Arrive, TensorSpec, Verdict

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("uint8", "int8", "int32", "int64")


class Participant(Protocol):
    name: str


@dataclass(eq=False)
class Arrival:
    scope: Hashable
    """Only arrivals of one scope pair up."""
    party: frozenset[Participant]
    who: Participant
    message: Arrive
    answer: Callable[[Verdict], None]
    """It is called once, unless the call withdraws."""
    timer: asyncio.TimerHandle | None = None


class Coordinator:
    def __init__(self) -> None:
        self._waiting: dict[tuple[Hashable, frozenset[Participant]], dict[Participant, deque[Arrival]]] = {}
        self.by_request: dict[int, dict[tuple[Participant, int], Arrival]] = {}

    def arrive(self, arrival: Arrival, agree: Callable[[list[Arrive]], TensorSpec] | None = None) -> None:
        """If `agree` raises, the arrivals stay until their request is forgotten."""
        message = arrival.message
        self.by_request.setdefault(message.request, {})[arrival.who, message.ticket] = arrival
        lines = self._waiting.setdefault((arrival.scope, arrival.party), {})
        lines.setdefault(arrival.who, deque()).append(arrival)
        if len(lines) == len(arrival.party):
            firsts = [line[0] for line in lines.values()]
            is_skipped = any(each.message.is_skipped for each in firsts)
            tensor = agree([each.message for each in firsts]) if agree and not is_skipped else None
            for each in firsts:
                self._remove(each)
                each.answer(Verdict(each.message.ticket, is_skipped, tensor))
        elif message.timeout is not None:
            arrival.timer = asyncio.get_running_loop().call_later(message.timeout, self._time_out, arrival)

    def withdraw(self, who: Participant, request: int, ticket: int) -> None:
        if arrival := self.by_request.get(request, {}).get((who, ticket)):
            self._remove(arrival)

    def forget(self, request: int) -> None:
        """The client calls it at once. If the workers' withdrawals were awaited, a later call could pass meanwhile."""
        for arrival in list(self.by_request.get(request, {}).values()):
            self._fail(arrival, "the barrier's request has ended")

    def on_death(self, dead: Participant) -> None:
        for (_, party), lines in list(self._waiting.items()):
            for arrival in [each for line in lines.values() for each in line if dead in party]:
                self._fail(arrival, f"the barrier of {names_of(party)} failed: {dead.name} died")

    def _fail(self, arrival: Arrival, error: str) -> None:
        self._remove(arrival)
        arrival.answer(Verdict(arrival.message.ticket, error=error))

    def _remove(self, arrival: Arrival) -> None:
        if arrival.timer is not None:
            arrival.timer.cancel()
        own = self.by_request[request := arrival.message.request]
        del own[arrival.who, arrival.message.ticket]
        if not own:
            del self.by_request[request]
        lines = self._waiting[key := (arrival.scope, arrival.party)]
        lines[arrival.who].remove(arrival)
        if not lines[arrival.who]:
            del lines[arrival.who]
            if not lines:
                del self._waiting[key]

    def _time_out(self, arrival: Arrival) -> None:
        came = self._waiting[arrival.scope, arrival.party].keys()
        missing = arrival.party - came
        facts = [f"{names_of(came)} came", f"{names_of(missing)} did not"]
        for (scope, party), lines in self._waiting.items():
            if scope == arrival.scope and (elsewhere := missing & lines.keys()):
                facts.append(f"{names_of(elsewhere)} waited at the barrier of {names_of(party)}")
        waited = f"timed out after {arrival.message.timeout:g} s"
        self._fail(arrival, f"the barrier of {names_of(arrival.party)} {waited}: {'; '.join(facts)}")


def names_of(party: Iterable[Participant]) -> str:
    return ", ".join(sorted(each.name for each in party))


def agree(collective: CollectiveOp, offers: Mapping[str, TensorSpec], on_gpus: bool) -> TensorSpec:
    """Refuses whatever a backend would hang, abort or miscount on. `offers` is keyed by the names of the calls."""
    offer, size = next(iter(offers.values())), len(collective.calls)
    if len(set(offers.values())) > 1:
        found = "; ".join(f"{name} has {each}" for name, each in offers.items())
        raise CollectiveError(f"the ranks of {collective.operation} disagree: {found}")
    problem = None
    reducible = _FLOATS if collective.op is ReduceOp.AVG else _FLOATS + _INTEGERS
    if offer.device != "cpu" and not (offer.device == "cuda" and on_gpus):
        problem = "tensors must be on the CPU, or on GPUs that all its actors were given with num_gpus"
    elif collective.op is not None and offer.dtype not in reducible:
        problem = f"{collective.op.name} works on {', '.join(reducible)}"
    elif collective.operation in ("reducescatter", "alltoall") and not (offer.shape and offer.shape[0] % size == 0):
        problem = f"dimension 0 must divide among {size} ranks"
    if problem is not None:
        raise CollectiveError(f"{' and '.join(offers)} cannot take {offer}: {problem}")
    return offer
