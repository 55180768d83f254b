"""Runs coroutines side by side, on another thread's loop, or on a thread that nothing waits for."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def all_or_none(awaitables: Iterable[Awaitable[Any]]) -> list[Any]:
    """Gives their results. The first error cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def run_on(loop: asyncio.AbstractEventLoop, start: Callable[[], Awaitable[Any]]) -> Any:
    """A cancellation is passed on, and is raised here once the other side has ended and cleaned up.

    It is raised even if the other side had its result by then. Otherwise the caller would never learn of it.
    """
    ended: Future[asyncio.Task[Any]] = Future()
    tasks: list[asyncio.Task[Any]] = []

    async def run() -> Any:
        return await start()

    def begin() -> None:
        tasks.append(loop.create_task(run()))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(begin)
    outcome, is_cancelled = asyncio.wrap_future(ended), False
    while not outcome.done():
        try:
            await asyncio.shield(outcome)
        except asyncio.CancelledError:
            is_cancelled = True
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
    if is_cancelled:
        raise asyncio.CancelledError from (None if tasks[0].cancelled() else tasks[0].exception())
    return outcome.result().result()


async def close_iterable(iterable: Any) -> None:
    """Calls its `aclose` or its `close`, if it has one. Its reader has had all that it needs, so an error is logged."""
    try:
        close = getattr(iterable, "aclose", None) or getattr(iterable, "close", None)
        if callable(close) and inspect.isawaitable(closing := close()):
            await closing
    except Exception:
        logging.getLogger("aiodag").exception("closing the iterable of a live input failed")


def settle(outcome: Future[_Result], function: Callable[[], _Result]) -> None:
    """Gives the future the function's result, or its exception."""
    try:
        outcome.set_result(function())
    except Exception as error:
        outcome.set_exception(error)
    except BaseException as error:  # SystemExit would end the loop of whoever awaits the future.
        outcome.set_exception(RuntimeError(f"{error!r} was raised"))


def start_abandonable(function: Callable[[], _Result], name: str) -> Future[_Result]:
    """This is for work that may never end and cannot be interrupted. No exit waits for its thread."""
    outcome: Future[_Result] = Future()
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=settle, args=(outcome, function), name=name, daemon=True).start()
    return outcome
