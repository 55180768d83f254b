"""These are aiodag's chains of echo stages, with default settings whatever the work."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import aiodag
from benchmarks.work import SMALL, Call


@aiodag.actor
class Echo:
    def echo(self, value: Any) -> Any:
        return value

    def add_one(self, value: Any) -> Any:
        return value + 1

    def first(self, data: bytes, count: int = 0, name: str = "", scale: float = 1.0) -> bytes:
        return data

    def nap(self, value: Any, seconds: float) -> Any:
        time.sleep(seconds)
        return value

    def repeat(self, count: int) -> Iterator[Any]:
        for number in range(count):
            yield SMALL | {"id": number}


def declare(**options: Any) -> Any:
    return Echo.options(**options).bind()  # type: ignore[attr-defined]


def graph_through(actors: Sequence[Any], nap_seconds: float = 0) -> Any:
    with aiodag.InputNode() as inp:
        node = inp
        for actor in actors:
            node = actor.nap.bind(node, nap_seconds) if nap_seconds else actor.echo.bind(node)
    return node


def echo_graph(stages: int) -> Any:
    return graph_through([declare() for _ in range(stages)])


def stream_graph() -> Any:
    with aiodag.InputNode() as inp:
        return declare().echo.bind(declare().echo.bind(declare().repeat.bind(inp.count)))


@contextlib.asynccontextmanager
async def chain(stages: Sequence[Mapping[str, float]], callers: int, value_bytes: int) -> AsyncIterator[Call]:
    """Each stage is the Ray resources that it asks for."""
    async with aiodag.compile(graph_through([declare(ray_options={"resources": each}) for each in stages])) as dag:
        yield dag.execute


served = {"echo": echo_graph(3), "stream": stream_graph()}
slow = graph_through([declare()], nap_seconds=0.002)
