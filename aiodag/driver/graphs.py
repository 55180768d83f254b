"""Runs a graph's requests: inputs out to the actors, results and errors back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from aiodag.channels import frames
from aiodag.channels.channel import Inbox, LinkInbox, LocalWriter
from aiodag.channels.failures import summarize, unpack_failure, unreadable, unsendable
from aiodag.channels.link import Link
from aiodag.channels.values import Packed, Payload, detach, unpack
from aiodag.compiler.plan import CALLER, INPUT, Edge, GraphPlan, Program, fill
from aiodag.driver.admission import Admission
from aiodag.driver.fleet import Lease, all_or_none
from aiodag.driver.members import Member
from aiodag.driver.requests import Request
from aiodag.errors import ActorDiedError, GraphError, InvalidInputError

numbers = itertools.count(1)
"""For graphs, requests and sequences. A state's owner is one of the last two, so they must not collide."""


class OpenGraph:
    def __init__(self, plan: GraphPlan, lease: Lease, admission: Admission) -> None:
        self.plan = plan
        self.number = next(numbers)
        self.hub = lease.fleet.hub
        self.members = [lease.members[actor] for actor in plan.actors]
        self.requests: dict[int, GraphRequest] = {}
        self.figures: dict[int, Sequence[Any]] = {}
        self.death: str | None = None
        self._fleet = lease.fleet
        self._admission = admission
        self.inputs: list[tuple[Edge, Callable[[Any], Any], Link | None]] = [
            (edge, edge.picker(), None if edge.receiver == CALLER else self.members[edge.receiver].link)
            for edge in plan.edges
            if edge.source == INPUT
        ]
        results = [edge for edge in plan.edges if edge.receiver == CALLER and edge.source != INPUT]
        self.stream_edges = [edge for edge in results if edge.stream]
        self.endings = len(results) + sum(program.reports for program in plan.programs)
        self.stateful = [self.members[each.place] for each in plan.programs if each.sequence_slot is not None]

    def new_request(self) -> GraphRequest:
        return GraphRequest(self)

    async def install(self) -> None:
        self._fleet.graphs[self.number] = self._on_frame
        for member in self.members:
            member.watchers.add(self._on_death)
        await all_or_none(self._install(program) for program in self.plan.programs)

    async def _install(self, program: Program) -> None:
        member = self.members[program.place]
        places = {place for edge in program.edges for place in (edge.sender, edge.receiver)}
        peers = {place: self.members[place] for place in places - {CALLER, program.place}}
        for peer in peers.values():
            member.join(peer)
        try:
            packed = self.hub.packer.pack((program, {place: peer.number for place, peer in peers.items()}))
        except Exception as error:
            raise GraphError(f"a constant bound on {member.name} cannot be pickled: {summarize(error)}") from error
        await member.ask(frames.INSTALL, self.number, packed)

    def uninstall(self) -> None:
        del self._fleet.graphs[self.number]
        for member in self.members:
            member.watchers.discard(self._on_death)
            member.link.send(frames.UNINSTALL, self.number)
        for request in list(self.requests.values()):
            request.forget()

    def drop_states(self, sequence: int) -> None:
        for member in self.stateful:
            member.link.send(frames.DROP, self.number, 0, sequence)

    def _on_frame(self, link: Link, kind: int, number: int, edge: int, payload: Any) -> None:
        request = self.requests.get(number)
        if request is None:
            if kind == frames.FIGURES:
                self.figures.update(payload)
        elif request.settled:
            if kind == frames.RELEASED:
                request.on_let_go(link)
        elif kind == frames.VALUE:
            request.on_value(self.plan.edges[edge], payload)
        elif kind == frames.ITEM:
            request.on_item(self.plan.edges[edge], payload)
        elif kind == frames.FAILED:
            request.fail(unpack_failure(payload))
        elif kind != frames.BEGIN:
            request.count_ending()

    def _on_death(self, member: Member) -> None:
        self.death = self.death or member.death
        for request in list(self.requests.values()):
            if request.settled:
                request.on_let_go(member.link)
        self._admission.end_all(lambda: ActorDiedError(member.death))


class GraphRequest(Request):
    _holders: set[Link]
    """Once it has been halted: the actors that have not let go of it."""
    _inboxes: dict[int, LinkInbox]
    _items: dict[int, list[Any]]

    def __init__(self, graph: OpenGraph) -> None:
        self._graph = graph
        self._number = next(numbers)
        self._unfinished = graph.endings
        self._values: dict[int, Any] = {}
        self._unsent: list[tuple[Link, int, Packed]] = []
        if graph.stream_edges:
            self._items = {edge.number: [] for edge in graph.stream_edges}
            self._inboxes = {
                edge.number: LinkInbox(graph.members[edge.sender].link, (graph.number, self._number, edge.number))
                for edge in graph.stream_edges
            }

    def open_inbox(self) -> Inbox:
        edge = self._graph.plan.output.stream
        return LocalWriter().inbox if edge is None else self._inboxes[edge]

    def is_stalled(self) -> bool:
        return isinstance(self.inbox, LinkInbox) and self.inbox.full

    def capture(self, values: Sequence[Any], starts_now: bool) -> None:
        graph = self._graph
        if graph.death is not None:
            raise ActorDiedError(graph.death)
        if graph.stateful:
            values = (*values, self.sequence)
        packer = graph.hub.packer
        for edge, pick, link in graph.inputs:
            try:
                parts = pick(values)
            except Exception as error:
                raise InvalidInputError(
                    f"the input lacks a part that {graph.plan.readers(edge)} reads: {summarize(error)}"
                ) from error
            try:
                if link is None:
                    self._values.update(zip(edge.slots, packer.copy(parts), strict=True))
                else:
                    packed = packer.pack(parts)
                    self._unsent.append((link, edge.number, packed if starts_now else detach(packed)))
            except Exception as error:
                raise unsendable(f"the input of {graph.plan.readers(edge)}", parts, error) from error

    def start(self) -> None:
        graph, number = self._graph, self._number
        graph.requests[number] = self
        unsent, self._unsent = self._unsent, []
        try:
            for link, edge, packed in unsent:
                link.send_value(frames.VALUE, graph.number, number, edge, packed)
        except OSError as error:  # No memory or descriptor for a large value.
            self.fail(error)
        if not self._unfinished:
            self._finish()
        elif len(graph.requests) == 1:
            # A lone request leaves at once. Under load, all that this turn of the loop makes share a write.
            graph.hub.flush()

    def on_value(self, edge: Edge, payload: Payload) -> None:
        try:
            self._values.update(zip(edge.slots, unpack(payload)))  # noqa: B905 (the check costs a keyword call)
        except Exception as error:
            self.fail(unreadable(self._graph.plan.source_name(edge.source), error))
        else:
            self.count_ending()

    def on_item(self, edge: Edge, payload: Payload) -> None:
        inbox = self._inboxes[edge.number]
        try:
            if inbox is self.inbox:
                inbox.receive(payload)
            else:
                self._items[edge.number].append(inbox.pass_through(payload))
        except Exception as error:
            self.fail(unreadable(self._graph.plan.source_name(edge.source), error))

    def count_ending(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._finish()

    def _finish(self) -> None:
        graph, values = self._graph, self._values
        output = graph.plan.output
        if output.stream is not None:
            result = [parts[0] for parts in self._items.pop(output.stream)]
        else:
            if output.wholes or output.constants:
                try:
                    self._add_wholes_and_constants()
                except Exception as error:
                    self.fail(unsendable("a constant output", output.constants.values(), error))
                    return
            result = fill(output.template, values)
            values.clear()
            if self.inbox is not None:
                self.inbox.put((result,))
        del graph.requests[self._number]
        self.succeed(result)

    def _add_wholes_and_constants(self) -> None:
        output = self._graph.plan.output
        for slot, constant in output.constants.items():
            self._values[slot] = self._graph.hub.packer.copy(constant)
        for whole in output.wholes:
            self._values[whole.slot] = [parts[whole.part] for parts in self._items[whole.edge]]
        self._items = {}

    def halt(self) -> None:
        self._values.clear()
        self._items = {}
        self._holders = {member.link for member in self._graph.members if not member.link.closed}
        for link in self._holders:
            link.send(frames.CANCEL, self._graph.number, self._number)
        if self._holders:
            self._graph.hub.flush()
        else:
            self.forget()

    def on_let_go(self, link: Link) -> None:
        self._holders.discard(link)
        if not self._holders:
            self.forget()

    def forget(self) -> None:
        del self._graph.requests[self._number]
        self.release()
