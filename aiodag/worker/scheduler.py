"""Starts an actor's calls, and keeps its links served while methods hold the loop."""

from __future__ import annotations

import asyncio
import contextvars
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterator
from time import perf_counter
from typing import Any

from aiodag.channels.hub import Hub
from aiodag.graph.skipping import SKIP
from aiodag.worker.batches import Batcher, Entry
from aiodag.worker.figures import Timed, Timesheet
from aiodag.worker.runs import Run
from aiodag.worker.steps import Step
from aiodag.worker.tags import named_after, report_span
from aiodag.worker.tasks import CallTask

_TURN_SECONDS = 1e-3
"""How long calls may follow each other before tasks and timers get a turn of the loop."""
_CHECK_SECONDS = 100e-6
"""How stale the actor's view of its links may be when it starts a method."""
_QUICK_CHECK_SECONDS = 400e-6
"""The same, for one that is known to be quick. A look costs as much as several such calls, and splits their writes."""


class Scheduler:
    def __init__(self, hub: Hub, after_error: Callable[[], None]) -> None:
        """`after_error` is called once a request's failure has been sent. It may end the process."""
        self.hub = hub
        self.after_error = after_error
        self.timesheet = Timesheet()
        self.ready: deque[Run] = deque()
        self.due: deque[Batcher] = deque()
        self._batchers: weakref.WeakValueDictionary[Hashable, Batcher] = weakref.WeakValueDictionary()
        self.tasks: set[asyncio.Task[None]] = set()
        self._context = contextvars.Context()
        # For the reporter: what is open now, and since when.
        self.calling: tuple[Run, Step, float] | None = None
        self.calls: set[CallTask] = set()
        self.batches: dict[Batcher, tuple[list[Entry], float]] = {}

    def adopt_context(self) -> None:
        """Let methods see the context variables that are set now, by the constructor."""
        self._context = contextvars.copy_context()

    def open_calls(self) -> Iterator[tuple[Run, Step, float | str]]:
        """From any thread: each with when its method started, or with what else it waits for."""
        for task in self.calls.copy():
            yield task.describe()
        for batch, since in self.batches.copy().values():
            yield from ((entry.run, entry.step, since) for entry in batch)
        if calling := self.calling:
            yield calling

    def batcher_for(self, step: Step, method: Callable[..., Any]) -> Batcher:
        call = step.call
        form = (call.method, len(call.args), frozenset(call.kwargs))
        return self._batchers.setdefault(form, Batcher(self, step, method))

    def enqueue(self, run: Run, step: Step, first: bool) -> None:
        """`step` is the call whose turn it is, and has all its arguments."""
        run.ready_at = perf_counter()
        if step.skipped_by and not step.maps and step.is_skipped(run.values):
            run.skips = first = True
        elif step.batcher is not None and not step.maps:
            step.batcher.add(Entry(run, step))
            return
        if first:
            self.ready.appendleft(run)
        else:
            self.ready.append(run)
        if not self.hub.awake:
            self.hub.wake()

    def run_ready(self) -> None:
        self._context.run(self._run_ready)

    def _run_ready(self) -> None:
        ready = self.ready
        now = began = self.timesheet.busy_since = perf_counter()
        give_way_at = now + _TURN_SECONDS
        while ready and now < give_way_at:
            run = ready.popleft()
            if run.aborted:
                continue
            step = run.graph.steps[run.cursor]
            self.look_for_cancellations(now, step.quick)
            if run.aborted:
                continue
            if run.skips and not step.call.streams:
                self._skip(run, step)
            elif step.congested and not run.skips:
                step.held.append(run)
            elif not step.plain:
                self.launch(run, step, in_turn=True)
            elif run.tag is None:
                self._call(run, step)
            else:
                self._call_tagged(run, step)
            now = perf_counter()
        if self.due:
            self.due.popleft().take_turn()
            now = perf_counter()
        self.timesheet.busy_since = 0.0
        self.timesheet.busy_seconds += now - began

    def _skip(self, run: Run, step: Step) -> None:
        self.take_turn(run)
        for reader in run.streams.readers[step.call.number] if step.call.wholes else ():
            reader.leave()
        run.graph.emit(run, step, SKIP)

    def _call(self, run: Run, step: Step) -> None:
        graph = run.graph
        self.take_turn(run)
        self.flush_before(step)
        step.calls += 1
        started = perf_counter()
        step.wait_seconds += started - run.ready_at
        self.calling = (run, step, started)
        try:
            try:
                if step.needs_preparing:
                    graph.prepare(run, step)
                result = step.invoke(run.values)
            finally:
                step.record(run, started)
            for slot in step.last_uses:
                del run.values[slot]
            graph.emit(run, step, result)
        except BaseException as error:
            step.count_error(run, error)
            graph.fail(run, error, step.call.name)
        self.calling = None

    def _call_tagged(self, run: Run, step: Step) -> None:
        ready_at, started = run.ready_at, perf_counter()
        with named_after([run]):
            self._call(run, step)
        report_span(run, step, ready_at, started)

    def take_turn(self, run: Run) -> None:
        """The call whose turn it was is starting."""
        run.cursor += 1
        run.queued = run.skips = False
        if run.debts:
            run.graph.pay_debts(run)

    def flush_before(self, step: Step) -> None:
        """Results share a write with those of quick calls, but do not wait behind a slow one."""
        hub = self.hub
        if hub.unflushed:
            if not step.quick:
                hub.flush()
            elif not hub.has_backstop:
                hub.set_backstop()

    def look_for_cancellations(self, now: float, before_quick_call: bool = False) -> None:
        if now - self.hub.checked_at > (_QUICK_CHECK_SECONDS if before_quick_call else _CHECK_SECONDS):
            self.hub.check()

    def launch(self, run: Run, step: Step, *, in_turn: bool) -> None:
        run.running += 1
        self.spawn(CallTask(self, run, step, _TURN_SECONDS).serve(in_turn))

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self.hub.loop.create_task(Timed(coroutine, self.timesheet), context=self._context.copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
