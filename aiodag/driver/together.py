"""Running coroutines side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any


async def all_or_none(awaitables: Iterable[Awaitable[Any]]) -> None:
    """The first error cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
