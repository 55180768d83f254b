"""Starts the calls that the request tables have queued, and gives way whenever the links are due to be read."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Final

from mypy_extensions import mypyc_attr

from aiodag.clock import perf_counter
from aiodag.observability.timeline import Slice
from aiodag.protocol.messages import Heartbeat
from aiodag.transport.link import Link
from aiodag.transport.reactor import TURN_SECONDS, Reactor
from aiodag.worker.engine.activity import TimedCoroutine, Tracker
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.table import Queues, Step

HEARTBEAT_SECONDS: Final = 0.05
"""After a method has run this long, the controller is told that the worker is alive."""
_CHECK_SECONDS: Final = 100e-6
"""If the links were read longer ago than this, they are read again before a method starts, for cancellations."""
_QUICK_CHECK_SECONDS: Final = 400e-6
"""This is the limit before a method that is known to be quick. A read costs as much as several such calls."""
_TURNS_TO_GIVE_WAY: Final = 12
"""An urgent stream's item takes fewer turns of the loop than this to reach its method or its batch."""


class Resumption(Step):
    """A task waits in the queue with this, when other requests may have to go first."""

    def run(self, run: Any) -> None:
        """It is given the future that the task awaits."""
        if not run.done():
            run.set_result(None)


@mypyc_attr(weakrefs=True)
class BatchSource:
    """The scheduler knows this much of a batcher."""

    def next_priority(self) -> int:
        raise NotImplementedError

    def take_turn(self) -> None:
        """Runs one batch."""
        raise NotImplementedError


class Scheduler:
    def __init__(self, reactor: Reactor, control: Link, after_error: Callable[[], None]) -> None:
        """`after_error` is called once a request's failure has been sent. It may end the process."""
        self.reactor = reactor
        self.control = control
        self.after_error = after_error
        self.tracker = Tracker()
        self.queues = Queues()
        self.batches: deque[BatchSource] = deque()
        self.is_first_batch_urgent = False
        """It is true if the first batch tries a `def`'s call again. Its request's later calls must not overtake it."""
        self.prioritized_calls = 0
        """This many calls have left the prioritized queue."""
        self.tasks: set[asyncio.Task[None]] = set()
        self._batch_due_at = self._beat_at = 0.0
        self._has_given_way = False
        self._turns_left = 0
        """It is giving way to tasks for this many more turns of the loop."""
        self.adopt_context()

    def adopt_context(self) -> None:
        """Lets methods see the context variables that are set now, by the constructor."""
        self.context = contextvars.copy_context()
        self.reactor.drive(functools.partial(self.context.run, self._work), self.tasks)

    def _work(self) -> bool:
        """The reactor has just read the links. Gives True if it should read them again and come back."""
        immediate, ready, prioritized = self.queues.immediate, self.queues.ready, self.queues.prioritized
        began = now = self.tracker.busy_since = perf_counter()
        if not self.batches:
            self._batch_due_at = now + TURN_SECONDS
        if self.is_first_batch_urgent:
            self.is_first_batch_urgent = False
            now = self._run_batch(self.batches[0])
        elif prioritized.size or self.queues.priorities:
            now = self._work_by_priority(began)
        # A batch waits until the calls that could join it have had their turn, but not for ever.
        elif self.batches and not immediate and (not ready or now > self._batch_due_at):
            now = self._run_batch(self.batches[0])
        else:
            while queue := immediate or ready:
                op, run = queue.popleft()
                if now - began > (_QUICK_CHECK_SECONDS if op.is_quick else _CHECK_SECONDS):
                    queue.appendleft((op, run))
                    break
                op.run(run)
                now = perf_counter()
        self.tracker.busy_since = 0.0
        self.tracker.busy_seconds += now - began
        return bool(immediate) or (bool(ready or prioritized.size or self.batches) and not self._turns_left)

    def _run_batch(self, source: BatchSource) -> float:
        """Gives the time afterwards."""
        self.batches.remove(source)
        source.take_turn()
        now = perf_counter()
        self._batch_due_at = now + TURN_SECONDS
        return now

    def _work_by_priority(self, began: float) -> float:
        """Does the same as `_work`, with the most urgent first. Gives the time afterwards."""
        immediate, prioritized, now, has_worked = self.queues.immediate, self.queues.prioritized, began, False
        while True:
            self.queues.prioritize_all()
            if not immediate and (source := self._due_batch(now)) is not None:
                if has_worked or not self._may_start(source.next_priority(), is_quick=False):
                    return now
                return self._run_batch(source)
            if not (immediate or prioritized.size):
                return now
            op, run = immediate[0] if immediate else prioritized.first()
            if now - began > (_QUICK_CHECK_SECONDS if op.is_quick else _CHECK_SECONDS):
                return now
            if immediate:
                immediate.popleft()
            elif self._may_start(prioritized.best, op.is_quick):
                prioritized.pop()
                self.prioritized_calls += 1
            else:
                return now
            tasks = len(self.tasks)
            op.run(run)
            if op.blocks_loop and (len(self.tasks) > tasks or isinstance(op, Resumption)):
                self._give_way(1)  # Tasks that were all started now would be out of this queue's reach.
            now, has_worked = perf_counter(), True

    def _due_batch(self, now: float) -> BatchSource | None:
        best, prioritized = None, self.queues.prioritized
        for source in self.batches:
            if best is None or source.next_priority() < best.next_priority():
                best = source
        if best is None or not prioritized.size or best.next_priority() < prioritized.best:
            return best
        return best if best.next_priority() == prioritized.best and now > self._batch_due_at else None

    def _may_start(self, priority: int, is_quick: bool) -> bool:
        """A more urgent request's task may be about to run. So the loop turns before each piece of other work."""
        if self._turns_left:
            return False
        if priority <= self.queues.most_urgent or not self.tasks or self._has_given_way:
            self._has_given_way = False
            return True
        self._has_given_way = True
        self._give_way(1 if is_quick else _TURNS_TO_GIVE_WAY)
        return False

    def _give_way(self, turns: int) -> None:
        if not self._turns_left:
            self._turns_left = turns
            self.reactor.loop.call_soon(self._on_loop_turned)

    def _on_loop_turned(self) -> None:
        self._turns_left -= 1
        if self._turns_left:
            self.reactor.loop.call_soon(self._on_loop_turned)
        else:
            self.reactor.wake()

    def note_time(self, node: str, runs: list[Run], started: float, ended: float) -> None:
        if ended - started > HEARTBEAT_SECONDS and ended - self._beat_at > HEARTBEAT_SECONDS:
            self._beat_at = ended
            self.control.tell(Heartbeat())
        if (slices := self.tracker.slices) is not None:
            slices.append(Slice(node, [run.name or run.id for run in runs], started, ended))

    def check_links(self, before_quick_call: bool = False) -> None:
        """A task calls this before it runs user code, because other tasks may have kept the loop from turning."""
        if self.is_check_due(perf_counter(), before_quick_call):
            self.reactor.check()

    def is_check_due(self, now: float, before_quick_call: bool) -> bool:
        return now - self.reactor.checked_at > (_QUICK_CHECK_SECONDS if before_quick_call else _CHECK_SECONDS)

    def spawn(self, coroutine: Coroutine[Any, Any, None], step: Step | None = None) -> None:
        timed: Any = TimedCoroutine(coroutine, self.tracker, step)
        task = self.reactor.loop.create_task(timed, context=self.context.copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
