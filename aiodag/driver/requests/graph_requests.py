"""A request to a graph sends its inputs to the workers, and collects its results and errors."""

from __future__ import annotations

import asyncio
import contextvars
import pickle
from collections.abc import Sequence
from typing import Any, Final

from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import CLIENT, INPUT, Edge, fill
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.client_calls import Attempt, LiveCall
from aiodag.driver.requests.phases import FAILING, SequenceState
from aiodag.driver.requests.request import Request
from aiodag.driver.requests.spreading import SpreadCall
from aiodag.errors import InvalidInputError
from aiodag.graph.skipping import SKIP
from aiodag.observability import tracing
from aiodag.protocol import frames
from aiodag.protocol.frames import Route
from aiodag.serialization.failures import summarize, unpack_failure, unreadable, unsendable
from aiodag.serialization.values import Packed, Payload, detach, size_of, unpack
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
    """All the requests to one graph share this. It copies what they read from the plan, which is not compiled."""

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
        self.sent_whole = {
            path[0]: (index, part)
            for index, each in enumerate([each for each in self.inputs if each.receiver != CLIENT])
            for part, path in enumerate(each.edge.paths)
            if len(path) == 1
        }
        """For each input that travels whole to a worker, it says which packed value holds it, and as which part."""
        self.slots = [edge.slots for edge in plan.edges]
        output = plan.output
        is_one_value = output.stream is None and not (output.wholes or output.constants)
        self.output_slot = output.template if is_one_value and isinstance(output.template, int) else None
        """If the output is one value as it arrives, this is its slot."""
        self.skipped_output = SKIP if output.keeps_skips else None
        self.has_hints, self.has_calls = bool(plan.input_hints), bool(plan.calls)
        self.own_calls = [call for call in plan.calls if call.place == CLIENT]
        self.spread_clients: dict[int, BaseClient] = {}
        """Each call that is spread has the client of its graph for one item here."""
        self.stream_edges = [edge for edge in plan.edges if edge.receiver == CLIENT and edge.stream and not edge.reader]
        self.sent_bytes = {edge.number: 0 for edge in plan.edges if edge.sender == CLIENT}
        self.first_places = list({edge.receiver for edge in plan.edges if edge.sender == CLIENT} - {CLIENT})
        """The client sends values or items to these."""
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
        self._own_attempt: Attempt | None = None
        self._own_calls: Sequence[LiveCall | SpreadCall] = ()
        self._graph = graph
        self._values: dict[int, Any] = {}
        self._inputs: list[tuple[_Input, Packed]] = []

    def fail(self, error: Exception) -> None:
        self._graph.client.fail(self, error)

    def plan(self) -> GraphPlan:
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
        if graph.is_traced or type(self.name) is not int or self.priority or self.group:
            name = None if type(self.name) is int else str(self.name)
            if (parent := tracing.current_parent() if graph.is_traced else None) or name or self.priority:
                self._context_frame = pickle.dumps((name, parent, self.priority))
            elif self.group:
                self._context_frame = b""
        if graph.own_calls:
            self.user_context = contextvars.copy_context()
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
        if len(graph.sent_whole) - graph.has_states < len(values):
            for index in [*range(positions), *[graph.client.index_of(each) for each in keywords]]:
                if index not in graph.sent_whole and index not in self.live_inputs:
                    try:
                        self._spares[index] = graph.reactor.packer.snapshot(values[index])
                    except Exception as error:  # It matters only if there is an update.
                        self._spares[index] = error.with_traceback(None)

    def input_at(self, key: int | str) -> Any:
        if (index := self._graph.client.index_of(key)) in self.live_inputs:
            return self.live_inputs[index]
        if index in self._spares:
            if isinstance(spare := self._spares[index], Exception):
                raise spare
            return unpack(spare)
        at, part = self._graph.sent_whole[index]
        packed = self._inputs[at][1]
        return unpack(packed if isinstance(packed, bytes) else [b"".join(packed.chunks), *packed.buffers])[part]

    def start(self) -> None:
        graph, route, inputs = self._graph, self.route, self._inputs
        if graph.own_calls:
            self._own_attempt = Attempt(self, graph, self._values)
        if graph.stream_edges:
            self._open_streams()
        if not self.retries:
            self._inputs = []
        if self._has_waited:
            self._spares = {}
        if (context := self._context_frame) is not None:
            for place in graph.first_places:
                graph.links[route.peers[place]].send(frames.CONTEXT, route.key, self.attempt, 0, self.group, context)
        for each, packed in inputs:
            link = graph.links[route.peers[each.receiver]]
            graph.sent_bytes[each.number] += link.send(frames.VALUE, route.key, self.attempt, each.number, 0, packed)
        if self._own_attempt is not None:
            self._start_own_calls(self._own_attempt)
        graph.reactor.hold_or_flush(len(graph.table.attempts))
        if not graph.watchdog.is_awake:
            graph.watchdog.wake()
        if not graph.has_calls:  # Its outputs are its inputs, and nothing will come back.
            graph.table.on_ending(self)

    def _start_own_calls(self, attempt: Attempt) -> None:
        """All are made first, because every reader must exist before a stream begins."""
        self._own_calls = [
            SpreadCall(attempt, call, self._graph.spread_clients[call.number])
            if call.live_input is None
            else LiveCall(attempt, call, self.live_inputs[call.live_input])
            for call in self._graph.own_calls
        ]
        for each in self._own_calls:
            each.start()

    def _open_streams(self) -> None:
        self._inboxes, self._collected, own = {}, {}, self._own_attempt
        for edge in self._graph.stream_edges:
            inbox = self._inboxes[edge.number] = self._output_inbox or LinkInbox()
            link = self._graph.links[self.route.peers[edge.sender]] if own is None else own.link_to(edge.sender)
            inbox.attach(link, (self.route.key, self.attempt, edge.number))
            self._collected[edge.number] = []

    def on_frame(self, kind: int, edge: int, amount: int, payload: Any) -> None:
        if self._own_attempt is not None and self._own_attempt.take_frame(kind, edge, amount, payload):
            return
        if kind == frames.ITEMS:
            self._on_items(edge, payload)
        elif kind == frames.VALUE:
            self.on_value(edge, payload)
        elif kind == frames.FAILED:
            self.on_error(unpack_failure(payload), bool(amount))
        elif kind == frames.END and amount == BROKEN_OFF:
            self._graph.table.on_broken_off(self)
        elif kind in (frames.END, frames.DONE):
            self._graph.table.on_ending(self)
        elif kind != frames.BEGIN:
            raise frames.ProtocolError(f"a client does not take a frame of kind {kind} here")

    def on_value(self, number: int, payload: Payload) -> None:
        if self.inbox is not None:
            self.result_bytes += size_of(payload)
        try:
            parts = unpack(payload)
        except Exception as error:
            self._fail_to_unpack(number, error)
        else:
            for index, slot in enumerate(self._graph.slots[number]):
                part = parts[index]
                self._values[slot] = self._graph.skipped_output if part is SKIP else part
            self._graph.table.on_ending(self)

    def _on_items(self, edge: int, payloads: list[Payload]) -> None:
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

    def on_error(self, error: Exception, follows_items: bool) -> None:
        self._graph.table.on_failed(self, error, follows_items and self._output_inbox is not None)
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
        if self._own_attempt is not None:
            self._stop_own_calls(self._own_attempt, route.peers[CLIENT])
        for worker in workers - {route.peers[CLIENT]}:
            self._graph.links[worker].send(frames.CANCEL, route.key, attempt)
        self._graph.reactor.flush()
        if self.is_watched:
            self._graph.deployment.forget(attempt)

    def _stop_own_calls(self, attempt: Attempt, client: int) -> None:
        def on_done(_: object) -> None:
            self._graph.table.on_released(self, client)
            self._graph.client.perform()

        calls, self._own_calls, self._own_attempt, attempt.is_stopped = self._own_calls, (), None, True
        for each in calls:
            each.stop()
        if tasks := [each.task for each in calls if isinstance(each, SpreadCall)]:
            asyncio.gather(*tasks, return_exceptions=True).add_done_callback(on_done)

    def result(self) -> Any:
        graph, values = self._graph, self._values
        self._own_calls, self._own_attempt = (), None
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
        super().discard()
        self._values, self._collected, self._inputs, self._spares = {}, {}, [], {}
        if self._late_timer is not None:
            self._late_timer.cancel()
