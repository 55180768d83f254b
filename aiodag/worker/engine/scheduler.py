"""Starts the calls that the request tables have queued, and gives way whenever the links are due to be read."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Final

from aiodag.clock import perf_counter
from aiodag.observability.timeline import Slice
from aiodag.protocol.messages import Heartbeat
from aiodag.transport.link import Link
from aiodag.transport.reactor import TURN_SECONDS, Reactor
from aiodag.worker.engine.activity import Timed, Tracker
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.table import Queues

HEARTBEAT_SECONDS: Final = 0.05
"""After a method has run this long, the controller is told that the worker is alive."""
_CHECK_SECONDS: Final = 100e-6
"""The links may have been read this long before a method starts. A cancellation may have come since."""
_QUICK_CHECK_SECONDS: Final = 400e-6
"""A method that is known to be quick allows this long. A read costs as much as several such calls."""


class Scheduler:
    def __init__(self, reactor: Reactor, control: Link, after_error: Callable[[], None]) -> None:
        """`after_error` is called once a request's failure has been sent. It may end the process."""
        self.reactor = reactor
        self.control = control
        self.after_error = after_error
        self.tracker = Tracker()
        self.queues = Queues()
        self.batches: deque[Callable[[], None]] = deque()
        """Each runs one batch."""
        self.is_first_batch_urgent = False
        """That batch tries a call of a `def` again. Later calls of its request must not overtake it."""
        self.tasks: set[asyncio.Task[None]] = set()
        self._batch_due_at = self._beat_at = 0.0
        self.adopt_context()

    def adopt_context(self) -> None:
        """Lets methods see the context variables that are set now, by the constructor."""
        self.context = contextvars.copy_context()
        self.reactor.drive(functools.partial(self.context.run, self._work), self.tasks)

    def _work(self) -> bool:
        """The reactor has just read the links. Gives True if it should read them again and come back."""
        immediate, ready = self.queues.immediate, self.queues.ready
        began = now = self.tracker.busy_since = perf_counter()
        if not self.batches:
            self._batch_due_at = now + TURN_SECONDS
        # A batch waits until the calls that could join it have had their turn, but not for ever.
        if self.is_first_batch_urgent or (self.batches and not immediate and (not ready or now > self._batch_due_at)):
            self.is_first_batch_urgent = False
            self.batches.popleft()()
            now = perf_counter()
            self._batch_due_at = now + TURN_SECONDS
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
        return bool(immediate or ready or self.batches)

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

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        timed: Any = Timed(coroutine, self.tracker)
        task = self.reactor.loop.create_task(timed, context=self.context.copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
