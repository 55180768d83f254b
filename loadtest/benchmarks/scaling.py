"""`python -m benchmarks.scaling` measures how cost grows with ten times the work."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any

import numpy
import uvloop

import aiodag
from benchmarks.chains import declare, echo_graph, stream_graph
from benchmarks.turns import medians_in_turns
from benchmarks.work import SMALL, Figures, Timing, measure

_SCALES = (1, 10)
_ITEMS = 100
_TURNS = 4
_TURN_SECONDS = 0.4


def _fan_out(width: int) -> Any:
    with aiodag.InputNode() as inp:
        source = declare().echo.bind(inp)
        return aiodag.MultiOutputNode([declare().echo.bind(source) for _ in range(width)])


async def _timed(dag: aiodag.Dag, value: Any, expected: Any, callers: int = 1) -> Timing:
    numpy.testing.assert_array_equal(await dag.execute(value), expected, strict=True)
    return await measure(lambda: dag.execute(value), callers, _TURN_SECONDS)


async def _alone(dag: aiodag.Dag, scale: int) -> float:
    return (await _timed(dag, SMALL, SMALL)).p50


async def _loaded(dag: aiodag.Dag, scale: int) -> float:
    return (await _timed(dag, SMALL, SMALL, 256)).cpu


async def _fanned_out(dag: aiodag.Dag, scale: int) -> float:
    return (await _timed(dag, SMALL, [SMALL] * 3 * scale)).p50


async def _payload(dag: aiodag.Dag, scale: int) -> float:
    array = numpy.ones(scale << 20, "f4")
    return (await _timed(dag, array, array)).p50


async def _callers(dag: aiodag.Dag, scale: int) -> float:
    return (await _timed(dag, SMALL, SMALL, 32 * scale)).p50


async def _streams(dag: aiodag.Dag, scale: int) -> float:
    async def read() -> None:
        if [item["id"] async for item in dag.stream(count=_ITEMS)] != list(range(_ITEMS)):
            raise AssertionError("a stream gave a wrong answer")

    return (await measure(lambda: asyncio.gather(*(read() for _ in range(25 * scale))), 1, _TURN_SECONDS)).p50


async def _in_turns(
    name: str, graph_at: Callable[[int], Any], figure_at: Callable[[aiodag.Dag, int], Awaitable[float]]
) -> Figures:
    async with contextlib.AsyncExitStack() as stack:
        dags = {scale: await stack.enter_async_context(aiodag.compile(graph_at(scale))) for scale in _SCALES}
        work = {f"{name}_{scale}": functools.partial(figure_at, dag, scale) for scale, dag in dags.items()}
        return await medians_in_turns(work, _TURNS, 1)


async def main() -> Figures:
    return (
        await _in_turns("stages", lambda scale: echo_graph(3 * scale), _alone)
        | await _in_turns("loaded_stages", lambda scale: echo_graph(3 * scale), _loaded)
        | await _in_turns("fan_out", lambda scale: _fan_out(3 * scale), _fanned_out)
        | await _in_turns("payload", lambda _: echo_graph(3), _payload)
        | await _in_turns("callers", lambda _: echo_graph(3), _callers)
        | await _in_turns("streams", lambda _: stream_graph(), _streams)
    )


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
