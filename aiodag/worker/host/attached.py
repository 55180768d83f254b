"""Calls the methods of an attached actor, so that they find what they would find in their own program."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from aiodag.concurrency import run_on
from aiodag.graph.functions import Kind, kind_of
from aiodag.worker.engine.invoker import Invoker
from aiodag.worker.host.actor_loop import call_outside_loop

_EXHAUSTED = object()

_one_at_a_time = threading.Lock()
"""A thread cannot be killed, so an earlier worker may still be inside a method."""


class AttachedInvoker(Invoker):
    def __init__(self, instance: object, loop_of: Callable[[Any], asyncio.AbstractEventLoop]) -> None:
        super().__init__(instance)
        self._loop_of = loop_of

    def method(self, name: str) -> Callable[..., Any]:
        method = super().method(name)
        if not (kind := kind_of(method)).is_async:
            return functools.partial(_generate if kind.yields else _call, method)
        return functools.partial(_await if kind is Kind.ASYNC else _generate_on, self._loop_of(method), method)


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The worker's loop is hidden, because code that was written for a plain thread may call `asyncio.run`."""
    with _one_at_a_time:
        return call_outside_loop(method, *args, **kwargs)


def _generate(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with contextlib.closing(method(*args, **kwargs)) as items:
        while (item := _call(next, items, _EXHAUSTED)) is not _EXHAUSTED:
            yield item


async def _await(loop: asyncio.AbstractEventLoop, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return await run_on(loop, functools.partial(method, *args, **kwargs))


async def _generate_on(
    loop: asyncio.AbstractEventLoop, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """One task there runs all of it, so that its context variables and timeouts last from item to item."""
    home, is_wanted = asyncio.get_running_loop(), True
    handed: asyncio.Queue[Any] = asyncio.Queue()

    async def hand_over(item: Any) -> bool:
        if is_wanted:
            handed.put_nowait(item)
            await handed.join()
        return is_wanted

    async def run() -> None:
        async with contextlib.aclosing(method(*args, **kwargs)) as items:
            async for item in items:
                if not await run_on(home, functools.partial(hand_over, item)):
                    return

    running = asyncio.create_task(run_on(loop, run))
    running.add_done_callback(lambda _: handed.put_nowait(_EXHAUSTED))
    try:
        while (item := await handed.get()) is not _EXHAUSTED:
            yield item
            handed.task_done()
        await running
    finally:
        is_wanted = False
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
