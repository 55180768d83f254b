"""`python -m benchmarks.in_process NAME` measures one contender at the in-process work."""

import contextlib
import json
import os
import sys
from time import perf_counter
from typing import Any

import torch
import uvloop

from benchmarks.private_ray import private_ray
from benchmarks.work import SMALL, Figures, busy_cores, family, idle_percent, measure_echo, median_at_100_a_second


def chain_of(contender: str) -> Any:
    """Each environment can import only its own."""
    if contender == "aiodag":
        from benchmarks import chains

        return chains.chain
    from benchmarks.peers import compiled_graphs

    return compiled_graphs.chain


async def main(contender: str, chain: Any) -> Figures:
    figures = {}
    started = perf_counter()
    async with chain([{}], 1, 0) as call:
        await call(SMALL)
        figures["start"] = (perf_counter() - started) * 1e3
        figures["small_1"] = (await measure_echo(call, SMALL)).p50
    async with chain([{}] * 3, 32, 0) as call:
        alone, loaded = await measure_echo(call, SMALL), await measure_echo(call, SMALL, 32)
        figures |= {"small_3": alone.p50, "p99": alone.p99, "throughput": loaded.rate, "cpu": loaded.cpu}
        figures["sleeping"] = await median_at_100_a_second(lambda: call(SMALL))
        with busy_cores():
            crowded = await measure_echo(call, SMALL)
        figures |= {"crowded": crowded.p50, "crowded_p99": crowded.p99}
        figures["idle"] = await idle_percent()
        actors = [each for each in family() if each.pid != os.getpid() and "Echo" in each.name()]
        figures["memory"] = max(each.memory_info().rss for each in actors) / 1e6
    for name, value in (("tensor_16kb", torch.randn(4096)), ("tensor_4mb", torch.randn(1 << 20))):
        async with chain([{}] * 3, 1, value.nbytes) as call:
            figures[name] = (await measure_echo(call, value)).p50
    if contender != "aiodag":
        async with chain([{}], 1, 0, blocking=True) as call:
            figures["blocking"] = (await measure_echo(call, SMALL)).p50
    return figures


if __name__ == "__main__":
    torch.set_num_threads(1)
    chain = chain_of(sys.argv[1])
    with contextlib.nullcontext() if sys.argv[1] == "aiodag" else private_ray():
        print(json.dumps(uvloop.run(main(sys.argv[1], chain))))
