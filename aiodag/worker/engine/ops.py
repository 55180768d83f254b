"""An op runs one call of a graph, for any request. The compiler chooses its kind.

Every op starts a call with `begin` and ends it with `finish`. Those two tell the request table, keep the metrics, and
pass the result or the error on.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Final

from mypy_extensions import mypyc_attr

from aiodag.clock import perf_counter
from aiodag.compiler.program import CLIENT, Call, Edge, OpKind, fill
from aiodag.errors import NodeError
from aiodag.graph.fields import Factory
from aiodag.graph.functions import Kind
from aiodag.graph.skipping import SKIP
from aiodag.logs import request_id
from aiodag.observability.timeline import wall_clock_lead
from aiodag.protocol import frames, messages
from aiodag.scheduling import priority
from aiodag.serialization.failures import unsendable
from aiodag.serialization.values import Large, is_immutable
from aiodag.transport import handover
from aiodag.worker.engine.activity import Activity, Label
from aiodag.worker.engine.graphs import LoadedGraph
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.scheduler import HEARTBEAT_SECONDS
from aiodag.worker.engine.table import ACTIVE, Step

_QUICK_SECONDS: Final = 50e-6


class OutgoingEdge:
    def __init__(self, edge: Edge) -> None:
        self.edge = edge
        self.number = edge.number
        self.pick: Callable[[Any], Any] | None = None if edge.paths == ((),) else edge.picker()
        """It picks the parts that the edge carries. It is None for the whole value, which saves a call."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Op(Step):
    def __init__(self, call: Call, graph: LoadedGraph, method: Callable[..., Any]) -> None:
        super().__init__(call, graph.program)
        self.graph = graph
        self.table = graph.table
        self.scheduler = graph.scheduler
        self.reactor = graph.scheduler.reactor
        self.tracker = graph.scheduler.tracker
        self.label = Label(call.name, graph.call_timeout, call.kind in (Kind.DEF, Kind.GENERATOR), call.number)
        self.method = method
        self.invoke = _make_invoke(call, _as_arguments if call.batching else method)
        """It calls the method with a request's values. For a batched method, it only gives the arguments."""
        self.outputs = [OutgoingEdge(edge) for edge in self.edges if not edge.stream]
        self.item_outputs = [OutgoingEdge(edge) for edge in self.edges if edge.stream]
        self.fresh_constants = {slot: each for slot, each in call.constants.items() if not is_immutable(each)}
        """A method could change these constants, so each request needs its own copies."""
        self.needs_preparing = bool(self.fresh_constants or call.states)
        self.hints = [hint for hint in call.hints if hint.checks]
        self.is_checked = bool(self.hints or call.returns)
        self.last_uses = _last_uses(call, graph.program.calls)
        self.skipped_by = call.skipped_by
        self.flushes_first = call.op is OpKind.DEF
        """A `def`'s result may leave before its values are freed. Tasks that end in one turn share a write instead."""
        self.calls = self.errors = self.batches = 0
        self.seconds = self.wait_seconds = 0.0

    def begin(self, run: Run) -> Activity | None:
        """Gives None if the call must not start now. Otherwise `finish` must follow."""
        ready_at, reactor = run.ready_at, self.reactor
        if not self.table.start(run, self):
            return None
        if self.table.actions:
            self.graph.perform()
        if not reactor.is_awake:
            reactor.wake()
        if reactor.unflushed and not (self.is_quick and reactor.has_flush_timer):
            self.flush_before_method()
        if run.has_context:
            request_id.set(run.name)
            priority.set(run.priority)
        now = perf_counter()
        self.tracker.activities.add(activity := Activity(self.label, now, run, now, ready_at))
        return activity

    def turn_for(self, run: Run) -> asyncio.Future[None] | None:
        """A task calls this before user code. If other requests may have to go first, it must await what this gives."""
        self.scheduler.check_links(self.is_quick)
        if run.priority <= self.scheduler.queues.most_urgent and not (run.group and self.blocks_loop):
            return None
        turn: asyncio.Future[None] = self.reactor.loop.create_future()
        self.scheduler.queues.add(self.graph.resumption, turn, run.priority, run.group, first=False)
        self.reactor.wake()
        return turn

    def flush_before_method(self) -> None:
        """Results share a write with those of quick calls, but do not wait behind a slow one."""
        if self.is_quick:
            self.reactor.set_flush_timer()
        else:
            self.reactor.flush()

    def record(self, run: Run, started: float) -> float:
        """The method has just returned, raised or given an item. This gives the time."""
        seconds = perf_counter() - started
        self.seconds += seconds
        self.is_quick = seconds < _QUICK_SECONDS
        if seconds > HEARTBEAT_SECONDS or self.tracker.slices is not None:
            self.scheduler.note_time(self.call.name, [run], started, started + seconds)
        return started + seconds

    def finish(
        self, run: Run, activity: Activity, error: BaseException | None = None, batch: int | None = None
    ) -> None:
        """Without an error, it takes the result from the activity."""
        failure = None if error is None else self.on_error(run, error)
        if error is None and run.phase is ACTIVE:
            queues = self.scheduler.queues
            try:
                if (large := self._send_small(run, activity.result)) is not None:
                    self._send_large(run, activity, large)
                elif self.flushes_first and run.parent_span is None and not (queues.ready or queues.prioritized.size):
                    # The receiver need not wait while the values are freed. A traced result does wait, so that its
                    # span is reported before the request can end.
                    self.reactor.flush()
            except BaseException as late_error:
                failure = self.on_error(run, late_error)
        self._drop_values(run, activity)
        self.tracker.activities.remove(activity)
        if run.has_context:
            self._end_context(run, activity, failure, batch)
        self.table.finish(run, self if error is None and run.phase is ACTIVE else None)
        if self.table.actions:
            self.graph.perform()
        if not self.reactor.is_awake:
            self.reactor.wake()

    def _send_small(self, run: Run, result: Any) -> list[tuple[OutgoingEdge, Large]] | None:
        """Passes the result on along each edge, except where it is large. Gives it packed for those edges."""
        if self.is_checked and not self.call.streams:
            self.check(result)
        large: list[tuple[OutgoingEdge, Large]] | None = None
        for output in self.outputs:
            parts: Any = (result,) if output.pick is None else output.pick(result)
            if (sender := run.senders.get(output.number)) is None:
                output.edge.store(parts, run.values)
                continue
            try:
                packed = sender.packer.pack(parts)
            except Exception as cause:
                raise unsendable(f"the result of {self.call.name}", parts, cause) from cause
            if isinstance(packed, Large):
                large = large or []
                large.append((output, packed))
            else:
                size = sender.send(frames.VALUE, run.route.key, run.id, output.number, 0, packed)
                self.graph.sent_bytes[output.number] += size
        return large

    def _send_large(self, run: Run, activity: Activity, large: list[tuple[OutgoingEdge, Large]]) -> None:
        shared, values = self.reactor.shared_memory, [packed for _, packed in large]
        try:
            if handover.claim(shared, values, [activity.result, *self._arguments_of(run, activity)]):
                self._drop_values(run, activity)
            elif handover.may_free_a_slab(shared, values, self._arguments_of(run, activity)):
                shared.collect_spares()
                self._drop_values(run, activity, keeps_result=True)
            for output, packed in large:
                size = run.senders[output.number].send(frames.VALUE, run.route.key, run.id, output.number, 0, packed)
                self.graph.sent_bytes[output.number] += size
                if output.edge.receiver != CLIENT:
                    self.table.on_sent(run, output.edge, size)
        finally:
            shared.free_spares()

    def _arguments_of(self, run: Run, activity: Activity) -> list[Any]:
        return [activity.arguments, *[run.values.get(slot) for slot in self.last_uses]]

    def _drop_values(self, run: Run, activity: Activity, keeps_result: bool = False) -> None:
        if not keeps_result:
            activity.result = None
        if activity.arguments is not None:
            activity.arguments.clear()
        for slot in self.last_uses:
            run.values.pop(slot, None)

    def on_error(self, run: Run, error: BaseException) -> str | None:
        """Gives the name of the exception's type, unless the request had failed or been cancelled already."""
        is_first = run.phase is ACTIVE
        self.errors += is_first
        self.is_quick = False
        # An error on the way to the output stream follows the items before it, as it would in one process.
        self.graph.fail(run, error, self.call.name, follows_items=self.call.number in self.graph.program.feeders)
        return type(error).__name__ if is_first else None

    def _end_context(self, run: Run, activity: Activity, failure: str | None, batch: int | None) -> None:
        request_id.set(None)
        priority.set(0)
        if run.parent_span is not None and (started := activity.started):
            lead = wall_clock_lead()
            times = int((started + lead) * 1e9), int((perf_counter() + lead) * 1e9), started - activity.ready_at
            self.scheduler.control.tell(messages.Span(run.parent_span, self.call.name, *times, batch, failure))

    def is_skipped(self, request: Run) -> bool:
        return not self.call.maps and self.has_skip(request.values)

    def has_skip(self, values: dict[int, Any]) -> bool:
        for slot in self.skipped_by:  # noqa: SIM110 (`any` is slower)
            if values[slot] is SKIP:
                return True
        return False

    def skip(self, run: Run) -> None:
        if activity := self.begin(run):
            self.graph.has_skipped = True
            activity.started = 0.0  # It gets no span.
            for reader in self.graph.streams_of(run).readers[self.call.number] if self.call.wholes else ():
                reader.leave()
            activity.result = SKIP
            self.finish(run, activity)

    def prepare(self, run: Run) -> None:
        """Fills the slots that hold states and copies of constants. This may run user code."""
        graph = self.graph
        for slot, constant in self.fresh_constants.items():
            run.values[slot] = constant.make() if type(constant) is Factory else self.reactor.packer.copy(constant)
        for slot, factory in self.call.states.items():
            assert graph.program.sequence_slot is not None
            owner = run.values[graph.program.sequence_slot] or run.id
            run.values[slot] = graph.states.get(owner, slot, functools.partial(graph.invoker.make_state, factory))

    def check(self, value: Any) -> None:
        if (count := self.call.returns) and value is not SKIP:
            if not isinstance(value, tuple | list):
                raise NodeError(f"{self.call.name} has num_returns={count}, but returned {type(value).__name__}")
            if len(value) != count:
                raise NodeError(f"{self.call.name} has num_returns={count}, but returned {len(value)} values")
        for hint in self.hints:
            if mismatch := hint.mismatch(value):
                raise NodeError(f"{self.call.name} gave {mismatch}")


class DefOp(Op):
    """A `def` runs on the thread that read its input, because a hop to another would double the latency."""

    def run(self, run: Run) -> None:
        values, invoke = run.values, self.invoke
        for slot in self.skipped_by:
            if values.get(slot) is SKIP:
                self.skip(run)
                return
        if (activity := self.begin(run)) is None:
            return
        self.calls += 1
        self.wait_seconds += activity.started - activity.ready_at
        try:
            try:
                if self.needs_preparing:
                    self.prepare(run)
                activity.result = invoke(values)
            finally:
                self.record(run, activity.started)
        except BaseException as error:
            self.finish(run, activity, error)
        else:
            self.finish(run, activity)


def cancel_other(task: asyncio.Task[Any] | None) -> None:
    """A task that finds the cancellation itself stops by itself, with its clean-up undisturbed."""
    if task is not None and task is not asyncio.current_task():
        task.cancel()


def _as_arguments(*args: Any, **kwargs: Any) -> Any:
    return args, kwargs


def _make_invoke(call: Call, method: Callable[..., Any]) -> Callable[[dict[int, Any]], Any]:
    args, kwargs = call.args, call.kwargs
    if not all(isinstance(template, int) for template in (*args, *kwargs.values())):
        return lambda values: method(
            *[fill(template, values) for template in args],
            **{keyword: fill(template, values) for keyword, template in kwargs.items()},
        )
    slots: tuple[Any, ...] = args
    if kwargs or not args:
        keywords: tuple[tuple[str, Any], ...] = tuple(kwargs.items())

        def invoke(values: dict[int, Any]) -> Any:
            named = {}
            for keyword, slot in keywords:
                named[keyword] = values[slot]
            return method(*map(values.__getitem__, slots), **named)

        return invoke
    pick = itemgetter(*slots)
    return (lambda values: method(*pick(values))) if args[1:] else lambda values: method(pick(values))


def _last_uses(call: Call, calls: tuple[Call, ...]) -> tuple[int, ...]:
    """Gives the slots that no later call reads, so that their values can be dropped early, or handed on."""
    # A call over a stream may start out of turn, so what it reads stays until the request ends.
    needed = [each.slots for each in calls if each.number > call.number or each.maps]
    return tuple(call.slots.difference(*needed))
