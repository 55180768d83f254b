"""Gathers the calls of one batched method, from every graph and request on this worker, and runs them together.

Invariants:
- A call starts, for the bind order, when its batch does.
- Every entry that is taken gets one outcome, whatever the method, the cost function or the other entries do.
- A batcher runs one batch at a time, so that calls gather while an `async def` waits.
- Every try of a call sees its arguments as they were before the first.
- No other call starts between a `def`'s failed batch and the last of its tries.
- The values of as many calls as fill a batch are acknowledged, so that large values do not keep batches small.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sized
from typing import Any

from mypy_extensions import mypyc_attr

from aiodag.clock import perf_counter
from aiodag.compiler.program import Call
from aiodag.errors import NodeError
from aiodag.logs import request_id
from aiodag.scheduling import FairQueue, priority
from aiodag.serialization.values import is_immutable
from aiodag.transport import handover
from aiodag.worker.engine.activity import Activity
from aiodag.worker.engine.graphs import LoadedGraph
from aiodag.worker.engine.ops import Op, cancel_other
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.scheduler import BatchSource, Scheduler
from aiodag.worker.engine.snapshots import Recorder, Snapshot
from aiodag.worker.engine.table import ACTIVE


class BatchOp(Op):
    def __init__(self, call: Call, graph: LoadedGraph, method: Callable[..., Any], batcher: Batcher) -> None:
        super().__init__(call, graph, method)
        self.batcher = batcher
        self.is_quick = True  # Running it only joins the calls that wait.

    def run(self, run: Run) -> None:
        if self.call.skipped_by and run.phase is ACTIVE and self.is_skipped(run):
            self.skip(run)
        else:
            self.batcher.add(Entry(self, run))


class Entry:
    """An entry is one call of the method.

    For an item of a stream, `future` gets the exception or the captured result.
    """

    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    activity: Activity
    cost: float | None = None
    may_wait = True
    snapshots: dict[int, Snapshot] | None = None
    """They record its mutable arguments, by id, from before its batch. Without them it cannot be tried again."""
    failure: BaseException | None = None
    """This holds what its batch raised, until its arguments have been restored."""

    def __init__(
        self, op: Op, run: Run, future: asyncio.Future[Any] | None = None, capture: Callable[[Any], Any] = list
    ) -> None:
        self.op = op
        self.run = run
        self.future = future
        self.since = perf_counter()
        self._capture = capture

    @property
    def is_wanted(self) -> bool:
        return self.run.phase is ACTIVE and not (self.future is not None and self.future.done())

    def begin(self) -> None:
        op, run = self.op, self.run
        if self.future is None:
            activity = op.begin(run)
            assert activity is not None
            for slot in op.last_uses:
                run.values.pop(slot, None)
        else:
            op.table.retain(run)
            op.tracker.activities.add(activity := Activity(op.label, 0.0, run))
        self.activity, activity.since = activity, 0.0

    def fail(self, error: BaseException | None) -> None:
        self.activity.result = error
        self.finish()

    def finish(self, batch_size: int | None = None) -> None:
        """Its activity holds the outcome, which is a result or an exception."""
        op, run, activity = self.op, self.run, self.activity
        error = activity.result if isinstance(activity.result, BaseException) else None
        activity.arguments, self.arguments, self.snapshots = [self.arguments], None, None
        if self.future is None:
            op.finish(run, activity, error, batch_size)
            return
        if self.is_wanted:
            try:
                self.future.set_result(self._capture(activity.result) if error is None else error)
            except BaseException as late_error:
                self.future.set_result(late_error)
        activity.result = activity.arguments = None
        op.tracker.activities.remove(activity)
        op.table.finish(run, None)
        op.graph.perform()

    def restore(self, in_place: bool) -> bool:
        """Gives False if its arguments cannot be had as they were. It has then failed as its batch did."""
        assert self.arguments is not None
        snapshots, failure, (args, kwargs) = self.snapshots, self.failure, self.arguments
        self.snapshots = self.failure = None
        with contextlib.suppress(Exception):
            if snapshots is not None:
                by_id = {key: each.restored(in_place) for key, each in snapshots.items()}
                args = tuple(by_id.get(id(each), each) for each in args)
                self.arguments = args, {name: by_id.get(id(each), each) for name, each in kwargs.items()}
                return True
        self.op.calls += 1
        self.fail(failure)
        return False


@mypyc_attr(weakrefs=True)
class Batcher(BatchSource):
    def __init__(self, scheduler: Scheduler, call: Call, method: Callable[..., Any]) -> None:
        assert call.batching is not None
        self._scheduler = scheduler
        self._method = method
        self._name = call.name.partition("#")[0]
        self._is_async = call.kind.is_async
        self._options = call.batching
        self._waiting: FairQueue[Entry] = FairQueue()
        self._retrying: deque[Entry] = deque()
        """Their batch has raised, so they are tried one by one."""
        self._is_due = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def surplus(self) -> int:
        """Gives how many calls wait beyond those that fill the next batch."""
        return max(self._waiting.size - self._options.max_size, 0)

    def add(self, entry: Entry) -> None:
        # The items of one stream take turns with other calls, as the requests of one flow do.
        group = entry.run.group or (0 if entry.future is None else entry.run.id)
        self._waiting.add(entry, entry.run.priority, group)
        if self._waiting.size <= self._options.max_size:
            _acknowledge(entry)
        self._ask_for_turn()

    def next_priority(self) -> int:
        return self._retrying[0].run.priority if self._retrying else self._waiting.best if self._waiting.size else 0

    def take_turn(self) -> None:
        if self._is_async:
            self._scheduler.spawn(self._run_async())
        else:
            self._run()

    def _ask_for_turn(self) -> None:
        if (self._waiting.size or self._retrying) and not self._is_due:
            self._is_due = True
            if self._retrying and not self._is_async:
                self._scheduler.batches.appendleft(self)
                self._scheduler.is_first_batch_urgent = True
            else:
                self._scheduler.batches.append(self)
            self._scheduler.reactor.wake()

    def _run(self) -> None:
        if batch := self._begin():
            started = perf_counter()
            try:
                outcomes = self._outcomes(batch, self._invoke(batch))
            except BaseException as error:
                self._end(batch, started, self._on_batch_error(batch, error))
            else:
                self._end(batch, started, outcomes)

    async def _run_async(self) -> None:
        self._scheduler.check_links()
        if not (batch := self._begin()):
            return
        started, cancel = perf_counter(), functools.partial(_cancel_if_unwanted, batch, asyncio.current_task())
        for entry in batch:
            entry.run.cancellers += (cancel,)
        try:
            outcomes = self._outcomes(batch, await self._invoke(batch))
        except BaseException as error:
            outcomes = self._on_batch_error(batch, error)
        for entry in batch:
            entry.run.cancellers = tuple(each for each in entry.run.cancellers if each is not cancel)
        self._end(batch, started, outcomes)
        self._scheduler.reactor.set_flush_timer()
        del outcomes, cancel  # An exception among them leads back to this frame.

    def _begin(self) -> list[Entry]:
        """Gives the entries to run now. If there are none, the turn is over."""
        self._scheduler.reactor.flush()
        if not (batch := self._next_retry()):
            batch = self._form()
            for entry in batch:
                entry.begin()
            for entry in self._waiting.head(self._options.max_size):
                _acknowledge(entry)
            self._scheduler.reactor.flush()
            self._take_snapshots(batch)
        now = perf_counter()
        for entry in batch:
            entry.activity.since = entry.activity.started = now
        request_id.set(",".join(dict.fromkeys(entry.run.name for entry in batch if entry.run.name)) or None)
        if self._scheduler.queues.priorities and batch:
            priority.set(min([entry.run.priority for entry in batch]))
        self._is_due = bool(batch)
        return batch

    def _next_retry(self) -> list[Entry]:
        while self._retrying:
            if not (entry := self._retrying.popleft()).is_wanted:
                entry.fail(None)
            # Other calls overlap an `async def`. What they have written is theirs, so a changed argument is copied.
            elif entry.failure is None or entry.restore(in_place=False):
                return [entry]
        return []

    def _form(self) -> list[Entry]:
        """Gives the next batch. It is empty if there is none, or if it should wait for more calls."""
        options, waiting = self._options, self._waiting
        batch: list[Entry] = []
        room = options.max_cost or math.inf
        is_full = False
        while waiting.size and not is_full:
            if not self._prepare(entry := waiting.pop()):
                continue
            assert entry.cost is not None
            if is_full := bool(batch) and entry.cost > room * (1 + 1e-9):
                waiting.add(entry, entry.run.priority, group=0, first=True)
            else:
                batch.append(entry)
                room -= entry.cost
                is_full = len(batch) == options.max_size or room <= 0
        if self._timer is not None:
            self._timer.cancel()
        # An entry that failed to be prepared may have aborted the request of an earlier one.
        batch = [entry for entry in batch if entry.is_wanted]
        if batch and batch[0].may_wait and not is_full:  # noqa: SIM102
            if (delay := min([each.since for each in batch]) + options.max_wait - perf_counter()) > 0:
                for entry in reversed(batch):
                    waiting.add(entry, entry.run.priority, group=0, first=True)
                self._timer = self._scheduler.reactor.loop.call_later(max(delay, 0.001), self._ask_for_turn)
                return []
        if waiting.size and not batch:
            self._scheduler.reactor.loop.call_soon(self._ask_for_turn)
        return batch

    def _prepare(self, entry: Entry) -> bool:
        """Gives whether it can join a batch. This runs user code: the factories of states, and the cost function."""
        run, op, cost = entry.run, entry.op, self._options.cost
        if not entry.is_wanted or (entry.future is None and op.table.hold_if_congested(run, op)):
            return False
        try:
            if entry.arguments is None:
                if op.needs_preparing:
                    with op.tracker.running(op.label, run):
                        op.prepare(run)
                entry.arguments = op.invoke(run.values)
            if cost is None:
                entry.cost = 0
            elif entry.cost is None:
                with op.tracker.running(op.label, run):
                    entry.cost = float(cost(*entry.arguments[0], **entry.arguments[1]))
                if not entry.cost >= 0:
                    raise NodeError(
                        f"the cost function of {self._name} gave {entry.cost}, but a cost is a number from 0"
                    )
        except BaseException as error:
            entry.begin()
            entry.fail(error)
            return False
        return True

    def _invoke(self, batch: list[Entry]) -> Any:
        calls = [entry.arguments for entry in batch if entry.arguments]
        columns = [list(column) for column in zip(*(args for args, _ in calls), strict=True)]
        return self._method(*columns, **{name: [kwargs[name] for _, kwargs in calls] for name in calls[0][1]})

    def _outcomes(self, batch: list[Entry], results: Any) -> list[Any]:
        is_list = isinstance(results, Sized) and hasattr(results, "__getitem__") and getattr(results, "ndim", 1) > 0
        if is_list and not isinstance(results, str | bytes | Mapping):
            if len(results) == len(batch):
                return [results[index] for index in range(len(batch))]
            found = f"{len(results)} results"
        else:
            found = type(results).__name__
        message = f"{self._name} must give a list of {len(batch)} results for its batch, but gave {found}"
        return [NodeError(message)] * len(batch)

    def _take_snapshots(self, batch: list[Entry]) -> None:
        if len(batch) < 2 or any(entry.op.call.states for entry in batch):
            return
        snapshot = Recorder().snapshot
        taken: dict[int, Snapshot] = {}
        for entry in batch:
            assert entry.arguments is not None
            own = {}
            with contextlib.suppress(Exception):  # It is then not tried again.
                for each in (*entry.arguments[0], *entry.arguments[1].values()):
                    if not is_immutable(each):
                        own[id(each)] = taken[id(each)] = taken.get(id(each)) or snapshot(each)
                entry.snapshots = own

    def _on_batch_error(self, batch: list[Entry], error: BaseException) -> list[Any]:
        """The method has raised. Gives the outcomes, or none if the entries are to be tried one by one."""
        if all(entry.snapshots is None for entry in batch):
            return [error] * len(batch)
        for entry in batch:
            entry.failure, entry.activity.since = error, 0.0
        # A `def`'s entries are all restored now. Calls that share an argument then see each other's writes.
        self._retrying += [entry for entry in batch if self._is_async or entry.restore(in_place=True)]
        return []

    def _end(self, batch: list[Entry], started: float, outcomes: list[Any]) -> None:
        ended = perf_counter()
        self._scheduler.note_time(self._name, [entry.run for entry in batch], started, ended)
        for entry in batch:
            entry.op.seconds += (ended - started) / len(batch)
        for op in {entry.op for entry in batch} if outcomes else ():
            op.batches += 1
        # Each entry drops its values once they are captured. A `__del__` among them could write to a later entry's.
        kept = [*outcomes, *[entry.arguments for entry in batch]]
        if handover.may_drop_early(self._scheduler.reactor.shared_memory, kept):
            kept.clear()
        outcomes.reverse()
        for entry in batch if outcomes else ():
            entry.activity.result = outcomes.pop()
            entry.op.calls += 1
            entry.op.wait_seconds += started - entry.since
            entry.finish(len(batch))
        kept.clear()
        request_id.set(None)
        if priority.get():
            priority.set(0)
        self._is_due = False
        self._ask_for_turn()


def _acknowledge(entry: Entry) -> None:
    if entry.future is None and entry.run.unacknowledged:
        entry.op.table.acknowledge(entry.run)
        entry.op.graph.perform()


def _cancel_if_unwanted(batch: list[Entry], task: asyncio.Task[Any] | None) -> None:
    if not any(entry.is_wanted for entry in batch):
        cancel_other(task)
