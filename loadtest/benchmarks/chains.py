"""Chains of echo stages, built by each contender."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiodag

Call = Callable[[Any], Awaitable[Any]]

SMALL = {"id": 1, "text": "hello"}


@aiodag.actor
class Echo:
    def echo(self, value: Any) -> Any:
        return value

    def first(self, data: bytes, count: int = 0, name: str = "", scale: float = 1.0) -> bytes:
        return data


def aiodag_graph(stages: int) -> Any:
    with aiodag.InputNode() as inp:
        node = inp
        for _ in range(stages):
            node = Echo.bind().echo.bind(node)  # type: ignore[attr-defined]
    return node


@contextlib.asynccontextmanager
async def aiodag_chain(stages: int, callers: int, value_bytes: int) -> AsyncIterator[Call]:
    """With default settings, whatever the work."""
    async with aiodag.compile(aiodag_graph(stages)) as dag:
        yield dag.execute


@contextlib.asynccontextmanager
async def ray_chain(stages: int, callers: int, value_bytes: int) -> AsyncIterator[Call]:
    """Compiled Graphs' asyncio path, with room for twice the callers and a buffer that fits the value."""
    import ray
    from ray.dag import InputNode

    @ray.remote(num_cpus=0)
    class RayEcho:
        def echo(self, value: Any) -> Any:
            return value

    if not ray.is_initialized():
        ray.init(address="auto", logging_level="error")
    actors = [RayEcho.remote() for _ in range(stages)]  # type: ignore[attr-defined]
    with InputNode() as inp:
        node = inp
        for actor in actors:
            node = actor.echo.bind(node)
    dag = node.experimental_compile(
        enable_asyncio=True, _max_inflight_executions=2 * callers, _buffer_size_bytes=value_bytes + (1 << 20)
    )

    async def call(value: Any) -> Any:
        return await (await dag.execute_async(value))

    try:
        yield call
    finally:
        dag.teardown(kill_actors=True)


CHAINS = {"aiodag": aiodag_chain, "ray": ray_chain}

echo = aiodag_graph(3)
"""What `aiodag serve` serves."""
