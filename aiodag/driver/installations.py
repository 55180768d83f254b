"""An installation is a graph as it is loaded on one set of processes, with its links and process groups.

It is never repaired. When a replica comes back, the graph gets a new one, and the old one stays until what runs on its
surviving replicas has ended. So nothing from before a death can be mistaken for something after it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames
from aiodag.channels.channel import BROKEN_OFF
from aiodag.channels.failures import unpack_failure
from aiodag.channels.link import Link
from aiodag.compiler.placement import Placement
from aiodag.compiler.plan import CALLER, Edge, Program
from aiodag.driver.meetings import Meetings
from aiodag.driver.members import Member
from aiodag.driver.remains import Remains
from aiodag.driver.replicas import Replica
from aiodag.driver.tensor_setup import TensorSetup
from aiodag.driver.together import all_or_none
from aiodag.driver.watch import Watch
from aiodag.errors import CollectiveError, GraphError

if TYPE_CHECKING:
    from aiodag.driver.graph_requests import GraphRequest
    from aiodag.driver.graphs import OpenGraph

_MOST_ROUTES = 1 << 24
"""A request's number is a count times this, in 64 bits."""

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Route:
    """One replica for each place."""

    installation: Installation
    number: int
    replicas: list[Replica]
    members: list[Member]
    links: list[Link]

    def death(self) -> str | None:
        return next((member.death for member in self.members if member.death), self.installation.breakage)

    def add_load(self, change: int) -> None:
        for replica in self.replicas:
            replica.load += change

    def leave(self, request: int) -> None:
        installation = self.installation
        if installation.routes > 1:
            self.add_load(-1)
        if installation.meetings.arrivals:
            installation.meetings.forget(request)
        if installation.retired:
            installation.uninstall_if_unused()


class Installation:
    def __init__(self, graph: OpenGraph, replicas: Sequence[Sequence[Replica]]) -> None:
        """`replicas` are by place, and must be up."""
        self.number = next(_numbers)
        self.requests: dict[int, GraphRequest] = {}
        self.remains: dict[int, Remains] = {}
        self.queued: dict[Link, dict[int, int]] = {}
        """How many of each call wait for each process, as it last said."""
        self.sequences = 0
        self.retired = False
        self.breakage: str | None = None
        """Why its process groups cannot be used."""
        self.members = [[each.leader for each in choices if each.leader] for choices in replicas]
        self.counter = itertools.count(1)
        self._graph = graph
        self._plan = plan = graph.plan
        self._replicas = replicas
        self._replica_of = {each.leader.link: each for choices in replicas for each in choices if each.leader}
        self._turn = 0
        self.placement = Placement([[member.number for member in members] for members in self.members])
        self.routes = self.placement.routes
        if self.routes > _MOST_ROUTES:
            raise GraphError(f"the actors' replicas multiply to {self.routes} routes, and the limit is {_MOST_ROUTES}")
        self._route = functools.lru_cache(1024)(self._make_route)
        self.only_route = self._route(0) if self.routes == 1 else None
        self.meetings = Meetings(self.number, plan, graph.directory, graph.fleet.barriers, graph.is_call)
        leaders = [members[0] for members in self.members]
        self.tensors = TensorSetup(self.number, plan, leaders, graph.fleet.launcher.shares_memory)
        self.watch = Watch(self, plan, graph.call_timeout)

    def _make_route(self, number: int) -> Route:
        picks = list(enumerate(self.placement.replicas_on(number)))
        members = [self.members[place][pick] for place, pick in picks]
        replicas = [self._replicas[place][pick] for place, pick in picks]
        return Route(self, number, replicas, members, [member.link for member in members])

    def least_busy_route(self) -> Route:
        """Ties go to each replica in turn."""
        self._turn += 1
        picks = [
            min(
                (members[at].death is not None, replicas[at].load, (at - self._turn) % len(members), at)
                for at in range(len(members))
            )[-1]
            for replicas, members in zip(self._replicas, self.members, strict=True)
        ]
        return self._route(self.placement.route_through(picks))

    def transport(self, edge: Edge) -> str:
        """With replicas, "tcp" if any pair of them needs it."""
        if edge.sender == edge.receiver:
            return "in process"
        ends = [place for place in (edge.sender, edge.receiver) if place != CALLER]
        members = [member for place in ends for member in self.members[place]]
        is_near = len({each.host for each in members}) == 1 if ends[1:] else all(each.link.is_unix for each in members)
        return self.placement.transports.get(edge.number, "shm" if is_near else "tcp")

    @property
    def usable(self) -> bool:
        return self.breakage is None and all(any(not each.death for each in members) for members in self.members)

    async def install(self) -> None:
        self._graph.fleet.graphs[self.number] = self._on_frame
        everyone = [(program, member) for program in self._plan.programs for member in self.members[program.place]]
        await all_or_none(self._wire(program, member) for program, member in everyone)
        with contextlib.ExitStack() as tickets:
            self.placement = await self.tensors.prepare(self.placement, tickets)
            await all_or_none(self._install(program, member) for program, member in everyone)
        await self.tensors.connect()

    async def _wire(self, program: Program, member: Member) -> None:
        places = {place for edge in program.edges for place in (edge.sender, edge.receiver)} - {CALLER, program.place}
        # One by one, because descriptors on their way to another process count against this one's limit.
        for peer in (each for place in places for each in self.members[place]):
            await member.join(peer)

    async def _install(self, program: Program, member: Member) -> None:
        packed = member.hub.packer.pack((self._graph.programs[program.place], self.placement))
        await member.ask(frames.INSTALL, self.number, packed)

    def uninstall(self) -> None:
        self.retired = False
        self._graph.fleet.graphs.pop(self.number, None)
        self._graph.installations.discard(self)
        self.tensors.close(drain=True)
        for link in self._replica_of:
            link.send(frames.UNINSTALL, self.number)
        self.watch.close()
        for remains in list(self.remains.values()):
            remains.forget()

    def on_deaths(self) -> None:
        for remains in list(self.remains.values()):
            remains.on_deaths()
        for request in list(self.requests.values()):
            request.on_deaths()

    def uninstall_if_unused(self) -> None:
        if self.retired and not (self.requests or self.remains or self.sequences):
            self.uninstall()

    def disband(self, cause: str) -> None:
        """Every survivor must abort its groups, or it could wait for one that has given up."""
        if self.breakage is None:
            self.breakage = cause
            self.tensors.close(drain=False)

    def _on_frame(self, link: Link, kind: int, number: int, edge: int, payload: Any) -> None:
        request = self.requests.get(number)
        if kind >= frames.OFFER:
            self._on_report(link, kind, number, request, edge, payload)
        elif request is None:
            if kind == frames.RELEASED and (remains := self.remains.get(number)):
                remains.on_let_go(link)
        elif self.breakage is not None:
            return  # An aborted NCCL kernel may have handed its peers anything, so the request can only fail.
        elif kind == frames.VALUE:
            request.on_value(self._plan.edges[edge], payload)
        elif kind in (frames.ITEMS, frames.ITEM):
            request.on_items(self._plan.edges[edge], payload if kind == frames.ITEMS else [payload])
        elif kind == frames.FAILED:
            request.on_failed(unpack_failure(payload), follows_items=bool(edge))
        elif kind == frames.END and payload == BROKEN_OFF:
            request.on_broken_off()
        elif kind != frames.BEGIN:
            request.count_ending()

    def _on_report(
        self, link: Link, kind: int, number: int, request: GraphRequest | None, ticket: int, payload: Any
    ) -> None:
        if kind == frames.OFFER:
            try:
                self.tensors.sequencer.on_offer(number, request is not None, ticket, payload)
            except CollectiveError as error:
                assert request is not None
                request.fail(error.with_traceback(None))
        elif kind == frames.ARRIVE:
            self.meetings.on_arrive(link, self._replica_of[link], number, request is not None, ticket, payload)
        elif kind == frames.WITHDRAW:
            self.meetings.on_withdraw(link, number, ticket)
        elif kind == frames.BROKEN:
            name = self._graph.fleet.by_link[link].name
            self._graph.on_broken(self, f"a transfer or collective failed on {name}: {payload}")
        elif kind == frames.PROGRESS:
            self.watch.on_progress(ticket, payload)
        else:
            self._graph.add_figures(payload)
            self.queued[link] = payload["queued"]
