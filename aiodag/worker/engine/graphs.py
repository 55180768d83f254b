"""A loaded graph turns frames into events of its request table, and performs the table's actions."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Container
from typing import Any

from aiodag.clock import perf_counter
from aiodag.compiler.program import CLIENT, Edge, Program
from aiodag.graph.skipping import SKIP
from aiodag.protocol import frames
from aiodag.serialization.failures import pack_failure, unreadable
from aiodag.serialization.values import Payload, size_of, unpack
from aiodag.transport.link import Link
from aiodag.transport.streams import BROKEN_OFF, LinkInbox, LinkWriter, LocalWriter, ending_error
from aiodag.worker.engine.invoker import Invoker
from aiodag.worker.engine.runs import Run, Streams
from aiodag.worker.engine.scheduler import Resumption, Scheduler
from aiodag.worker.engine.states import States
from aiodag.worker.engine.table import ACTIVE, Action, WorkerTable


class LoadedGraph:
    def __init__(
        self, program: Program, call_timeout: float | None, scheduler: Scheduler, invoker: Invoker, live: Container[int]
    ) -> None:
        self.program = program
        self.call_timeout = call_timeout
        self.scheduler = scheduler
        self.invoker = invoker
        self.ops: list[Any] = []
        """The engine adds an op for each call, in the bind order."""
        self.table: WorkerTable[Run] = WorkerTable(program, self.ops, scheduler.queues, live, perf_counter)
        self.edges = {edge.number: edge for edge in program.edges}
        self.sent_bytes = {edge.number: 0 for edge in program.edges if edge.sender == program.place}
        self._receivers = list({self.edges[edge].receiver for edge in self.sent_bytes} & program.neighbours)
        self.resumption = Resumption(program.calls[0], program)
        self.constants = {slot: value for call in program.calls for slot, value in call.constants.items()}
        self.states = States(scheduler, call_timeout)
        self.handlers: dict[int, Callable[[Run, Link, int, int, Any], None]] = {
            frames.VALUE: self.on_value,
            frames.BEGIN: self._on_begin,
            frames.ITEMS: self._on_items,
            frames.END: self._on_end,
            frames.CONTEXT: self._on_context,
            frames.CANCEL: self._on_cancel,
            frames.CREDIT: self._on_credit,
            frames.CLOSE: self._on_close,
        }
        self.has_skipped = False
        """It is true once any call has been skipped here."""
        self._is_closed = False

    def on_value(self, run: Run, link: Link, number: int, _: int, payload: Any) -> None:
        edge, has_skips = self.edges[number], False
        if run.phase is ACTIVE:
            try:
                parts = unpack(payload)
                for index, slot in enumerate(edge.slots):
                    part = parts[index]
                    run.values[slot] = part
                    has_skips = has_skips or part is SKIP
            except Exception as error:
                self._fail_to_unpack(run, edge, error)
        # The client needs no credit, because `max_inflight` bounds what it sends.
        size = 0 if type(payload) is bytes or edge.sender == CLIENT else size_of(payload)
        self.table.on_value(run, edge, size, has_skips)
        if self.table.actions:
            self.perform()

    def _on_begin(self, run: Run, link: Link, edge: int, *_: object) -> None:
        if inbox := self._inbox(run, edge):
            inbox.on_begin()
            self.table.on_stream(run, has_ended=False)

    def _on_items(self, run: Run, link: Link, edge: int, _: int, payloads: list[Payload]) -> None:
        if inbox := self._inbox(run, edge):
            try:
                inbox.receive(payloads)
            except Exception as error:
                self._fail_to_unpack(run, self.edges[edge], error)

    def _on_end(self, run: Run, link: Link, edge: int, ending: int, _: object) -> None:
        if inbox := self._inbox(run, edge):
            inbox.end(ending_error(ending))
            self.table.on_stream(run, has_ended=ending != BROKEN_OFF)
            self.perform()

    def _on_context(self, run: Run, link: Link, _: int, group: int, payload: bytes) -> None:
        """It is passed on before any value is, so it comes first on every link, and never after the request's end."""
        if run.phase is ACTIVE and not (run.has_context or run.group):
            priority = 0
            if payload:
                run.has_context, (run.name, run.parent_span, priority) = True, pickle.loads(payload)
            self.table.on_priority(run, priority, group)
            for place in self._receivers:
                run.links[place].send(frames.CONTEXT, run.route.key, run.id, 0, group, payload)

    def _on_cancel(self, run: Run, link: Link, *_: object) -> None:
        self.table.on_cancel(run, link.peer)
        self.perform()

    def _on_credit(self, run: Run, link: Link, edge: int, amount: int, _: object) -> None:
        if run.phase is ACTIVE:
            self.streams_of(run).writers[edge].refund(amount)

    def _on_close(self, run: Run, link: Link, edge: int, *_: object) -> None:
        if run.phase is ACTIVE:
            self.streams_of(run).writers[edge].close_readers()

    def _inbox(self, run: Run, edge: int) -> LinkInbox | None:
        return self.streams_of(run).inboxes[edge] if run.phase is ACTIVE else None  # type: ignore[return-value]

    def streams_of(self, run: Run) -> Streams:
        """All of a request's channels are made at once, because every reader must exist before the first item."""
        if run.streams is not None:
            return run.streams
        streams = Streams()
        for edge in (each for each in self.program.edges if each.stream):
            address = (run.route.key, run.id, edge.number)
            if edge.sender == edge.receiver:
                writer = streams.writers[edge.number] = LocalWriter()
                streams.inboxes[edge.number] = writer.inbox
            elif edge.sender == self.program.place:
                streams.writers[edge.number] = LinkWriter(run.senders[edge.number], address, self.sent_bytes)
            else:
                streams.inboxes[edge.number] = LinkInbox().attach(run.links[edge.sender], address)
        for call in self.program.calls:
            read = call.maps or [whole.edge for whole in call.wholes]
            streams.readers[call.number] = [streams.inboxes[edge].reader() for edge in read]
        run.streams = streams
        return streams

    def _fail_to_unpack(self, run: Run, edge: Edge, cause: Exception) -> None:
        name = self.program.source_names[edge.source]
        self.fail(run, unreadable(name, cause), name)

    def fail(self, run: Run, error: BaseException, where: str, follows_items: bool = False) -> None:
        """A request whose error `follows_items` goes on here, until the client has had those items and cancels it."""
        if run.phase is ACTIVE:
            failure = pack_failure(error, where)
            run.links[CLIENT].send(frames.FAILED, run.route.key, run.id, 0, follows_items, failure)
            if not follows_items:
                self.table.abort(run)
                self.perform()
        if isinstance(error, Exception):
            self.scheduler.after_error()

    def perform(self) -> None:
        actions = self.table.actions
        while actions:
            action, run, details = actions.popleft()
            if action is Action.SEND:
                place, kind, edge, amount = details
                run.links[place].send(kind, run.route.key, 0 if kind == frames.CREDIT else run.id, edge, amount)
            elif action is Action.ABORT:
                run.values.clear()
                for cancel in run.cancellers:
                    cancel()
                if run.streams is not None:
                    run.streams.cancel_reads()
            else:
                if run.streams is not None:
                    run.streams.close()
                self.states.drop(run.id)
        if self._is_closed and not self.table.requests:
            self.states.drop_all()

    def close(self) -> None:
        """Cancels what is left. The sequences' states are dropped once its calls have ended."""
        self._is_closed = True
        self.table.close()
        self.perform()
