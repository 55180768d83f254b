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
import functools
import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames
from aiodag.channels.channel import BROKEN_OFF, LinkInbox, LinkWriter, LocalWriter, ending_error
from aiodag.channels.failures import pack_failure, unreadable, unsendable
from aiodag.channels.link import Link
from aiodag.channels.values import Payload, size_of, unpack
from aiodag.compiler.placement import Placement
from aiodag.compiler.plan import CALLER, INPUT, Call, Program
from aiodag.graph.fields import Factory
from aiodag.graph.skipping import SKIP, first_not_skipped
from aiodag.worker.barriers import Arrivals, current_call
from aiodag.worker.ranks import Host
from aiodag.worker.runs import Run, Streams
from aiodag.worker.states import States
from aiodag.worker.steps import Outlet, Step, mark_last_uses
from aiodag.worker.tags import Tag

if TYPE_CHECKING:
    from aiodag.tensors.port import Port
    from aiodag.worker.scheduler import Scheduler

_MOST_REMEMBERED = 4096


class InstalledGraph:
    def __init__(
        self,
        number: int,
        program: Program,
        placement: Placement,
        host: Host,
        links: Mapping[int, Sequence[Link]],
        scheduler: Scheduler,
        port: Port | None,
    ) -> None:
        """`links` leads to the caller and to each replica of the actors that share an edge with this one, by place."""
        self.number = number
        self.program = program
        self.edges = {edge.number: edge for edge in program.edges}
        self.steps = [Step(call, self._method(call, host), scheduler.timesheet) for call in program.calls]
        for step in self.steps:
            if step.call.batching:
                step.batcher = scheduler.batcher_for(step, host.method(step.call.method))
        self.routes = placement.routes
        self.links_on = functools.lru_cache(1024)(functools.partial(_links_on, links, placement))
        self.only_links = self.links_on(0) if self.routes == 1 else None
        self.port = port
        self._inlets = port.inlets if port else {}
        ways = port.connect(self.links_on(0)) if port else {}
        self._host = host
        self.constants = {slot: value for call in program.calls for slot, value in call.constants.items()}
        self.states = States(scheduler.spawn)
        self.runs: dict[int, Run] = {}
        self.forgotten: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        """The latest requests to have passed, so that the reporter can tell them from those that have yet to come."""
        self.caller = links[CALLER][0]
        self.arrivals = Arrivals(number, self.caller)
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
                way = ways.get(edge.number)
                step, outlet = steps[edge.source], Outlet(edge, way.packer if way else self._packer, way)
                (step.stream_outlets if edge.stream else step.outlets).append(outlet)
                self._outlets[edge.number] = (step, outlet)
        self._readers = {outlet.receiver for _, outlet in self._outlets.values()} - {CALLER, program.place}
        mark_last_uses(self.steps)

    def _method(self, call: Call, host: Host) -> Callable[..., Any]:
        if call.is_choice:
            return first_not_skipped
        if (round := call.round) is None:
            return host.method(call.method)

        async def take_part(value: Any) -> Any:
            task = current_call.get()
            assert task is not None
            request = task.run.request
            with task.waiting_for(f"the other ranks of {round.operation}"):
                if round.operation == "barrier":
                    return value if await self.arrivals.wait(request, call.number, skips=value is SKIP) else SKIP
                assert self.port is not None
                return await self.port.take_part(call, request, value)

        return take_part

    def on_frame(self, link: Link, kind: int, request: int, edge: int, payload: Any) -> None:
        run = self.runs.get(request)
        if kind <= frames.END:
            if edge in self._inlets:
                handle = self._on_value if kind == frames.VALUE else self._on_stream
                deliver = functools.partial(handle, run or self._begin(request), kind, edge)
                self._inlets[edge].on_frame(kind, payload, deliver)
            elif kind == frames.VALUE:
                self._on_value(run or self._begin(request), kind, edge, payload)
            else:
                self._on_stream(run or self._begin(request), kind, edge, payload)
        elif kind == frames.TENSORS:
            self._inlets[edge].on_frame(kind, payload, None)
        elif kind == frames.TAG:
            self._on_tag(run or self._begin(request), payload)
        elif kind == frames.CANCEL:
            self._on_cancel(run or self._begin(request), link)
        elif kind == frames.TAKEN:
            step, outlet = self._outlets[edge]
            outlet.backlogs[link].remove(payload)
            self._relieve(step)
        elif kind == frames.DROP:
            self.states.drop(edge)
        elif kind == frames.PASS:
            self.arrivals.on_answer(edge, payload)
        elif kind == frames.COPIED and self.port is not None:
            self.port.on_receipt(edge, payload)
        elif run is not None and not run.aborted:
            writer = run.streams.writers[edge]
            if kind == frames.CREDIT:
                writer.refund(payload)
            else:
                writer.desert()

    def _begin(self, request: int) -> Run:
        run = self.runs[request] = Run(self, request)
        if self._stream_edges:
            run.streams = self._open_streams(run)
        return run

    def _on_tag(self, run: Run, payload: bytes) -> None:
        """It is passed on before any value is, so it comes first on every link, and never after the request's end."""
        if run.tag is None and not run.aborted:
            run.tag = Tag(*pickle.loads(payload))
            for place in self._readers:
                run.links[place].send(frames.TAG, self.number, run.request, 0, payload)

    def _open_streams(self, run: Run) -> Streams:
        streams = Streams()
        for edge in self._stream_edges:
            address = (self.number, run.request, edge.number)
            if edge.sender == edge.receiver:
                writer = streams.writers[edge.number] = LocalWriter()
                streams.inboxes[edge.number] = writer.inbox
            elif edge.sender == self.program.place:
                outlet = self._outlets[edge.number][1]
                streams.writers[edge.number] = LinkWriter(outlet.way or run.links[edge.receiver], address, outlet)
            else:
                streams.inboxes[edge.number] = LinkInbox().attach(run.links[edge.sender], address)
        for call in self.program.calls:
            read = call.maps or [whole.edge for whole in call.wholes]
            streams.readers[call.number] = [streams.inboxes[edge].reader() for edge in read]
        return streams

    def _on_value(self, run: Run, kind: int, number: int, payload: Payload) -> None:
        edge = self.edges[number]
        if type(payload) is list and edge.sender != CALLER:
            run.debts += ((number, size_of(payload)),)
        if not run.aborted:
            try:
                edge.store(unpack(payload), run.values)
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

    def _on_stream(self, run: Run, kind: int, number: int, payload: Any) -> None:
        if run.aborted:
            return
        inbox = run.streams.inboxes[number]
        assert isinstance(inbox, LinkInbox)
        if kind in (frames.ITEMS, frames.ITEM):
            try:
                inbox.receive(payload if kind == frames.ITEMS else [payload])
            except Exception as error:
                self._fail_to_unpack(run, self.edges[number].source, error)
            return  # BEGIN came first, and an item makes no other call ready.
        if kind == frames.BEGIN:
            inbox.on_begin()
        else:
            inbox.end(ending_error(payload))
            if payload != BROKEN_OFF:
                self.count_ending(run)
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
                self._scheduler.enqueue(run, step, first or step.call.is_choice)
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
            run.values[slot] = constant.make() if type(constant) is Factory else self._packer.copy(constant)
        for slot, factory in step.call.states.items():
            assert self.program.sequence_slot is not None
            owner = run.values[self.program.sequence_slot] or run.request
            run.values[slot] = self.states.get(owner, slot, functools.partial(self._host.make_state, factory))

    def emit(self, run: Run, step: Step, result: Any) -> None:
        """Pass on the result of a call that has ended. Raises if a part cannot be picked or packed."""
        if step.is_checked and not step.call.streams:
            step.check(result)
        for outlet in step.outlets:
            parts = outlet.pick(result)
            if outlet.by_reference:
                outlet.store(parts, run.values)
                run.arrived |= step.bit
                continue
            try:
                packed = outlet.packer.pack(parts)
            except Exception as error:
                raise unsendable(f"the result of {step.call.name}", parts, error) from error
            link = run.links[outlet.receiver]
            size = (outlet.way or link).send_value(frames.VALUE, self.number, run.request, outlet.number, packed)
            outlet.bytes += size
            if type(packed) is not bytes and link is not self.caller and not link.closed:
                outlet.backlogs[link].append(size)
                step.weigh_backlogs()
        if run.parked or run.cursor < len(self.steps):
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
                run.links[edge.sender].send(frames.TAKEN, self.number, 0, number, size)

    def _relieve(self, step: Step) -> None:
        step.weigh_backlogs()
        while step.held and not step.congested:
            if not (run := step.held.pop()).aborted:
                self._scheduler.enqueue(run, step, True)

    def fail(self, run: Run, error: BaseException, where: str) -> None:
        if not run.aborted:
            self._abort(run)
            self.caller.send(frames.FAILED, self.number, run.request, 0, pack_failure(error, where))
        self._scheduler.after_error()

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
            run.unheard = {each for each in run.links.values() if not each.closed}
            for peer in run.unheard - {self.caller}:
                peer.send(frames.CANCEL, self.number, run.request)
        run.unheard.discard(link)
        self.release_if_settled(run)

    def on_lost(self, link: Link) -> None:
        for step, outlet in self._outlets.values():
            if outlet.backlogs.pop(link, None):
                self._relieve(step)
        for run in list(self.runs.values()):
            if run.unheard and link in run.unheard:
                self._on_cancel(run, link)

    def release_if_settled(self, run: Run) -> None:
        if run.unheard is not None and not run.unheard and not run.running and run.request in self.runs:
            self._forget(run)
            self.caller.send(frames.RELEASED, self.number, run.request)

    def _forget(self, run: Run) -> None:
        self.forgotten.append(run.request)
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
        self.arrivals.close()
        if not self.runs:
            self.states.drop_all()
        for run in list(self.runs.values()):
            self._abort(run)
            run.unheard = set()
        for run in list(self.runs.values()):
            self.release_if_settled(run)


def _links_on(links: Mapping[int, Sequence[Link]], placement: Placement, route: int) -> dict[int, Link]:
    replicas = placement.replicas_on(route)
    return {place: each[0 if place == CALLER else replicas[place]] for place, each in links.items()}
