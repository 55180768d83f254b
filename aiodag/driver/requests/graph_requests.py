"""A request to a graph sends its inputs to the workers, and collects its results and errors."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Sequence
from typing import Any, Final

from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import CLIENT, INPUT, Edge, fill
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.phases import FAILING, SequenceState
from aiodag.driver.requests.request import Request
from aiodag.errors import InvalidInputError
from aiodag.graph.skipping import SKIP
from aiodag.observability import tracing
from aiodag.protocol import frames
from aiodag.protocol.frames import Route
from aiodag.serialization.failures import summarize, unpack_failure, unreadable, unsendable
from aiodag.serialization.values import Packed, Payload, detach, unpack
from aiodag.transport.link import Link
from aiodag.transport.reactor import Reactor
from aiodag.transport.streams import BROKEN_OFF, Inbox, LinkInbox, LocalWriter

_LATE_ITEM_SECONDS: Final = 1.0
"""A stream's error waits this long for the next of the items that were made before it."""


class _Input:
    def __init__(self, edge: Edge) -> None:
        self.edge = edge
        self.number = edge.number
        self.receiver = edge.receiver
        self.pick = edge.picker()


class GraphContext:
    """All the requests to one graph share this. It copies what each reads of the plan, which is not compiled."""

    def __init__(self, client: BaseClient, deployment: Any) -> None:
        plan: GraphPlan = deployment.plan
        self.plan = plan
        self.client = client
        self.table = client.table
        self.deployment = deployment
        self.reactor: Reactor = deployment.reactor
        self.watchdog = deployment.watchdog
        self.links: dict[int, Link] = {}
        """These links lead to the workers that requests may be out on. They are kept by the workers' ids."""
        self.inputs = [_Input(edge) for edge in plan.edges if edge.source == INPUT]
        self.carriers = {
            path[0]: (index, part)
            for index, each in enumerate([each for each in self.inputs if each.receiver != CLIENT])
            for part, path in enumerate(each.edge.paths)
            if len(path) == 1
        }
        """Each input that a worker is sent whole has its place among a request's packed values here."""
        self.slots = [edge.slots for edge in plan.edges]
        output = plan.output
        is_one_value = output.stream is None and not (output.wholes or output.constants)
        self.output_slot = output.template if is_one_value and isinstance(output.template, int) else None
        """If the output is one value as it arrives, this is its slot."""
        self.has_hints, self.has_programs = bool(plan.input_hints), bool(plan.programs)
        self.stream_edges = [edge for edge in plan.edges if edge.receiver == CLIENT and edge.stream]
        self.sent_bytes = {each.number: 0 for each in self.inputs}
        self.has_states = any(program.sequence_slot is not None for program in plan.programs)
        self.is_traced = tracing.is_configured()


class GraphRequest(Request):
    _inboxes: dict[int, LinkInbox]
    _collected: dict[int, list[Any]]
    _spares: dict[int, Any]
    """While it waits, these are copies of the arguments that no worker is sent whole, or why one cannot be copied."""

    def __init__(self, graph: GraphContext) -> None:
        super().__init__()
        self.items = 0
        """This many items have come back."""
        self.is_watched = False
        """The controller must be told when the attempt ends, because it has been at a rendezvous."""
        self._context_frame: bytes | None = None
        self._late_timer: asyncio.TimerHandle | None = None
        self._output_inbox: LinkInbox | None = None
        self._has_waited = False
        self._graph = graph
        self._values: dict[int, Any] = {}
        self._inputs: list[tuple[_Input, Packed]] = []

    def fail(self, error: Exception) -> None:
        self._graph.client.fail(self, error)

    def plan(self) -> Any:
        return self._graph.plan

    def open_inbox(self) -> Inbox:
        if self._graph.plan.output.stream is None:
            return LocalWriter().inbox
        self._output_inbox = LinkInbox()
        return self._output_inbox

    def is_stalled(self) -> bool:
        return self._output_inbox is not None and self._output_inbox.full

    def capture(self, values: Sequence[Any], sequence: SequenceState | None) -> None:
        graph, plan = self._graph, self._graph.plan
        if graph.has_states:  # The sequence's number travels as one more input.
            values = (*values, sequence and sequence.number)
        if graph.has_hints:
            self._check_hints(values)
        if graph.is_traced or type(self.name) is not int:
            name = None if type(self.name) is int else str(self.name)
            if (parent := tracing.current_parent() if graph.is_traced else None) or name:
                self._context_frame = pickle.dumps((name, parent))
        for each in graph.inputs:
            edge = each.edge
            try:
                parts = each.pick(values)
            except Exception as error:
                message = f"the input lacks a part that {plan.readers(edge)} reads: {summarize(error)}"
                raise InvalidInputError(message) from error
            try:
                if each.receiver == CLIENT:
                    edge.store(graph.reactor.packer.copy(parts), self._values)
                else:
                    self._inputs.append((each, graph.reactor.packer.pack(parts)))
            except Exception as error:
                raise unsendable(f"the input of {plan.readers(edge)}", parts, error) from error

    def _check_hints(self, values: Sequence[Any]) -> None:
        for index, hint in self._graph.plan.input_hints:
            name = list(self._graph.plan.inputs)[index].name
            try:
                mismatch = hint.mismatch(values[index])
            except Exception as error:
                raise InvalidInputError(f"{name} lacks the part that has a hint: {summarize(error)}") from error
            if mismatch is not None:
                raise InvalidInputError(f"{name} holds {mismatch}")

    def detach(self) -> None:
        self._inputs = [(each, detach(packed)) for each, packed in self._inputs]

    def keep_arguments(self, values: Sequence[Any], positions: int, keywords: tuple[str, ...]) -> None:
        super().keep_arguments(values, positions, keywords)
        graph = self._graph
        self._spares, self._has_waited = {}, True
        if len(graph.carriers) - graph.has_states < len(values):
            for index in [*range(positions), *[graph.client.index_of(each) for each in keywords]]:
                if index not in graph.carriers:
                    try:
                        self._spares[index] = graph.reactor.packer.snapshot(values[index])
                    except Exception as error:  # It matters only if there is an update.
                        self._spares[index] = error.with_traceback(None)

    def input_at(self, key: int | str) -> Any:
        if (index := self._graph.client.index_of(key)) in self._spares:
            if isinstance(spare := self._spares[index], Exception):
                raise spare
            return unpack(spare)
        at, part = self._graph.carriers[index]
        packed = self._inputs[at][1]
        return unpack(packed if isinstance(packed, bytes) else [b"".join(packed.chunks), *packed.buffers])[part]

    def start(self) -> None:
        graph, route, inputs = self._graph, self.route, self._inputs
        if graph.stream_edges:
            self._open_streams()
        if not self.retries:
            self._inputs = []
        if self._has_waited:
            self._spares = {}
        for each, packed in inputs:
            link = graph.links[route.peers[each.receiver]]
            if self._context_frame is not None:
                link.send(frames.CONTEXT, route.key, self.attempt, 0, 0, self._context_frame)
            graph.sent_bytes[each.number] += link.send(frames.VALUE, route.key, self.attempt, each.number, 0, packed)
        graph.reactor.hold_or_flush(len(graph.table.attempts))
        if not graph.watchdog.is_awake:
            graph.watchdog.wake()
        if not graph.has_programs:  # Its outputs are its inputs, and nothing will come back.
            graph.table.on_ending(self)

    def _open_streams(self) -> None:
        self._inboxes, self._collected = {}, {}
        for edge in self._graph.stream_edges:
            inbox = self._inboxes[edge.number] = self._output_inbox or LinkInbox()
            inbox.attach(self._graph.links[self.route.peers[edge.sender]], (self.route.key, self.attempt, edge.number))
            self._collected[edge.number] = []

    def on_value(self, number: int, _: int, payload: Payload) -> None:
        try:
            parts = unpack(payload)
        except Exception as error:
            self._fail_to_unpack(number, error)
        else:
            for index, slot in enumerate(self._graph.slots[number]):
                part = parts[index]
                self._values[slot] = None if part is SKIP else part
            self._graph.table.on_ending(self)

    def on_items(self, edge: int, _: int, payloads: list[Payload]) -> None:
        self.items += len(payloads)
        try:
            if self._output_inbox is None:
                self._collected[edge].extend(self._inboxes[edge].pass_through(payloads))
                return
            if self.retries:
                self._graph.table.on_delivery(self)
                self._inputs = []
            self._output_inbox.receive(payloads)
        except Exception as error:
            self._fail_to_unpack(edge, error)
        if self.phase is FAILING:
            self._wait_for_late_items(was_unread=True)

    def _fail_to_unpack(self, edge: int, error: Exception) -> None:
        plan = self._graph.plan
        self._graph.table.fail(self, unreadable(plan.source_name(plan.edges[edge].source), error))

    def on_end(self, _: int, ending: int, __: object) -> None:
        table = self._graph.table
        table.on_broken_off(self) if ending == BROKEN_OFF else table.on_ending(self)

    def on_failed(self, _: int, follows_items: int, payload: bytes) -> None:
        is_streamed = self._output_inbox is not None
        self._graph.table.on_failed(self, unpack_failure(payload), bool(follows_items) and is_streamed)
        if self.phase is FAILING:
            self._wait_for_late_items(was_unread=False)

    def _wait_for_late_items(self, was_unread: bool) -> None:
        if self._late_timer is not None:
            self._late_timer.cancel()
        assert self._output_inbox is not None
        was_unread |= self._output_inbox.has_unread
        self._late_timer = self._graph.reactor.loop.call_later(_LATE_ITEM_SECONDS, self._on_late_timer, was_unread)

    def _on_late_timer(self, was_unread: bool) -> None:
        """While the reader was behind, the next item may only have been waiting for credit."""
        if was_unread:
            self._wait_for_late_items(was_unread=False)
        elif self.error is not None:
            self.fail(self.error)

    def stop(self, attempt: int, route: Route, workers: frozenset[int]) -> None:
        for worker in workers:
            self._graph.links[worker].send(frames.CANCEL, route.key, attempt)
        self._graph.reactor.flush()
        if self.is_watched:
            self._graph.deployment.forget(attempt)

    def result(self) -> Any:
        graph, values = self._graph, self._values
        if self.is_watched:
            graph.deployment.forget(self.attempt)
        self._inputs, self._values = [], {}
        if graph.output_slot is not None:
            result = values[graph.output_slot]
        elif (output := graph.plan.output).stream is not None:
            return [parts[0] for parts in self._collected.pop(output.stream) if parts[0] is not SKIP]
        else:
            self._add_wholes_and_constants(values)
            result = fill(output.template, values)
        if self.inbox is not None:
            self.inbox.put([(result,)])
        return result

    def _add_wholes_and_constants(self, values: dict[int, Any]) -> None:
        output = self._graph.plan.output
        try:
            for slot, constant in output.constants.items():
                values[slot] = None if constant is SKIP else self._graph.reactor.packer.copy(constant)
        except Exception as error:
            raise unsendable("a constant output", output.constants.values(), error) from error
        for whole in output.wholes:
            items = [parts[whole.part] for parts in self._collected[whole.edge]]
            values[whole.slot] = [item for item in items if item is not SKIP]
        self._collected = {}

    def discard(self) -> None:
        self._values, self._collected, self._inputs, self._spares = {}, {}, [], {}
        if self._late_timer is not None:
            self._late_timer.cancel()


FRAME_HANDLERS: dict[int, Callable[[GraphRequest, int, int, Any], object]] = {
    frames.VALUE: GraphRequest.on_value,
    frames.BEGIN: lambda *_: None,
    frames.ITEMS: GraphRequest.on_items,
    frames.END: GraphRequest.on_end,
    frames.DONE: GraphRequest.on_end,
    frames.FAILED: GraphRequest.on_failed,
}
"""Each is given the request, and a frame's edge, amount and payload."""
