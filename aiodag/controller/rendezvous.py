"""Takes one deployment's calls to the coordinator, when they arrive at a collective op or at a barrier."""

from __future__ import annotations

import functools
from typing import Any

import msgspec

from aiodag.collectives.coordinator import Arrival, Coordinator, agree, names_of
from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import Call
from aiodag.controller.process_groups import ProcessGroups
from aiodag.controller.replica_sets import Directory
from aiodag.controller.replicas import Replica
from aiodag.controller.workers import WorkerHandle
from aiodag.errors import CollectiveError
from aiodag.graph.actors import Origin
from aiodag.protocol.messages import Arrive, TensorSpec, Verdict


class Rendezvous:
    def __init__(self, plan: GraphPlan, directory: Directory, coordinator: Coordinator, is_call: bool) -> None:
        self._plan = plan
        self._directory = directory
        self._coordinator = coordinator
        self._is_call = is_call
        self._replica_sets = [directory[actor][1] for actor in plan.actors]

    def arrive(self, worker: WorkerHandle, who: Replica, arrive: Arrive, groups: ProcessGroups) -> None:
        """Raises CollectiveError if the ranks disagree about their tensors. The request must then be failed."""
        answer, decide = functools.partial(self._answer, worker, arrive, groups), None
        if isinstance(arrive.where, int):
            call = self._plan.calls[arrive.where - 1]
            scope: Any = (arrive.request, call.collective)
            party = frozenset(each for at in call.collective_places for each in self._replica_sets[at].everyone)
            if self._has_tensor(arrive):
                decide = functools.partial(self._agree, call, groups)
        else:
            scope = None if self._is_call else arrive.request
            try:
                party = frozenset(self._find(*each) for each in arrive.where)
                if who not in party:
                    raise CollectiveError(
                        f"{who.name} called a barrier of {names_of(party) or 'nobody'}, without itself"
                    )
            except CollectiveError as error:
                self.refuse(worker, arrive, groups, str(error))
                return
        self._coordinator.arrive(Arrival(scope, party, who, arrive, answer), decide)

    def refuse(self, worker: WorkerHandle, arrive: Arrive, groups: ProcessGroups, error: str) -> None:
        self._answer(worker, arrive, groups, Verdict(arrive.ticket, error=error))

    def _has_tensor(self, arrive: Arrive) -> bool:
        collective = self._plan.calls[arrive.where - 1].collective if isinstance(arrive.where, int) else None
        return collective is not None and collective.operation != "barrier"

    def _answer(self, worker: WorkerHandle, arrive: Arrive, groups: ProcessGroups, verdict: Verdict) -> None:
        if self._has_tensor(arrive):
            worker.orders.tell(msgspec.structs.replace(verdict, epoch=groups.epoch))
        else:
            worker.data.tell(verdict)

    def _agree(self, call: Call, groups: ProcessGroups, arrivals: list[Arrive]) -> TensorSpec:
        assert call.collective is not None
        by_call: dict[Any, TensorSpec] = {each.where: each.tensor for each in arrivals if each.tensor}
        offers = {self._plan.source_name(number): by_call[number] for number in sorted(by_call)}
        return agree(call.collective, offers, on_gpus=groups.gpus.keys() >= set(call.collective_places))

    def _find(self, origin: Origin | None, label: str) -> Replica:
        known = self._directory
        # An actor that an update has kept still goes by the origin of its first declaration in other such actors.
        found = [
            actor
            for actor, (name, running) in known.items()
            if (origin in (actor._origin, running.actor._origin) if origin else name == label)
        ]
        if not (found := found or [actor for actor in known if actor._options.name == label]):
            names = ", ".join(name for name, _ in known.values())
            raise CollectiveError(f"a barrier names {label!r}, which is not one of this graph's actors: {names}")
        running = known[found[0]][1]
        if running.policy != 1 or len(running.everyone) != 1:
            raise CollectiveError(f"a barrier names {label!r}, which has replicas, so it could mean any of them")
        return running.everyone[0]
