"""One graph on one actor: frames in, ready calls and frames out. It calls no method itself.

Invariants:
- The first frame about a request makes its Run, on whichever link that comes.
- A request that succeeds is forgotten once its calls and incoming streams have ended. Every frame that
  could make a Run has arrived by then.
- A request that fails or is cancelled is forgotten once CANCEL has come from the caller and from every peer,
  and its tasks have ended. Links keep order, so nothing follows a CANCEL. Only then does RELEASED go out.
- A large value counts against its sender only while the call that reads it is ready and waits for the actor.
  Such waits lead only to calls later in the bind order, so they cannot form a cycle.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames
from aiodag.channels.channel import LinkInbox, LinkWriter, LocalWriter
from aiodag.channels.failures import pack_failure, unreadable, unsendable
from aiodag.channels.link import Link
from aiodag.channels.values import Payload, size_of, unpack
from aiodag.compiler.plan import CALLER, INPUT, Program
from aiodag.worker.runs import Run, Streams
from aiodag.worker.states import States
from aiodag.worker.steps import Outlet, Step, mark_last_uses

if TYPE_CHECKING:
    from aiodag.worker.scheduler import Scheduler


class InstalledGraph:
    def __init__(
        self, number: int, program: Program, instance: object, links: Mapping[int, Link], scheduler: Scheduler
    ) -> None:
        """`links` leads to the caller and to each actor that shares an edge with this one, by place."""
        self.number = number
        self.program = program
        self.edges = {edge.number: edge for edge in program.edges}
        self.steps = [Step(call, getattr(instance, call.method)) for call in program.calls]
        self.constants = {slot: value for call in program.calls for slot, value in call.constants.items()}
        self.states = States(scheduler.spawn)
        self.runs: dict[int, Run] = {}
        self.caller = links[CALLER]
        self._links = links
        self._scheduler = scheduler
        self._packer = scheduler.hub.packer
        self._stream_edges = [edge for edge in program.edges if edge.stream]
        self.endings = len(self.steps) + sum(edge.sender != program.place for edge in self._stream_edges)
        self._line: deque[Run] = deque()
        """With `ordered`, requests in admission order. Only the first may start calls."""
        self._uninstalled = False
        self._outlets: dict[int, tuple[Step, Outlet]] = {}
        steps = {step.call.number: step for step in self.steps}
        for edge in program.edges:
            if edge.sender == program.place:
                step, outlet = steps[edge.source], Outlet(edge, links.get(edge.receiver))
                (step.stream_outlets if edge.stream else step.outlets).append(outlet)
                self._outlets[edge.number] = (step, outlet)
        mark_last_uses(self.steps)

    def on_frame(self, link: Link, kind: int, request: int, edge: int, payload: Any) -> None:
        run = self.runs.get(request)
        if kind == frames.VALUE:
            self._on_value(run or self._begin(request), edge, payload)
        elif kind <= frames.END:
            self._on_stream(run or self._begin(request), kind, edge, payload)
        elif kind == frames.CANCEL:
            self._on_cancel(run or self._begin(request), link)
        elif kind == frames.TAKEN:
            self._on_taken(edge, payload)
        elif kind == frames.DROP:
            self.states.drop(edge)
        elif run is not None and not run.aborted:
            writer = run.streams.writers[edge]
            if kind == frames.CREDIT:
                writer.refund(payload)
            else:
                writer.desert()

    def _begin(self, request: int) -> Run:
        run = self.runs[request] = Run(self, request)
        if self._stream_edges:
            run.streams = self._open_streams(request)
        return run

    def _open_streams(self, request: int) -> Streams:
        streams = Streams()
        for edge in self._stream_edges:
            address = (self.number, request, edge.number)
            if edge.sender == edge.receiver:
                writer = streams.writers[edge.number] = LocalWriter()
                streams.inboxes[edge.number] = writer.inbox
            elif edge.sender == self.program.place:
                streams.writers[edge.number] = LinkWriter(self._links[edge.receiver], address, self._packer)
            else:
                streams.inboxes[edge.number] = LinkInbox(self._links[edge.sender], address)
        for call in self.program.calls:
            read = call.maps or [whole.edge for whole in call.wholes]
            streams.readers[call.number] = [streams.inboxes[edge].reader() for edge in read]
        return streams

    def _on_value(self, run: Run, number: int, payload: Payload) -> None:
        edge = self.edges[number]
        if type(payload) is list and edge.sender != CALLER:
            run.debts += ((number, size_of(payload)),)
        if not run.aborted:
            try:
                run.values.update(zip(edge.slots, unpack(payload)))  # noqa: B905 (the check costs a keyword call)
            except Exception as error:
                self._fail_to_unpack(run, edge.source, error)
            else:
                if self.program.ordered and edge.source == INPUT:
                    self._line.append(run)
                    self._call_next_in_line()
                else:
                    run.arrived |= 1 << edge.source
                    self.advance(run)
        if run.debts:
            self.pay_debts(run)

    def _on_stream(self, run: Run, kind: int, number: int, payload: Payload) -> None:
        if run.aborted:
            return
        inbox = run.streams.inboxes[number]
        assert isinstance(inbox, LinkInbox)
        if kind == frames.BEGIN:
            inbox.on_begin()
        elif kind == frames.END:
            inbox.end()
            self.count_ending(run)
        else:
            try:
                inbox.receive(payload)
            except Exception as error:
                self._fail_to_unpack(run, self.edges[number].source, error)
        if not run.aborted:
            self.advance(run)

    def _fail_to_unpack(self, run: Run, source: int, cause: Exception) -> None:
        name = self.program.source_names[source]
        self.fail(run, unreadable(name, cause), name)

    def advance(self, run: Run, *, first: bool = False) -> None:
        """Hand the scheduler whatever of `run` can start. `first` puts it ahead of other requests."""
        if run.parked:
            parked, run.parked = run.parked, ()
            for step in parked:
                self._start_or_park(run, step)
        while not run.queued and run.cursor < len(self.steps):
            step = self.steps[run.cursor]
            if run.arrived & step.needs == step.needs:
                run.queued = True
                self._scheduler.enqueue(run, first)
            elif step.maps:
                run.cursor += 1
                run.parked += (step,)
            else:
                return

    def _start_or_park(self, run: Run, step: Step) -> None:
        if run.arrived & step.needs == step.needs:
            self._scheduler.launch(run, step, in_turn=False)
        else:
            run.parked += (step,)

    def prepare(self, run: Run, step: Step) -> None:
        """Fill the slots that hold states and copies of constants. This may run users' code."""
        for slot, constant in step.fresh_constants.items():
            run.values[slot] = self._packer.copy(constant)
        for slot, factory in step.call.states.items():
            assert self.program.sequence_slot is not None
            owner = run.values[self.program.sequence_slot] or run.request
            run.values[slot] = self.states.get(owner, slot, factory)

    def emit(self, run: Run, step: Step, result: Any) -> None:
        """Pass on the result of a call that has ended. Raises if a part cannot be picked or packed."""
        for outlet in step.outlets:
            parts = outlet.pick(result)
            if outlet.link is None:
                run.values.update(zip(outlet.slots, parts))  # noqa: B905
                run.arrived |= step.bit
                continue
            try:
                packed = self._packer.pack(parts)
            except Exception as error:
                raise unsendable(f"the result of {step.call.name}", parts, error) from error
            size = outlet.link.send_value(frames.VALUE, self.number, run.request, outlet.number, packed)
            if size and type(packed) is not bytes and outlet.link is not self.caller:
                step.change_backlog(outlet, size)
        self.advance(run, first=True)
        self.count_ending(run)

    def count_ending(self, run: Run) -> None:
        run.unfinished -= 1
        if not run.unfinished:
            self._forget(run)
            if self.program.reports:
                self.caller.send(frames.DONE, self.number, run.request)

    def pay_debts(self, run: Run) -> None:
        waiting = self.steps[run.cursor].needs if run.queued and not run.aborted else 0
        debts, run.debts = run.debts, ()
        for number, size in debts:
            edge = self.edges[number]
            if waiting >> edge.source & 1:
                run.debts += ((number, size),)
            else:
                self._links[edge.sender].send(frames.TAKEN, self.number, 0, number, size)

    def _on_taken(self, number: int, size: int) -> None:
        step, outlet = self._outlets[number]
        step.change_backlog(outlet, -size)
        while step.held and not step.congested:
            self._scheduler.enqueue(step.held.pop(), True)

    def fail(self, run: Run, error: BaseException, where: str) -> None:
        if not run.aborted:
            self._abort(run)
            self.caller.send(frames.FAILED, self.number, run.request, 0, pack_failure(error, where))

    def _abort(self, run: Run) -> None:
        if not run.aborted:
            run.aborted = True
            run.values.clear()
            self.pay_debts(run)
            for task in run.tasks:
                # A task that finds the cancellation itself stops by itself, with its clean-up undisturbed.
                if task is not asyncio.current_task():
                    task.cancel()

    def _on_cancel(self, run: Run, link: Link) -> None:
        self._abort(run)
        if run.unheard is None:
            run.unheard = {each for each in self._links.values() if not each.closed}
            for peer in run.unheard - {self.caller}:
                peer.send(frames.CANCEL, self.number, run.request)
        run.unheard.discard(link)
        self.release_if_settled(run)

    def on_lost(self, link: Link) -> None:
        for run in list(self.runs.values()):
            if run.unheard and link in run.unheard:
                self._on_cancel(run, link)

    def release_if_settled(self, run: Run) -> None:
        if run.unheard is not None and not run.unheard and not run.running:
            self._forget(run)
            self.caller.send(frames.RELEASED, self.number, run.request)

    def _forget(self, run: Run) -> None:
        del self.runs[run.request]
        if self._stream_edges:
            run.streams.close()
        if self.program.sequence_slot is not None:
            self.states.drop(run.request)
        if self._line and run in self._line:
            self._line.remove(run)
            self._call_next_in_line()
        if self._uninstalled and not self.runs:
            self.states.drop_all()

    def _call_next_in_line(self) -> None:
        if self._line and not (run := self._line[0]).aborted:
            run.arrived |= 1 << INPUT
            self.advance(run)

    def uninstall(self) -> None:
        """Cancel what is left, without waiting to hear from anyone, and then drop every state."""
        self._uninstalled = True
        if not self.runs:
            self.states.drop_all()
        for run in list(self.runs.values()):
            self._abort(run)
            run.unheard = set()
        for run in list(self.runs.values()):
            self.release_if_settled(run)
