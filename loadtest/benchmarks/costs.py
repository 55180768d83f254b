"""What aiodag costs by itself: `python -m benchmarks.costs` prints the figures."""

import asyncio
import json
import os
import statistics
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import uvloop

import aiodag
from benchmarks.chains import SMALL, Echo, aiodag_graph

_MILLION = 1_000_000


def _pids(dag: aiodag.Dag) -> list[Any]:
    return [os.getpid(), *(actor.pid for actor in dag.stats().actors.values())]


def _cpu_seconds(dag: aiodag.Dag) -> float:
    """From the scheduler's own counters, which are finer than clock ticks."""
    files = [file for pid in _pids(dag) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def _megabytes(pids: list[Any]) -> float:
    return float(sum(psutil.Process(pid).memory_info().rss for pid in pids)) / 1e6


async def arguments() -> dict[str, float]:
    """The two graphs share their actor, and take turns request by request."""
    actor = Echo.bind()  # type: ignore[attr-defined]
    with aiodag.InputNode() as inp:
        one = actor.first.bind(inp)
    with aiodag.InputNode() as inp:
        several = actor.first.bind(inp[0], inp[1], name=inp.name, scale=inp.scale)
    times: tuple[list[float], list[float]] = ([], [])
    async with aiodag.compile(one) as first, aiodag.compile(several) as second:
        for _ in range(10_000):
            started = perf_counter()
            await first.execute(b"hello")
            between = perf_counter()
            await second.execute(b"hello", 3, name="x", scale=0.5)
            times[1].append(perf_counter() - between)
            times[0].append(between - started)
    one_us, several_us = (statistics.median(each) * 1e6 for each in times)
    return {"one_argument": one_us, "several_arguments": several_us, "arguments_ratio": several_us / one_us}


async def start_up() -> dict[str, float]:
    started = perf_counter()
    async with aiodag.compile(aiodag_graph(1)) as dag:
        await dag.execute(SMALL)
        return {"start_seconds": perf_counter() - started, "actor_megabytes": _megabytes(_pids(dag)[1:])}


async def idle() -> dict[str, float]:
    async with aiodag.compile(aiodag_graph(8)) as dag:
        await dag.execute(SMALL)
        await asyncio.sleep(1)
        before = _cpu_seconds(dag)
        await asyncio.sleep(3)
        return {"idle_percent": (_cpu_seconds(dag) - before) / 3 * 100}


async def light_load() -> dict[str, float]:
    stages, requests = 3, 400
    async with aiodag.compile(aiodag_graph(stages)) as dag:
        before, started = _cpu_seconds(dag), perf_counter()
        for number in range(requests):
            await asyncio.sleep(started + number / 100 - perf_counter())
            await dag.execute(SMALL)
        return {"hop_cpu": (_cpu_seconds(dag) - before) / requests / (stages + 1) * 1e6}


async def growth() -> dict[str, float]:
    async def send(requests: int) -> None:
        for _ in range(requests // 200):
            await asyncio.gather(*(dag.execute(SMALL) for _ in range(200)))

    async with aiodag.compile(aiodag_graph(3)) as dag:
        await send(20_000)
        before = _megabytes(_pids(dag))
        await send(_MILLION)
        return {"growth_megabytes": _megabytes(_pids(dag)) - before}


async def main() -> dict[str, float]:
    figures: dict[str, float] = {}
    for part in (arguments, start_up, idle, light_load, growth):
        figures |= await part()
    return figures


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
