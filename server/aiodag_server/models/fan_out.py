"""Makes a request of each value in a list, so that batches form across callers and replicas share the list."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import aiodag

_WINDOW = 128
"""One call has this many requests out at a time, which is enough to have the next batch ready."""


async def for_each(values: list[Any], execute: Callable[[Any], asyncio.Future[Any]]) -> list[Any]:
    if isinstance(values, str):  # From another flow, which HTTP does not check.
        raise aiodag.InvalidInputError("a list of texts is needed, and each letter of this one would be taken for one")
    results = []
    running: deque[asyncio.Future[Any]] = deque()
    try:
        for value in values:
            if len(running) == _WINDOW:
                results.append(await running.popleft())
            running.append(execute(value))
        while running:
            results.append(await running.popleft())
    finally:
        abandon(running)  # Only the first failure is reported.
    return results


def abandon(futures: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel them, and keep asyncio from logging the errors of those that have failed already."""
    for future in futures:
        if not (future.cancel() or future.cancelled()):
            future.exception()
