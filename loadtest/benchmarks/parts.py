"""`python -m benchmarks.parts` measures what compilation, rings, the direct encoding and handing on each gain.

Each is measured beside the same work without it, in short turns.
"""

import asyncio
import contextlib
import functools
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from unittest import mock

import torch
import uvloop

import aiodag
from aiodag.transport import rings
from benchmarks import over_http
from benchmarks.chains import echo_graph, graph_through
from benchmarks.servers import server
from benchmarks.turns import medians_in_turns
from benchmarks.work import CONNECTIONS, SMALL, Figures, measure

_TURNS = 6
_TURN_SECONDS = 0.3
_UNCOMPILED = {"AIODAG_COMPILED": "0"}

Measure = Callable[[], Awaitable[float]]


@aiodag.actor
class OnSockets:
    def __init__(self) -> None:
        rings.AVAILABLE = False

    def echo(self, value: Any) -> Any:
        return value


@aiodag.actor
class Keeper:
    def echo(self, value: Any) -> Any:
        self.kept = value
        return value


def _chain(actor: Any) -> aiodag.Dag:
    return aiodag.compile(graph_through([actor.bind() for _ in range(3)]))


@contextlib.asynccontextmanager
async def _chain_on_sockets() -> AsyncIterator[aiodag.Dag]:
    with mock.patch.object(rings, "AVAILABLE", False):
        await (dag := await _chain(OnSockets)).execute(SMALL)
    async with dag:
        yield dag


async def _figure(dag: aiodag.Dag, value: Any, callers: int = 1) -> float:
    timing = await measure(lambda: dag.execute(value), callers, _TURN_SECONDS)
    return timing.p50 if callers == 1 else timing.rate


async def _answer_questions() -> None:
    """The uncompiled form needs a driver of its own. It is told a number of callers, and prints its figure."""
    async with _chain_on_sockets() as dag:
        while line := sys.stdin.readline():
            print(await _figure(dag, SMALL, int(line)), flush=True)


@contextlib.asynccontextmanager
async def _uncompiled_driver() -> AsyncIterator[Callable[[int], Awaitable[float]]]:
    pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-m", "benchmarks.parts", "uncompiled"]
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | _UNCOMPILED, stdin=pipe, stdout=pipe)

    async def ask(callers: int) -> float:
        assert process.stdin and process.stdout
        process.stdin.write(b"%d\n" % callers)
        return float(await process.stdout.readline())

    try:
        yield ask
    finally:
        assert process.stdin
        process.stdin.close()
        await process.wait()


async def _in_process() -> Figures:
    small, large = torch.randn(4096), torch.randn(1 << 20)
    async with (
        aiodag.compile(echo_graph(3)) as whole,
        _chain_on_sockets() as on_sockets,
        _chain(Keeper) as keeping,
        _uncompiled_driver() as uncompiled,
    ):
        work: dict[str, Measure] = {}
        for name, callers in (("p50", 1), ("rate", 32)):
            work[f"uncompiled_{name}"] = functools.partial(uncompiled, callers)
            work[f"sockets_{name}"] = functools.partial(_figure, on_sockets, SMALL, callers)
            work[f"rings_{name}"] = functools.partial(_figure, whole, SMALL, callers)
        # A set is the cheapest thing that the direct encoding leaves to the pickler.
        work["direct"] = functools.partial(_figure, whole, {"image": small, "tags": ()})
        work["direct_baseline"] = functools.partial(_figure, whole, {"image": small, "tags": set()})
        work["handover"] = functools.partial(_figure, whole, large)
        work["handover_baseline"] = functools.partial(_figure, keeping, large)
        return await medians_in_turns(work, _TURNS, 1)


async def _over_http() -> Figures:
    async def rate(root: str) -> float:
        return over_http.wrk(f"{root}/graphs/echo", CONNECTIONS, 1)[2]

    with (
        server(over_http.OURS, "/readyz") as (compiled, _),
        server(over_http.OURS, "/readyz", os.environ | _UNCOMPILED) as (uncompiled, _),
    ):
        work = {"http": functools.partial(rate, compiled), "http_baseline": functools.partial(rate, uncompiled)}
        return await medians_in_turns(work, _TURNS, 1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        uvloop.run(_answer_questions())
    else:
        print(json.dumps(uvloop.run(_in_process()) | uvloop.run(_over_http())))
