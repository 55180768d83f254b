"""Calls an actor's `check_health`: once before it takes requests, and then at intervals."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiodag.protocol.messages import Fatal, Unhealthy
from aiodag.serialization.failures import summarize
from aiodag.worker.engine.activity import Label
from aiodag.worker.engine.invoker import Invoker
from aiodag.worker.engine.scheduler import Scheduler

LONGEST_SECONDS = 30
"""A check that takes longer has failed."""


@contextlib.asynccontextmanager
async def checking(scheduler: Scheduler, invoker: Invoker, interval: float) -> AsyncIterator[None]:
    """The first check raises its error here. A later one is reported to the controller."""
    if not callable(getattr(type(invoker.instance), "check_health", None)):
        yield
        return
    method, label = invoker.method("check_health"), Label("check_health", float(LONGEST_SECONDS))
    await _check(scheduler, functools.partial(_call_in_time, scheduler, method), label)
    task = asyncio.create_task(_keep_checking(scheduler, method, label, interval), context=scheduler.context.copy())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=1)


def _call_in_time(scheduler: Scheduler, method: Callable[[], Any]) -> Any:
    """The controller watches only the replicas that serve, so the first check needs a limit of its own."""
    timer = threading.Timer(LONGEST_SECONDS, scheduler.control.tell, [Fatal(_too_long())])
    timer.daemon = True
    timer.start()
    try:
        return method()
    finally:
        timer.cancel()


def _too_long() -> str:
    return f"check_health did not end within {LONGEST_SECONDS} s"


async def _keep_checking(scheduler: Scheduler, method: Callable[[], Any], label: Label, interval: float) -> None:
    task = asyncio.current_task()
    assert task is not None
    while True:
        await asyncio.sleep(interval)
        try:
            await _check(scheduler, method, label)
        except BaseException as error:  # The method's own CancelledError or SystemExit is a failure too.
            if task.cancelling():
                raise
            scheduler.control.tell(Unhealthy(summarize(error)))
            scheduler.after_error()


async def _check(scheduler: Scheduler, method: Callable[[], Any], label: Label) -> None:
    scheduler.reactor.flush()
    with scheduler.tracker.running(label):
        outcome = method()
    if not inspect.isawaitable(outcome):
        return
    running = asyncio.ensure_future(outcome)
    try:
        # The wait is in steps, so that a long `def` which blocks the loop meanwhile counts as only one of them.
        for _ in range(LONGEST_SECONDS):
            if (await asyncio.wait([running], timeout=1))[0]:
                running.result()
                return
        raise TimeoutError(_too_long())
    finally:
        running.cancel()
