"""Contenders that take short turns, so that a noisy machine disturbs all of them alike."""

import statistics
from collections.abc import Awaitable, Callable, Mapping


async def medians_in_turns(
    work: Mapping[str, Callable[[], Awaitable[float]]], turns: int, repeats: int
) -> dict[str, float]:
    """Each function gives one measurement, and is called `repeats` times in a turn. One more turn warms up."""
    figures: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + turns):
        for name, measure in work.items():
            figures[name] += [await measure() for _ in range(repeats)]
    return {name: statistics.median(each[repeats:]) for name, each in figures.items()}
