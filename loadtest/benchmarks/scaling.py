"""How cost grows with ten times the work: `python -m benchmarks.scaling` prints the time for each size."""

import asyncio
import json
from typing import Any

import numpy
import uvloop

import aiodag
from benchmarks.chains import declare, echo_graph, stream_graph
from benchmarks.work import SMALL, Figures, measure, measure_echo

_ITEMS = 100


def _fan_out(width: int) -> Any:
    with aiodag.InputNode() as inp:
        source = declare().echo.bind(inp)
        return aiodag.MultiOutputNode([declare().echo.bind(source) for _ in range(width)])


async def at_scale(scale: int) -> Figures:
    async with aiodag.compile(echo_graph(3 * scale)) as dag:
        figures = {"stages": (await measure_echo(dag.execute, SMALL)).p50}
    async with aiodag.compile(_fan_out(3 * scale)) as dag:
        if await dag.execute(SMALL) != [SMALL] * 3 * scale:
            raise AssertionError("the fan-out gave a wrong answer")
        figures["fan_out"] = (await measure(lambda: dag.execute(SMALL))).p50
    async with aiodag.compile(echo_graph(3)) as dag:
        array = numpy.ones(scale << 20, "f4")
        numpy.testing.assert_array_equal(await dag.execute(array), array)
        figures["payload"] = (await measure(lambda: dag.execute(array))).p50
        figures["callers"] = (await measure_echo(dag.execute, SMALL, 32 * scale)).p50
    async with aiodag.compile(stream_graph()) as dag:

        async def read() -> None:
            if [item["id"] async for item in dag.stream(count=_ITEMS)] != list(range(_ITEMS)):
                raise AssertionError("a stream gave a wrong answer")

        figures["streams"] = (await measure(lambda: asyncio.gather(*(read() for _ in range(25 * scale))))).p50
    return {f"{name}_{scale}": value for name, value in figures.items()}


async def main() -> Figures:
    return await at_scale(1) | await at_scale(10)


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
