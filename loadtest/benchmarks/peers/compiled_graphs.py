"""Runs Ray Compiled Graphs, with room for twice the callers and a buffer that fits the value."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from benchmarks.work import Call

_SETTINGS = {
    # Its asyncio path waits this limit out on every teardown.
    "RAY_CGRAPH_teardown_timeout": "1",
    # Without it Ray takes six times as long over a large tensor.
    "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1",
}
# Its workers load Ray first, but inherit them.
if "ray" in sys.modules and not _SETTINGS.items() <= os.environ.items():
    raise ImportError("import this before Ray, which reads these settings only once")
os.environ.update(_SETTINGS)


class Echo:
    def echo(self, value: Any) -> Any:
        return value


@contextlib.asynccontextmanager
async def chain(
    stages: Sequence[Mapping[str, float]], callers: int, value_bytes: int, blocking: bool = False
) -> AsyncIterator[Call]:
    import ray
    from ray.dag import InputNode

    actors = [ray.remote(num_cpus=0, resources=dict(each))(Echo).remote() for each in stages]
    with InputNode() as inp:
        node = inp
        for actor in actors:
            node = actor.echo.bind(node)
    dag = node.experimental_compile(
        enable_asyncio=not blocking, _max_inflight_executions=2 * callers, _buffer_size_bytes=value_bytes + (1 << 20)
    )

    async def call(value: Any) -> Any:
        return await (await dag.execute_async(value))

    async def call_blocking(value: Any) -> Any:
        return dag.execute(value).get()

    try:
        yield call_blocking if blocking else call
    finally:
        dag.teardown(kill_actors=True)
