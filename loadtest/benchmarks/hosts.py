"""`python -m benchmarks.hosts NAME` measures one contender on two Ray nodes.

Stages alternate between the nodes, the first on the one that the driver is not on, so every hop crosses.
"""

import json
import sys
from typing import Any

import torch
import uvloop

from benchmarks.in_process import chain_of
from benchmarks.private_ray import private_ray, second_node
from benchmarks.work import SMALL, Figures, measure_echo

_NODES = [{"far": 1.0}, {"node:__internal_head__": 0.01}]


async def echoes(chain: Any) -> Figures:
    figures, large = {}, torch.randn(1 << 20)
    for name, value, size in (("small", SMALL, 0), ("tensor_4mb", large, large.nbytes)):
        async with chain((_NODES * 2)[:3], 1, size) as call:
            figures[name] = (await measure_echo(call, value)).p50
    return figures


async def own_work() -> Figures:
    import aiodag
    from benchmarks.chains import declare, graph_through

    actors = [declare(ray_options={"resources": each}) for each in _NODES * 16]
    async with aiodag.compile(graph_through(actors[:3], nap_seconds=0.01)) as dag:
        figures = {"pipeline": (await measure_echo(dag.execute, bytes(1 << 20), 5)).rate}
    async with aiodag.compile(graph_through(actors)):
        for length in (8, 16, 32):
            async with aiodag.compile(graph_through(actors[:length])) as dag:
                figures[f"hop_{length}"] = (await measure_echo(dag.execute, SMALL)).p50 / (length + 1)
    return figures


async def main(contender: str, chain: Any) -> Figures:
    return await echoes(chain) | (await own_work() if contender == "aiodag" else {})


if __name__ == "__main__":
    torch.set_num_threads(1)
    chain = chain_of(sys.argv[1])
    with private_ray() as cluster, second_node(cluster):
        print(json.dumps(uvloop.run(main(sys.argv[1], chain))))
