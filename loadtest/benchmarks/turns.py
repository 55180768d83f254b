"""Contenders that take short turns, so that a noisy machine disturbs all of them alike."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Iterable, Mapping
from time import perf_counter
from typing import Any


async def medians_in_turns(
    work: Mapping[str, Callable[[], Awaitable[float]]], turns: int, repeats: int
) -> dict[str, float]:
    """Each function gives one measurement, and is called `repeats` times in a turn. One more turn warms up."""
    figures: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + turns):
        for name, measure in work.items():
            figures[name] += [await measure() for _ in range(repeats)]
    return {name: statistics.median(each[repeats:]) for name, each in figures.items()}


async def rate_of(clients: int, requests: Iterable[Any], send: Callable[[Any], Awaitable[int]]) -> float:
    """Units of work a second, with each client taking the next request as it becomes free."""
    waiting = iter(requests)

    async def client() -> int:
        return sum([await send(each) for each in waiting])

    started = perf_counter()
    return sum(await asyncio.gather(*(client() for _ in range(clients)))) / (perf_counter() - started)
