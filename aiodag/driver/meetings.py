"""One graph's arrivals at barriers: from the names that a method gave to the fleet's replicas."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from aiodag.channels import frames
from aiodag.channels.link import Link
from aiodag.compiler.plan import GraphPlan
from aiodag.driver.barriers import Arrival, Barriers
from aiodag.driver.replicas import Replica
from aiodag.errors import CollectiveError
from aiodag.graph.actors import Actor

Directory = Mapping[Actor, tuple[str, Sequence[Replica]]]
"""The actors that a barrier may name, with their names and replicas."""


class Meetings:
    def __init__(self, graph: int, plan: GraphPlan, directory: Directory, barriers: Barriers, is_call: bool) -> None:
        self._graph = graph
        self._plan = plan
        self._directory = directory
        self._barriers = barriers
        self._is_call = is_call
        self._by_key: dict[Hashable, Actor] = {name: actor for actor, (name, _) in directory.items()}
        self._by_key |= {actor._origin: actor for actor in directory}
        self.arrivals: dict[int, dict[tuple[Link, int], Arrival]] = {}
        """By request, and then by link and ticket."""

    def on_arrive(self, link: Link, who: Replica, request: int, is_wanted: bool, ticket: int, payload: bytes) -> None:
        def answer(outcome: bool | str) -> None:
            self._remove(link, request, ticket)
            link.send(frames.PASS, self._graph, 0, ticket, outcome)

        where, timeout, skips = pickle.loads(payload)
        try:
            if not is_wanted:
                raise CollectiveError("the barrier's request has ended")
            arrival = Arrival(*self._scope_and_party(where, who, request), who, answer, skips)
        except CollectiveError as error:
            answer(str(error))
        else:
            self.arrivals.setdefault(request, {})[link, ticket] = arrival
            self._barriers.arrive(arrival, timeout)

    def _scope_and_party(self, where: Any, who: Replica, request: int) -> tuple[Hashable, frozenset[Replica]]:
        if isinstance(where, int):
            call, actors = self._plan.calls[where - 1], list(self._plan.actors)
            party = frozenset(self._directory[actors[place]][1][0] for place in call.round_places)
            return (self._graph, request, call.round), party
        party = frozenset(map(self._find, where))
        if who not in party:
            names = ", ".join(sorted(each.name for each in party)) or "nobody"
            raise CollectiveError(f"{who.name} called a barrier of {names}, without itself")
        return None if self._is_call else (self._graph, request), party

    def _find(self, key: Any) -> Replica:
        origin, label = (None, key) if isinstance(key, str) else key
        actor = self._by_key.get(origin or label)
        if actor is None and (named := self._by_key.get(label)) and named._options.name == label:
            actor = named
        if actor is None:
            known = ", ".join(name for name, _ in self._directory.values())
            raise CollectiveError(f"a barrier names {label!r}, which is not one of this graph's actors: {known}")
        if actor._options.replicas > 1:
            raise CollectiveError(f"a barrier names {label!r}, which has replicas, so it could mean any of them")
        return self._directory[actor][1][0]

    def on_withdraw(self, link: Link, request: int, ticket: int) -> None:
        if arrival := self._remove(link, request, ticket):
            self._barriers.withdraw(arrival)

    def _remove(self, link: Link, request: int, ticket: int) -> Arrival | None:
        arrivals = self.arrivals.get(request, {})
        arrival = arrivals.pop((link, ticket), None)
        if not arrivals:
            self.arrivals.pop(request, None)
        return arrival

    def forget(self, request: int) -> None:
        """At once, and not when its actors withdraw, or a later call could pass with one that was cancelled."""
        for arrival in list(self.arrivals.get(request, {}).values()):
            self._barriers.end(arrival, "the barrier's request has ended")
