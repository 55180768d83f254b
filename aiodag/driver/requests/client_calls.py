"""Runs the calls whose place is the client, for one attempt. To the workers they look like those of any neighbour.

Invariants:
- Each call, and each edge that leads to one, is one of the attempt's endings.
- Once the attempt has been stopped, nothing more is sent. So nothing follows the client's CANCEL.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import CLIENT, INPUT, Call
from aiodag.driver.requests.live import LiveInput, Sink
from aiodag.driver.requests.phases import FAILING
from aiodag.errors import InvalidInputError
from aiodag.protocol import frames
from aiodag.serialization.failures import summarize, unreadable, unsendable
from aiodag.serialization.reloading import pinned_modules
from aiodag.serialization.values import Packed, size_of, unpack
from aiodag.transport.streams import BROKEN_OFF, FINISHED, LinkInbox, LinkWriter, ending_error


class Attempt:
    """It holds the channels of the client's calls. It is also the link from the client to itself."""

    def __init__(self, request: Any, graph: Any, values: dict[int, Any]) -> None:
        """`request` is a GraphRequest, and `graph` its context. `values` are those that come from its inputs."""
        self.request, self.graph, self.packer = request, graph, graph.reactor.packer
        self.plan: GraphPlan = graph.plan
        self.values = values.copy()
        self.ended_sources: dict[int, set[int]] = {}
        """Each call has the sources here whose values have reached it."""
        self.changed = asyncio.Event()
        self.is_stopped = False
        self.writers: dict[int, LinkWriter] = {}
        self.inboxes: dict[int, LinkInbox] = {}
        for edge in self.plan.edges:
            address = (request.route.key, request.attempt, edge.number)
            if edge.stream and edge.sender == CLIENT:
                self.writers[edge.number] = LinkWriter(self.link_to(edge.receiver), address, graph.sent_bytes)
            if edge.stream and edge.reader:
                self.inboxes[edge.number] = LinkInbox().attach(self.link_to(edge.sender), address)
            if edge.reader:
                self.ended_sources[edge.reader] = {INPUT}

    def link_to(self, place: int) -> Any:
        return self if place == CLIENT else self.graph.links[self.request.route.peers[place]]

    @property
    def is_running(self) -> bool:
        return not self.is_stopped and self.request.phase <= FAILING

    def send(self, kind: int, route: bytes, request: int, edge: int = 0, amount: int = 0, packed: Packed = b"") -> int:
        payload = packed if isinstance(packed, bytes) else packed.parts()
        if self.is_running:
            token = pinned_modules.set(self.graph.client.modules)
            try:
                self.request.on_frame(kind, edge, amount, [payload] if kind == frames.ITEMS else payload)
            finally:
                pinned_modules.reset(token)
            self.graph.client.perform()
        return size_of(payload)

    def send_item(self, address: Any, packed: Packed) -> int:
        return self.send(frames.ITEMS, address[0], address[1], address[2], 0, packed)

    def take_frame(self, kind: int, number: int, amount: int, payload: Any) -> bool:
        """Gives False if the frame is about the request's outputs, and not about these calls."""
        if kind == frames.CREDIT:
            self.writers[number].refund(amount)
        elif kind == frames.CLOSE:
            self.writers[number].close_readers()
        elif kind <= frames.END and (edge := self.plan.edges[number]).reader:
            try:
                self._receive(kind, number, amount, payload)
            except Exception as error:
                self.graph.table.fail(self.request, unreadable(self.plan.source_name(edge.source), error))
        else:
            return False
        return True

    def _receive(self, kind: int, number: int, ending: int, payload: Any) -> None:
        if kind == frames.BEGIN:
            self.inboxes[number].on_begin()
        elif kind == frames.ITEMS:
            self.request.items += len(payload)
            self.inboxes[number].receive(payload)
        elif kind == frames.END:
            self.inboxes[number].end(ending_error(ending))
            if ending != BROKEN_OFF:
                self.graph.table.on_ending(self.request)
        else:
            edge = self.plan.edges[number]
            edge.store(unpack(payload), self.values)
            self.ended_sources[edge.reader].add(edge.source)
            self.changed.set()
            self.graph.table.on_ending(self.request)


class Producer:
    """This is the sending side of a call in the client."""

    def __init__(self, attempt: Attempt, call: Call, on_unread: Callable[[], None]) -> None:
        """`on_unread` is called once all its readers have left."""
        self.attempt = attempt
        self.call = call
        self.has_ended = self.is_broken_off = False
        self._edges = [edge for edge in attempt.plan.edges if edge.source == call.number]
        self._outputs = [(attempt.writers[edge.number], edge.picker()) for edge in self._edges if edge.stream]
        self._on_unread = on_unread
        for writer, _ in self._outputs:
            writer.on_readers_closed = self._on_readers_closed

    def begin(self) -> None:
        for writer, _ in self._outputs:
            writer.begin()

    def _on_readers_closed(self) -> None:
        if not self.has_ended and all(writer.has_no_readers for writer, _ in self._outputs):
            self._on_unread()

    def put(self, item: Any) -> bool:
        """Gives True if a reader has no room for another."""
        packed, is_full = [self._pack(item, pick) for _, pick in self._outputs], False
        for (writer, _), each in zip(self._outputs, packed, strict=True):
            is_full |= self.attempt.is_running and writer.put(each)
        return is_full

    def _pack(self, item: Any, pick: Callable[[Any], Any]) -> Packed:
        parts = self.pick_parts(item, pick)
        try:
            return self.attempt.packer.pack(parts)  # type: ignore[no-any-return]
        except Exception as error:
            raise unsendable(f"an item of {self.call.name}", parts, error) from error

    def pick_parts(self, item: Any, pick: Callable[[Any], Any]) -> Any:
        return pick(item)

    async def wait_for_room(self) -> None:
        for writer, _ in self._outputs:
            await writer.wait_for_room()

    def end_stream(self, ending: int) -> None:
        attempt, self.has_ended, self.is_broken_off = self.attempt, True, ending == BROKEN_OFF
        for writer, _ in self._outputs:
            writer.on_readers_closed = None
            if attempt.is_running:
                writer.end(ending)

    def fail(self, error: Exception) -> None:
        """As on an actor, an error on the way to the output stream follows the items before it."""
        if self.attempt.is_running:
            self.attempt.request.on_error(error, self.call.number in self.attempt.plan.feeders)
            self.attempt.graph.client.perform()
        self.end_stream(BROKEN_OFF)

    def finish(self) -> None:
        """The call has ended, which those that were bound `after` it wait for."""
        attempt, request = self.attempt, self.attempt.request
        for edge in self._edges:
            if attempt.is_running and not (edge.stream or self.is_broken_off):
                link = attempt.link_to(edge.receiver)
                link.send(frames.VALUE, request.route.key, request.attempt, edge.number, 0, attempt.packer.pack(()))
        if attempt.is_running and not self.is_broken_off:
            attempt.graph.table.on_ending(request)
            attempt.graph.client.perform()


class LiveCall(Producer, Sink):
    def __init__(self, attempt: Attempt, call: Call, source: LiveInput) -> None:
        super().__init__(attempt, call, self._stop_reading)
        self._source = source
        self._hints = [hint for hint in call.hints if hint.checks]

    def start(self) -> None:
        self.begin()
        self._source.attach(self)

    def stop(self) -> None:
        """The request's failure closes the iterable. If it is retried instead, the next attempt goes on reading."""
        self._source.detach()

    def _stop_reading(self) -> None:
        self.end(None)
        self._source.close()

    def put(self, item: Any) -> bool:
        request = self.attempt.request
        request.items += 1
        if request.retries:
            self.attempt.graph.table.on_delivery(request)
        for hint in self._hints:
            if mismatch := self.pick_parts(item, hint.mismatch):
                raise InvalidInputError(f"an item of {self.call.name} holds {mismatch}")
        return super().put(item)

    def pick_parts(self, item: Any, pick: Callable[[Any], Any]) -> Any:
        try:
            return pick(item)
        except Exception as error:
            raise InvalidInputError(f"an item of {self.call.name} lacks a part: {summarize(error)}") from error

    def end(self, error: Exception | None) -> None:
        self.attempt.graph.table.on_delivery(self.attempt.request)
        self.end_stream(FINISHED) if error is None else self.fail(error)

    def on_closed(self) -> None:
        self.finish()
