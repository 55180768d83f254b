"""Runs the work on a large body or reply in a thread, in steps, so that the loop goes on serving others.

A thread alone would not do. The loop gives up the GIL at each system call, and would wait for it again every time.
So the work calls `pause` between short stretches of native code, and waits there until the loop has had a turn.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeVar

Result = TypeVar("Result")

STOP_ITERATION = "the application's code raised StopIteration"
"""It is raised as a RuntimeError. A future cannot hold the original, and a compiled coroutine would return it."""

_STEP_SECONDS = 0.004
_LOOK_SECONDS = 0.1
_NEVER = 1 << 30
_MOST_PUT_OFF = 200
"""After this many collections of the middle generation, a full collection is no longer put off."""
_threads = ThreadPoolExecutor(4, "offloading")
"""The threads are few, because a decoded body can take many times its size. Further work waits its turn as bytes."""

_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("aiodag_job", default=None)
_offloaded = contextvars.ContextVar("aiodag_offloaded", default=False)

is_offloaded: Callable[[], bool] = _offloaded.get
"""This says whether the calling code runs under `offload`."""


def call_user_code(function: Callable[..., Result], *args: Any) -> Result:
    try:
        return function(*args)
    except StopIteration as error:
        raise RuntimeError(STOP_ITERATION) from error


class _Abandoned(BaseException):
    """A pause raises this to end a job whose request has ended."""


class _Job:
    def __init__(self) -> None:
        self.is_wanted = True
        self.pause_at = 0.0
        self._loop = asyncio.get_running_loop()

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        _job.set(self)
        _offloaded.set(True)
        self.pause_at = perf_counter() + _STEP_SECONDS
        return call_user_code(function, *args)

    def wait_for_the_loop(self, callback: Callable[[], None] | None = None) -> None:
        turned = threading.Event()
        with contextlib.suppress(RuntimeError):  # The loop has closed, and so has cancelled this job.
            if callback is not None:
                self._loop.call_soon_threadsafe(callback)
            # Twice, so that the loop reads its sockets in between.
            self._loop.call_soon_threadsafe(self._loop.call_soon, turned.set)
        while self.is_wanted and not turned.wait(_LOOK_SECONDS):
            pass
        if not self.is_wanted:
            raise _Abandoned
        self.pause_at = perf_counter() + _STEP_SECONDS


@contextlib.contextmanager
def _no_full_collection() -> Iterator[None]:
    """A full collection cannot be split, and millions of new lists would set off long ones again and again."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER or gc.get_count()[2] > _MOST_PUT_OFF:
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)


async def offload(function: Callable[..., Result], *args: Any) -> Result:
    """Run `function` in a thread. If the wait is cancelled, `function` stops at its next pause."""
    job = _Job()
    try:
        with _no_full_collection():
            return await asyncio.wrap_future(_threads.submit(contextvars.copy_context().run, job.run, function, *args))
    finally:
        job.is_wanted = False


def call_on_loop(function: Callable[..., object], *args: Any) -> None:
    """Call it on the loop and wait, unless the job's request has ended by then. The caller must be under `offload`."""
    job, outcome = _job.get(), Future[object]()
    assert job is not None

    def call() -> None:
        if job.is_wanted:
            try:
                outcome.set_result(function(*args))
            except Exception as error:
                outcome.set_exception(error)

    job.wait_for_the_loop(call)
    outcome.result()


def pause() -> None:
    """Let the loop have a turn if this step's time is up. Outside `offload`, this does nothing."""
    if (job := _job.get()) is not None and perf_counter() > job.pause_at:
        job.wait_for_the_loop()


def slices(elements: Iterable[Any], size: int = 8192) -> Iterator[list[Any]]:
    """Yield the elements in lists of `size`, and pause before each list."""
    rest = iter(elements)
    while some := list(itertools.islice(rest, size)):
        pause()
        yield some
