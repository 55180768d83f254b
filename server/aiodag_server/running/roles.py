"""A process's role decides where its Dags get their actors: it starts them, offers them too, or borrows them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import aiodag
from aiodag import hosting
from aiodag_server.running.counts import SharedCounts

Tickets = dict[str, hosting.Ticket]
"""The keys are the graphs' names. The graphs of a FastAPI app have no names, and are numbered instead."""


class Role:
    """This is the role of a process that serves alone."""

    def before_opening(self, name: str | None, dag: aiodag.Dag, predecessors: list[aiodag.Dag]) -> None:
        hosting.succeed(dag, predecessors)

    def after_opening(self, name: str | None, dag: aiodag.Dag) -> None:
        """Only a controller has something to do here."""

    async def stage(self, name: str, dag: aiodag.Dag, graph: Any) -> hosting.Update:
        return await hosting.stage(dag, graph)


@dataclass
class ControllerRole(Role):
    host: hosting.Host = field(default_factory=hosting.Host)
    tickets: Tickets = field(default_factory=dict)
    """These are for what has been opened or staged since they were last taken."""

    def after_opening(self, name: str | None, dag: aiodag.Dag) -> None:
        self.tickets[name or f"#{len(self.tickets)}"] = self.host.ticket(dag, is_named=name is not None)

    async def stage(self, name: str, dag: aiodag.Dag, graph: Any) -> hosting.Update:
        update = await hosting.stage(dag, graph)
        self.tickets[name] = self.host.ticket(dag, update)
        return update


@dataclass
class FrontEndRole(Role):
    front_end: hosting.FrontEnd
    counts: SharedCounts
    tickets: Tickets = field(default_factory=dict)
    """These are for what is to be opened or staged next."""

    def before_opening(self, name: str | None, dag: aiodag.Dag, predecessors: list[aiodag.Dag]) -> None:
        if name is None:
            ticket = self.front_end.find(dag, [each for key, each in self.tickets.items() if key.startswith("#")])
            self.tickets = {key: each for key, each in self.tickets.items() if each != ticket}
        else:
            ticket = self._ticket(name)
        self.front_end.attach(dag, ticket, self.counts.of_dag(ticket.dag))

    async def stage(self, name: str, dag: aiodag.Dag, graph: Any) -> hosting.Update:
        return await self.front_end.stage(dag, graph, self._ticket(name))

    def _ticket(self, name: str) -> hosting.Ticket:
        if name not in self.tickets:
            raise aiodag.GraphError(
                f"the TARGET gave this front end a graph {name!r}, and did not give the controller one"
            )
        return self.tickets[name]
