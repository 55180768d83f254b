"""Gathers the calls of one batched method, from every graph and request on this actor, and runs them together.

Invariants:
- A call starts, for the bind order, when its batch does.
- Every entry that is taken gets one outcome, whatever the method, the cost function or the other entries do.
- A batcher runs one batch at a time, so that calls gather while an `async def` waits.
- Every try of a call sees its arguments as they were before the first.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable, Mapping, Sized
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiodag.channels.values import is_immutable
from aiodag.errors import NodeError
from aiodag.worker.runs import Run
from aiodag.worker.snapshots import Recorder, Snapshot
from aiodag.worker.steps import Step
from aiodag.worker.tags import named_after, report_span

if TYPE_CHECKING:
    from aiodag.worker.scheduler import Scheduler


class Entry:
    """One call: a request's own, whose outcome is passed on, or one for a stream's item, whose outcome is `future`."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    cost: float | None = None
    may_wait = True
    snapshots: dict[int, Snapshot] | None = None
    """Of its mutable arguments, by id, from before its batch. None if it cannot be tried again."""
    failure: BaseException | None = None
    """What its batch raised, until its arguments have been restored."""
    on_cancel: Callable[[], None] | None = None

    def __init__(self, run: Run, step: Step, future: asyncio.Future[Any] | None = None) -> None:
        self.run = run
        self.step = step
        self.future = future
        self.since = perf_counter()

    @property
    def is_wanted(self) -> bool:
        return not (self.run.aborted or (self.future is not None and self.future.done()))

    def restore(self, in_place: bool) -> None:
        """After its batch has raised. If its arguments cannot be had as they were, it fails as the batch did."""
        assert self.arguments is not None
        snapshots, failure, (args, kwargs) = self.snapshots, self.failure, self.arguments
        self.snapshots = self.failure = None
        with contextlib.suppress(Exception):
            if snapshots is not None:
                by_id = {key: each.restored(in_place) for key, each in snapshots.items()}
                args = tuple(by_id.get(id(each), each) for each in args)
                self.arguments = args, {name: by_id.get(id(each), each) for name, each in kwargs.items()}
                return
        self.step.calls += 1
        self.settle(failure)

    def cancel(self) -> None:
        if self.on_cancel is not None:
            self.on_cancel()

    def settle(self, outcome: Any) -> None:
        if not self.is_wanted:
            return
        try:
            if not isinstance(outcome, BaseException):
                self._pass_on(outcome)
                return
        except BaseException as error:
            outcome = error
        if self.future is not None:
            self.future.set_result(outcome)
        else:
            self.step.count_error(self.run, outcome)
            self.run.graph.fail(self.run, outcome, self.step.call.name)

    def _pass_on(self, result: Any) -> None:
        if self.future is None:
            self.run.graph.emit(self.run, self.step, result)
        else:
            # Now, because another batch may run, and reuse the result's memory, before the stream has room for it.
            self.future.set_result(self.step.capture_item(result, for_later=True))


class Batcher:
    def __init__(self, scheduler: Scheduler, step: Step, method: Callable[..., Any]) -> None:
        assert step.call.batching is not None
        self._scheduler = scheduler
        self._method = method
        self._name = step.call.name.partition("#")[0]
        self._is_async = step.call.kind.is_async
        self._options = step.call.batching
        self._waiting: deque[Entry] = deque()
        self._is_due = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, entry: Entry) -> None:
        self._waiting.append(entry)
        self._ask_for_turn()

    def _ask_for_turn(self) -> None:
        if self._waiting and not self._is_due:
            self._is_due = True
            self._scheduler.due.append(self)
            self._scheduler.hub.wake()

    def take_turn(self) -> None:
        if self._is_async:
            self._scheduler.spawn(self._run_async())
            return
        batch = self._begin()
        try:
            attempts = deque([batch])
            while attempts:
                if attempt := self._still_wanted(attempts.popleft()):
                    self._take_snapshots(attempt)
                    started = self._note_start(attempt)
                    try:
                        with named_after([entry.run for entry in attempt]):
                            outcomes = self._outcomes(attempt, self._invoke(attempt))
                    except BaseException as error:
                        outcomes = self._blame(attempt, error, attempts)
                    self._settle(attempt, outcomes, started)
        finally:
            self._end(batch)

    async def _run_async(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        batch = self._begin()
        attempt: list[Entry] = []

        def cancel_if_unwanted() -> None:
            if attempt and not any(entry.is_wanted for entry in attempt) and task is not asyncio.current_task():
                task.cancel()

        for entry in batch:
            entry.on_cancel = cancel_if_unwanted
        try:
            attempts = deque([batch])
            while attempts:
                if attempt := self._still_wanted(attempts.popleft()):
                    self._take_snapshots(attempt)
                    started = self._note_start(attempt)
                    try:
                        with named_after([entry.run for entry in attempt]):
                            outcomes = self._outcomes(attempt, await self._invoke(attempt))
                    except BaseException as error:
                        outcomes = self._blame(attempt, error, attempts)
                    self._settle(attempt, outcomes, started)
                    attempt = []
        finally:
            self._end(batch)
            self._scheduler.hub.set_backstop()

    def _begin(self) -> list[Entry]:
        self._scheduler.look_for_cancellations(perf_counter())
        self._scheduler.hub.flush()
        batch = self._form()
        for entry in batch:
            run = entry.run
            run.running += 1
            run.tasks += (entry,)
            if entry.future is None:
                self._scheduler.take_turn(run)
                for slot in entry.step.last_uses:
                    del run.values[slot]
                run.graph.advance(run, first=True)
        return batch

    def _end(self, batch: list[Entry]) -> None:
        for entry in batch:
            run = entry.run
            run.running -= 1
            run.tasks = tuple(each for each in run.tasks if each is not entry)
            if run.aborted:
                run.graph.release_if_settled(run)
        self._scheduler.batches.pop(self, None)
        self._is_due = False
        if batch:
            self._ask_for_turn()

    def _form(self) -> list[Entry]:
        """The next batch. Empty if there is none, or if it should wait for more."""
        options, waiting = self._options, self._waiting
        batch: list[Entry] = []
        room = options.max_cost or math.inf
        while waiting and len(batch) < options.max_size and room > 0:
            if not self._prepare(entry := waiting.popleft()):
                continue
            assert entry.cost is not None
            if batch and entry.cost > room * (1 + 1e-9):
                waiting.appendleft(entry)
                return batch
            batch.append(entry)
            room -= entry.cost
        if self._timer is not None:
            self._timer.cancel()
        if batch and batch[0].may_wait and len(batch) < options.max_size and room > 0:  # noqa: SIM102
            if (delay := batch[0].since + options.max_wait - perf_counter()) > 0:
                waiting.extend(batch)
                self._timer = self._scheduler.hub.loop.call_later(max(delay, 0.001), self._ask_for_turn)
                return []
        return batch

    def _prepare(self, entry: Entry) -> bool:
        """Whether it can join a batch. This runs users' code: states' factories and the cost function."""
        run, step = entry.run, entry.step
        if not entry.is_wanted:
            return False
        if entry.future is None and step.congested:
            step.held.append(run)
            return False
        try:
            if entry.arguments is None:
                if step.needs_preparing:
                    run.graph.prepare(run, step)
                entry.arguments = step.invoke(run.values)
            if entry.cost is None:
                entry.cost = self._cost(entry)
        except BaseException as error:
            entry.settle(error)
            return False
        return True

    def _cost(self, entry: Entry) -> float:
        assert entry.arguments is not None
        args, kwargs = entry.arguments
        if (function := self._options.cost) is None:
            return 0
        if not (cost := float(function(*args, **kwargs))) >= 0:
            raise NodeError(f"the cost function of {self._name} gave {cost}, but a cost is a number from 0")
        return cost

    def _still_wanted(self, attempt: list[Entry]) -> list[Entry]:
        self._scheduler.hub.flush()
        if attempt and attempt[0].failure is not None:
            # Other calls overlap an `async def`. What they have written is theirs, so a changed argument is copied.
            attempt[0].restore(in_place=False)
        return [entry for entry in attempt if entry.is_wanted]

    def _note_start(self, attempt: list[Entry]) -> float:
        self._scheduler.batches[self] = (attempt, now := perf_counter())
        return now

    def _invoke(self, attempt: list[Entry]) -> Any:
        calls = [entry.arguments for entry in attempt if entry.arguments]
        columns = [list(column) for column in zip(*(args for args, _ in calls), strict=True)]
        return self._method(*columns, **{name: [kwargs[name] for _, kwargs in calls] for name in calls[0][1]})

    def _outcomes(self, attempt: list[Entry], results: Any) -> list[Any]:
        is_list = isinstance(results, Sized) and hasattr(results, "__getitem__") and getattr(results, "ndim", 1) > 0
        if is_list and not isinstance(results, str | bytes | Mapping):
            if len(results) == len(attempt):
                return [results[index] for index in range(len(attempt))]
            found = f"{len(results)} results"
        else:
            found = type(results).__name__
        return [
            NodeError(f"{self._name} must give a list of {len(attempt)} results for its batch, but gave {found}")
        ] * len(attempt)

    def _take_snapshots(self, attempt: list[Entry]) -> None:
        if len(attempt) == 1 or any(entry.step.call.states for entry in attempt):
            return
        snapshot = Recorder().snapshot
        taken: dict[int, Snapshot] = {}
        for entry in attempt:
            assert entry.arguments is not None
            own = {}
            try:
                for each in (*entry.arguments[0], *entry.arguments[1].values()):
                    if not is_immutable(each):
                        own[id(each)] = taken[id(each)] = taken.get(id(each)) or snapshot(each)
            except Exception:
                continue  # It is not tried again.
            entry.snapshots = own

    def _blame(self, attempt: list[Entry], error: BaseException, attempts: deque[list[Entry]]) -> list[Any]:
        """The outcomes if the method raised; none if the entries are to be tried one by one."""
        if len(attempt) == 1 or all(entry.snapshots is None for entry in attempt):
            return [error] * len(attempt)
        for entry in attempt:
            entry.failure = error
            attempts.append([entry])
        if not self._is_async:
            # All now, so that calls which share an argument see each other's writes, as they would unbatched.
            for entry in attempt:
                entry.restore(in_place=True)
        self._scheduler.look_for_cancellations(perf_counter())
        return []

    def _settle(self, attempt: list[Entry], outcomes: list[Any], started: float) -> None:
        ended = perf_counter()
        self._scheduler.timesheet.note(self._name, [entry.run for entry in attempt], started, ended)
        for entry in attempt:
            entry.step.seconds += (ended - started) / len(attempt)
        for step in {entry.step for entry in attempt} if outcomes else ():
            step.batches += 1
        for entry, outcome in zip(attempt, outcomes, strict=False):
            entry.step.calls += 1
            entry.step.wait_seconds += started - entry.since
            entry.settle(outcome)
            if entry.future is None:
                report_span(entry.run, entry.step, entry.since, started, len(attempt))
