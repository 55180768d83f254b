"""`python -m benchmarks.costs` prints what aiodag costs by itself."""

import asyncio
import json
import os
import statistics
from time import perf_counter
from typing import Any

import psutil
import uvloop

import aiodag
from benchmarks.chains import declare, echo_graph
from benchmarks.work import SMALL, cpu_seconds, family, idle_percent

_MILLION = 1_000_000


def _pids(dag: aiodag.Dag) -> list[Any]:
    return [os.getpid(), *(actor.pid for actor in dag.stats().actors.values())]


def _megabytes(pids: list[Any]) -> float:
    return float(sum(psutil.Process(pid).memory_info().rss for pid in pids)) / 1e6


async def arguments() -> dict[str, float]:
    """The two graphs share their actor, and take turns request by request."""
    actor = declare()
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
    return {"one_argument": one_us, "several_arguments": several_us}


async def start_up() -> dict[str, float]:
    started = perf_counter()
    async with aiodag.compile(echo_graph(1)) as dag:
        await dag.execute(SMALL)
        return {"start_seconds": perf_counter() - started, "actor_megabytes": _megabytes(_pids(dag)[1:])}


async def idle() -> dict[str, float]:
    async with aiodag.compile(echo_graph(8)) as dag:
        await dag.execute(SMALL)
        return {"idle_percent": await idle_percent()}


async def light_load() -> dict[str, float]:
    stages, requests = 3, 400
    async with aiodag.compile(echo_graph(stages)) as dag:
        before, started = cpu_seconds(family()), perf_counter()
        for number in range(requests):
            await asyncio.sleep(started + number / 100 - perf_counter())
            await dag.execute(SMALL)
        return {"hop_cpu": (cpu_seconds(family()) - before) / requests / (stages + 1) * 1e6}


async def growth() -> dict[str, float]:
    async def send(requests: int) -> None:
        for _ in range(requests // 200):
            await asyncio.gather(*(dag.execute(SMALL) for _ in range(200)))

    async with aiodag.compile(echo_graph(3)) as dag:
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
