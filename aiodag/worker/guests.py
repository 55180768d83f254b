"""For a worker that is a guest in another program: the object's coroutines run on that program's own loop."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiodag.graph.functions import Kind, kind_of
from aiodag.worker.loops import run_on
from aiodag.worker.ranks import Host

_EXHAUSTED = object()


class Guest(Host):
    def __init__(self, instance: object, loop_of: Callable[[Any], asyncio.AbstractEventLoop]) -> None:
        super().__init__(instance)
        self._loop_of = loop_of

    def method(self, name: str) -> Callable[..., Any]:
        method = super().method(name)
        if not kind_of(method).is_async:
            return method
        loop = self._loop_of(method)

        async def call(*args: Any, **kwargs: Any) -> Any:
            return await run_on(loop, functools.partial(method, *args, **kwargs))

        async def generate(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            items = method(*args, **kwargs)
            try:
                while (item := await run_on(loop, lambda: anext(items, _EXHAUSTED))) is not _EXHAUSTED:
                    yield item
            finally:
                await run_on(loop, items.aclose)

        return call if kind_of(method) is Kind.ASYNC else generate
