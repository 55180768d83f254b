"""`python -m benchmarks.changes` measures scaling, autoscaling, a broken replica and a second front end."""

import asyncio
import itertools
import json
import os
import random
import statistics
from time import perf_counter
from typing import Any

import uvloop

import aiodag
from benchmarks.chains import declare, graph_through
from benchmarks.over_http import wrk
from benchmarks.servers import server
from benchmarks.work import SMALL, Figures, measure

_NAP_SECONDS = 0.02


@aiodag.actor(replicas=2)
class Breakable:
    def run(self, broken: int | None) -> None:
        if broken == os.getpid():
            raise RuntimeError("this replica is broken")


@aiodag.flow(echo=graph_through([declare()]))
async def computing(echo: aiodag.Dag, id: int, text: str) -> Any:
    return await echo.execute(sum(number * number % 7 for number in range(50_000)))


async def _replicas() -> Figures:
    async with aiodag.compile(graph_through([slow := declare()], _NAP_SECONDS)) as dag:
        one = await measure(lambda: dag.execute(SMALL), 64, 3)
        await dag.scale(slow, 4)
        return {"replicas_baseline": one.rate, "replicas": (await measure(lambda: dag.execute(SMALL), 64, 3)).rate}


async def _autoscaling() -> Figures:
    rule = aiodag.Autoscale(min=1, max=10, target=2, down_after=2)
    async with aiodag.compile(graph_through([declare(name="slow", replicas=rule)], _NAP_SECONDS)) as dag:
        await measure(lambda: dag.execute(SMALL), 2, 2)
        spike, started = asyncio.create_task(measure(lambda: dag.execute(SMALL), 20, 6)), perf_counter()
        while (actor := dag.stats().actors["slow"]).ready_replicas < rule.max and not spike.done():
            await asyncio.sleep(0.01)
        seconds = perf_counter() - started - actor.start_seconds
        await spike
        # The arrivals are random, and need two and a half replicas.
        rng, counts, futures, due = random.Random(0), [], [], (started := perf_counter())
        while due < started + 35:
            await asyncio.sleep((due := due + rng.expovariate(2.5 / _NAP_SECONDS)) - perf_counter())
            futures.append(dag.execute(SMALL))
            if due > started + 15 and len(futures) % 10 == 0:
                counts.append(dag.stats().actors["slow"].wanted_replicas)
        await asyncio.gather(*futures)
    return {"spike_seconds": seconds, "flaps": sum(one != other for one, other in itertools.pairwise(counts))}


async def _broken_replica() -> Figures:
    with aiodag.InputNode() as inp:
        graph = Breakable.bind().run.bind(inp)  # type: ignore[attr-defined]
    failed: list[bool] = []

    async def call() -> None:
        await asyncio.wait([future := dag.execute(broken)])
        failed.append(future.exception() is not None)

    async with aiodag.compile(graph) as dag:
        broken = None
        await measure(call, 16, 1)
        broken = dag.stats().actors["Breakable"].pid
        await measure(call, 16, 1)
        failed.clear()
        await measure(call, 16, 2)
    return {"failed_percent": 100 * sum(failed) / len(failed)}


def _front_ends() -> Figures:
    """The two servers take short turns, because a shared machine drifts."""
    arguments = ["aiodag_server.cli", "serve", "benchmarks.changes:computing"]
    with server(arguments, "/readyz") as (one, _), server([*arguments, "--workers=2"], "/readyz") as (two, _):
        turns = [[wrk(f"{root}/graphs/computing", 16, 1)[2] for root in (one, two)] for _ in range(16)]
    baseline, ours = map(statistics.fmean, zip(*turns[1:], strict=True))
    return {"front_ends_baseline": baseline, "front_ends": ours}


def main() -> Figures:
    figures = _front_ends()
    for part in (_replicas, _autoscaling, _broken_replica):
        figures |= uvloop.run(part())
    return figures


if __name__ == "__main__":
    print(json.dumps(main()))
