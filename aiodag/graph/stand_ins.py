"""Lets a plain function stand in for a graph, when a flow is called directly in a test."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any, Self


async def items_of(iterable: Any) -> AsyncIterator[Any]:
    if isinstance(iterable, AsyncIterable):
        async for item in iterable:
            yield item
    else:
        for item in iterable:
            yield item


class StandIn:
    """It takes requests as a Dag does. The function may be a `def`, an `async def`, or a generator of either kind."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def execute(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        async def result() -> Any:
            outcome = await self._call(args, kwargs)
            return [item async for item in items_of(outcome)] if _is_stream(outcome) else outcome

        return asyncio.ensure_future(result())

    async def submit(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        return self.execute(*args, **kwargs)

    async def stream(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        outcome = await self._call(args, kwargs)
        async for item in items_of(outcome if _is_stream(outcome) else [outcome]):
            yield item

    def sequence(self) -> contextlib.nullcontext[Self]:
        return contextlib.nullcontext(self)

    async def _call(self, args: Any, kwargs: Any) -> Any:
        outcome = self._function(*args, **kwargs)
        return await outcome if inspect.isawaitable(outcome) else outcome


def _is_stream(outcome: Any) -> bool:
    return inspect.isgenerator(outcome) or inspect.isasyncgen(outcome)
