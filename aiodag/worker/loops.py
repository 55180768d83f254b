"""Awaiting something on another thread's loop."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable
from typing import Any


async def run_on(loop: asyncio.AbstractEventLoop, start: Callable[[], Awaitable[Any]]) -> Any:
    """A cancellation is passed on, and this still ends only once the other side has: its clean-up is waited for."""
    ended: concurrent.futures.Future[asyncio.Task[Any]] = concurrent.futures.Future()
    tasks: list[asyncio.Task[Any]] = []

    async def run() -> Any:
        return await start()

    def begin() -> None:
        tasks.append(loop.create_task(run()))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(begin)
    outcome = asyncio.wrap_future(ended)
    while not outcome.done():
        try:
            await asyncio.shield(outcome)
        except asyncio.CancelledError:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
    return outcome.result().result()
