"""Kills the served actors, and times the recovery as a client sees it."""

import asyncio
import os
import random
import signal
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import aiohttp

from chaos.graphs import SPARED
from chaos.traffic import HANG_SECONDS

_DOUBLE_SHARE = 0.15


@dataclass(frozen=True)
class Kill:
    noticed: float
    """The server's stats showed the death after this many seconds."""
    recovered: float
    """The replica was up, and its graph ready, after this many seconds."""
    start_up: float


class Figures:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def of(self, graph: str) -> Any:
        async with self._session.get(f"/graphs/{graph}") as response:
            return (await response.json())["stats"]

    async def until(self, graph: str, condition: Callable[[Any], object], every: float) -> Any:
        async with asyncio.timeout(HANG_SECONDS):
            while not condition(stats := await self.of(graph)):
                await asyncio.sleep(every)
        return stats


async def _kill(figures: Figures, graph: str, actor: str, rng: random.Random) -> Kill:
    def pids(stats: Any) -> Any:
        return stats["actors"][actor]["pids"]

    os.kill(victim := rng.choice(pids(await figures.of(graph))), signal.SIGKILL)
    killed = perf_counter()
    await figures.until(graph, lambda stats: victim not in pids(stats), 0.001)
    noticed = perf_counter() - killed
    stats = await figures.until(graph, lambda stats: stats["ready"] and all(pids(stats)), 0.02)
    return Kill(noticed, perf_counter() - killed, stats["actors"][actor]["start_seconds"])


async def keep_killing(figures: Figures, graphs: list[str], rng: random.Random, seconds: float) -> list[Kill]:
    homes = {actor: graph for graph in graphs for actor in (await figures.of(graph))["actors"] if actor != SPARED}
    kills, end = [], perf_counter() + seconds
    while perf_counter() < end:
        await asyncio.sleep(rng.uniform(0, 1.5))
        victims = rng.sample(list(homes), 1)
        # Two of one graph would each be charged for the other's start-up.
        if rng.random() < _DOUBLE_SHARE:
            apart = [actor for actor in homes if actor.startswith("rank") != victims[0].startswith("rank")]
            victims.append(rng.choice(apart))
        kills += await asyncio.gather(*(_kill(figures, homes[actor], actor, rng) for actor in victims))
    return kills
