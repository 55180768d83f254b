"""One request to a graph, in the caller: inputs out to the actors, results and errors back."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames
from aiodag.channels.channel import Inbox, LinkInbox, LocalWriter
from aiodag.channels.failures import summarize, unreadable, unsendable
from aiodag.channels.values import Packed, Payload, detach, unpack
from aiodag.compiler.plan import CALLER, Edge, fill
from aiodag.driver import tracing
from aiodag.driver.remains import Remains
from aiodag.driver.requests import Request
from aiodag.errors import ActorDiedError, InvalidInputError
from aiodag.graph.skipping import SKIP

if TYPE_CHECKING:
    from aiodag.driver.graphs import OpenGraph
    from aiodag.driver.installations import Route

_LATE_ITEM_SECONDS = 1.0
"""How long a stream's error waits for the next of the items that were made before it."""


class GraphRequest(Request):
    route: Route | None = None
    """While it is out on one."""
    items = 0
    """How many have come back, as a sign of progress."""
    _retries = 0
    _tag: bytes | None = None
    _has_remains = False
    _late_error: Exception | None = None
    _late_timer: asyncio.TimerHandle | None = None
    _is_broken_off = False
    _inboxes: dict[int, LinkInbox]
    _items: dict[int, list[Any]]

    def __init__(self, graph: OpenGraph) -> None:
        self._graph = graph
        self._unfinished = graph.endings
        self._values: dict[int, Any] = {}
        self._unsent: list[tuple[Edge, Packed]] = []
        if graph.stream_edges:
            self._items = {edge.number: [] for edge in graph.stream_edges}
            self._inboxes = {edge.number: LinkInbox() for edge in graph.stream_edges}

    def open_inbox(self) -> Inbox:
        edge = self._graph.plan.output.stream
        return LocalWriter().inbox if edge is None else self._inboxes[edge]

    def is_stalled(self) -> bool:
        return isinstance(self.inbox, LinkInbox) and self.inbox.full

    def capture(self, values: Sequence[Any], starts_now: bool) -> None:
        graph = self._graph
        if graph.outage is not None:
            raise ActorDiedError(graph.outage)
        if graph.plan.input_hints:
            self._check_hints(values)
        if graph.stateful:
            values = (*values, self.sequence)
        if graph.retries and self.sequence is None:
            self._retries, starts_now = graph.retries, False
        if graph.traces or type(self.id) is not int:
            self._make_tag()
        packer = graph.hub.packer
        for edge, pick in graph.inputs:
            try:
                parts = pick(values)
            except Exception as error:
                raise InvalidInputError(
                    f"the input lacks a part that {graph.plan.readers(edge)} reads: {summarize(error)}"
                ) from error
            try:
                if edge.receiver == CALLER:
                    edge.store(packer.copy(parts), self._values)
                else:
                    packed = packer.pack(parts)
                    self._unsent.append((edge, packed if starts_now else detach(packed)))
            except Exception as error:
                raise unsendable(f"the input of {graph.plan.readers(edge)}", parts, error) from error

    def _make_tag(self) -> None:
        name = None if type(self.id) is int else str(self.id)
        if (parent := tracing.current_parent() if self._graph.traces else None) or name:
            self._tag = pickle.dumps((name, parent))

    def _check_hints(self, values: Sequence[Any]) -> None:
        for index, hint in self._graph.plan.input_hints:
            name = list(self._graph.plan.inputs)[index].name
            try:
                mismatch = hint.mismatch(values[index])
            except Exception as error:
                raise InvalidInputError(f"{name} lacks the part that has a hint: {summarize(error)}") from error
            if mismatch is not None:
                raise InvalidInputError(f"{name} holds {mismatch}")

    def start(self) -> None:
        graph = self._graph
        try:
            route = self.route = graph.route_for(self.sequence)
        except ActorDiedError as error:
            self.fail(error.with_traceback(None))
            return
        installation = route.installation
        number = self._number = next(installation.counter) * installation.routes + route.number
        installation.requests[number] = self
        if installation.routes > 1:
            route.add_load(1)
        for edge in graph.stream_edges:
            self._inboxes[edge.number].attach(route.links[edge.sender], (installation.number, number, edge.number))
        unsent = self._unsent
        if not self._retries:
            self._unsent = []
        try:
            for edge, packed in unsent:
                link = route.links[edge.receiver]
                if self._tag is not None:
                    link.send(frames.TAG, installation.number, number, 0, self._tag)
                size = link.send_value(frames.VALUE, installation.number, number, edge.number, packed)
                graph.edge_bytes[edge.number] += size
        except OSError as error:  # No memory or descriptor for a large value.
            self.fail(error)
        if not self._unfinished:
            self._finish()
            return
        graph.hub.hold_or_flush(len(installation.requests))
        if installation.watch.timer is None:
            installation.watch.wake()

    def on_value(self, edge: Edge, payload: Payload) -> None:
        try:
            edge.store(unpack(payload), self._values)
        except Exception as error:
            self.fail(unreadable(self._graph.plan.source_name(edge.source), error))
        else:
            self.count_ending()

    def on_items(self, edge: Edge, payloads: list[Payload]) -> None:
        inbox = self._inboxes[edge.number]
        self.items += len(payloads)
        try:
            if inbox is self.inbox:
                if self._retries:
                    self._retries, self._unsent = 0, []
                inbox.receive(payloads)
                if self._late_error is not None:
                    self._wait_for_late_items(self._late_error)
            else:
                self._items[edge.number].extend(inbox.pass_through(payloads))
        except Exception as error:
            self.fail(unreadable(self._graph.plan.source_name(edge.source), error))

    def on_failed(self, error: Exception, follows_items: bool) -> None:
        error = self._late_error or error
        if follows_items and self.inbox is not None and not self._is_broken_off:
            self._wait_for_late_items(error)
        else:
            self.fail(error)

    def _wait_for_late_items(self, error: Exception) -> None:
        if self._late_timer is not None:
            self._late_timer.cancel()
        self._late_error = error
        self._late_timer = self._graph.hub.loop.call_later(_LATE_ITEM_SECONDS, self.fail, error)

    def on_broken_off(self) -> None:
        self._is_broken_off = True
        if self._late_error is not None:
            self.fail(self._late_error)

    def count_ending(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._finish()

    def _finish(self) -> None:
        graph, values = self._graph, self._values
        output = graph.plan.output
        if output.stream is not None:
            result = [parts[0] for parts in self._items.pop(output.stream) if parts[0] is not SKIP]
        else:
            if output.wholes or output.constants:
                try:
                    self._add_wholes_and_constants()
                except Exception as error:
                    self.fail(unsendable("a constant output", output.constants.values(), error))
                    return
            for slot, value in values.items():
                if value is SKIP:
                    values[slot] = None
            result = fill(output.template, values)
            values.clear()
            if self.inbox is not None:
                self.inbox.put([(result,)])
        assert self.route is not None
        del self.route.installation.requests[self._number]
        self.route.leave(self._number)
        if self._retries:
            self._unsent = []
        self.succeed(result)

    def _add_wholes_and_constants(self) -> None:
        output = self._graph.plan.output
        for slot, constant in output.constants.items():
            self._values[slot] = self._graph.hub.packer.copy(constant)
        for whole in output.wholes:
            items = [parts[whole.part] for parts in self._items[whole.edge]]
            self._values[whole.slot] = [item for item in items if item is not SKIP]
        self._items = {}

    def halt(self) -> None:
        self._values.clear()
        self._items, self._unsent = {}, []
        if self._late_timer is not None:
            self._late_timer.cancel()
        if self.route is not None:
            self._leave_remains(self.route)
        elif not self._has_remains:
            self.release()

    def on_deaths(self) -> None:
        """Some actor may have died."""
        if (route := self.route) is None or not (death := next((m.death for m in route.members if m.death), None)):
            return
        if self._retries and self._late_error is None:
            self._prepare_rerun()
            self._leave_remains(route)
        else:
            self.fail(self._late_error or ActorDiedError(death))

    def _prepare_rerun(self) -> None:
        graph = self._graph
        self._retries -= 1
        self._unfinished = graph.endings
        self._is_broken_off = False
        for edge in graph.stream_edges:
            self._items[edge.number] = []
            if self._inboxes[edge.number] is not self.inbox:
                self._inboxes[edge.number] = LinkInbox()
        if graph.reruns.discard not in self.on_release:
            self.on_release += (graph.reruns.discard,)
        graph.reruns.on_lost(self)

    def _leave_remains(self, route: Route) -> None:
        self.route, self._has_remains = None, True
        Remains(route, self._number, self.id, self.since, self._on_remains_gone).cancel_everywhere()

    def _on_remains_gone(self) -> None:
        """Only now may it run again, so that no call of one request runs twice at once."""
        self._has_remains = False
        if self.settled:
            self.release()
        else:
            self._graph.reruns.add(self)
