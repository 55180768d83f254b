"""`python -m benchmarks.live` measures live input over WebSockets, priorities and `spread()`."""

import asyncio
import contextlib
import json
import random
import statistics
from collections.abc import AsyncIterator
from time import perf_counter
from typing import Any

import aiohttp
import uvloop

import aiodag
from benchmarks.chains import declare, graph_through
from benchmarks.servers import server
from benchmarks.turns import medians_in_turns
from benchmarks.work import SMALL, Figures, measure

_CHUNK = bytes(3200)
"""This is a tenth of a second of speech."""
_SOCKETS, _CHUNKS_A_SECOND, _SECONDS = 200, 10, 10
_NAP_SECONDS = 0.02


def _chain(stages: list[Any], is_live: bool) -> Any:
    with aiodag.InputNode() as inp:
        node = aiodag.streamed(inp.data) if is_live else inp.data
        for stage in stages:
            node = stage.first.bind(node)
    return node


_stages = [declare() for _ in range(3)]
served = {"live": _chain(_stages, is_live=True), "whole": _chain(_stages, is_live=False)}


@contextlib.asynccontextmanager
async def _socket(session: aiohttp.ClientSession) -> AsyncIterator[Any]:
    async with session.ws_connect("/graphs/live") as socket:
        await socket.send_str("{}")
        yield socket


def _check(answer: bytes, expected: bytes) -> None:
    if answer != expected:
        raise AssertionError("a chunk came back changed, or out of order")


async def _round_trips(session: aiohttp.ClientSession) -> Figures:
    async def post() -> None:
        async with session.post("/graphs/whole", data=_CHUNK, headers={"accept": "audio/l16"}) as response:
            _check(await response.read(), _CHUNK)

    async def chunk() -> None:
        await socket.send_bytes(_CHUNK)
        _check(await socket.receive_bytes(), _CHUNK)

    async def median(send: Any) -> float:
        return (await measure(send, seconds=0.4)).p50

    async with _socket(session) as socket:
        return await medians_in_turns({"chunk": lambda: median(chunk), "chunk_baseline": lambda: median(post)}, 7, 1)


async def _many_sockets(session: aiohttp.ClientSession) -> Figures:
    """Each chunk is sent when it is due, and timed from then, so a server that falls behind shows it."""
    start, latencies = perf_counter() + 2, []

    async def talk(number: int) -> None:
        times = [start + (at + number / _SOCKETS) / _CHUNKS_A_SECOND for at in range(_SECONDS * _CHUNKS_A_SECOND)]

        async def send() -> None:
            for due in times:
                await asyncio.sleep(due - perf_counter())
                await socket.send_bytes(b"%f" % due + _CHUNK)

        async with _socket(session) as socket, asyncio.TaskGroup() as group:
            group.create_task(send())
            for due in times:
                _check(await socket.receive_bytes(), b"%f" % due + _CHUNK)
                latencies.append(perf_counter() - due)

    await asyncio.gather(*map(talk, range(_SOCKETS)))
    return {"sockets_p99": statistics.quantiles(latencies, n=100)[-1] * 1e3}


async def _over_sockets() -> Figures:
    with server(["aiodag_server.cli", "serve", "benchmarks.live:served"], "/readyz") as (url, _):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            return await _round_trips(session) | await _many_sockets(session)


async def _priorities() -> Figures:
    """At worst, an urgent request waits for one call at each stage. It then takes twice as long as it does alone."""
    async with aiodag.compile(graph_through([declare() for _ in range(3)], _NAP_SECONDS), max_queued=1024) as dag:

        async def urgent() -> float:
            aiodag.priority.set(-1)
            latencies, chance = [], random.Random(0)
            for _ in range(40):
                await asyncio.sleep(chance.uniform(0, _NAP_SECONDS))
                started = perf_counter()
                await dag.execute(SMALL)
                latencies.append(perf_counter() - started)
            return max(latencies) * 1e3

        async def overload() -> None:
            due = perf_counter()
            while True:
                await asyncio.sleep((due := due + _NAP_SECONDS / 5) - perf_counter())
                futures.append(dag.execute(SMALL))

        futures: list[asyncio.Future[Any]] = []
        alone, load = await asyncio.create_task(urgent()), asyncio.create_task(overload())
        while not dag.is_full:
            await asyncio.sleep(0.1)
        loaded = await asyncio.create_task(urgent())
        for each in (load, *futures):
            each.cancel()
        await asyncio.gather(load, *futures, return_exceptions=True)
    return {"urgent": loaded, "urgent_baseline": alone}


async def _spreading() -> Figures:
    source, slow = declare(), declare(replicas=4)

    def graph(is_spread: bool) -> Any:
        with aiodag.InputNode():
            node = slow.nap.bind(source.repeat.bind(16), _NAP_SECONDS)
            return node.spread() if is_spread else node

    async def timed(dag: aiodag.Dag) -> float:
        started, items = perf_counter(), await dag.execute()
        if [each["id"] for each in items] != list(range(16)):
            raise AssertionError("the items are out of order")
        return (perf_counter() - started) * 1e3

    async with aiodag.compile(graph(True)) as spread, aiodag.compile(graph(False)) as plain:
        return await medians_in_turns({"spread": lambda: timed(spread), "spread_baseline": lambda: timed(plain)}, 7, 1)


async def main() -> Figures:
    return await _over_sockets() | await _priorities() | await _spreading()


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
