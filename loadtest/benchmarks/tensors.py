"""Transfers, collectives and barriers beside their baselines: `python -m benchmarks.tensors` prints the figures.

Two processes pass a tensor back and forth, or reduce it again and again. A figure is the time of one such step.
"""

import asyncio
import json
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
import uvloop

import aiodag
from benchmarks.chains import declare, echo_graph
from benchmarks.turns import medians_in_turns
from benchmarks.work import SMALL

STEPS = 16
ON_GPUS = torch.cuda.device_count() >= 4
DEVICE = "cuda" if ON_GPUS else "cpu"


@aiodag.actor
class Holder:
    def __init__(self, megabytes: int, device: str) -> None:
        self.tensor = torch.ones(megabytes << 18, device=device)

    def give(self) -> torch.Tensor:
        return self.tensor

    def echo(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def last(self, tensor: torch.Tensor) -> float:
        return float(tensor[-1])


@aiodag.actor(ranks=2, num_gpus=int(ON_GPUS))
class Bare:
    """torch.distributed at its best: in place, in a buffer that is reused. It times itself."""

    def __init__(self) -> None:
        self.tensor = torch.zeros(1 << 20, device=DEVICE)

    def seconds(self, reducing: bool) -> float:
        rank = dist.get_rank()
        dist.barrier()
        started = perf_counter()
        for step in range(STEPS):
            if reducing:
                dist.all_reduce(self.tensor)
            else:
                (dist.send if step % 2 == rank else dist.recv)(self.tensor, 1 - rank)
        float(self.tensor[-1])
        return perf_counter() - started


def _holders(megabytes: int, device: str, gpus: float) -> list[Any]:
    return [Holder.options(num_gpus=gpus).bind(megabytes, device) for _ in range(2)]  # type: ignore[attr-defined]


def _transfers(holders: list[Any], transport: str) -> Any:
    hint = aiodag.TorchTensorType(transport=transport)
    with aiodag.InputNode():
        node = holders[0].give.bind().with_type_hint(hint)
        for step in range(1, STEPS):
            node = holders[step % 2].echo.bind(node).with_type_hint(hint)
        return holders[0].last.bind(node)


def _allreduces(holders: list[Any]) -> Any:
    with aiodag.InputNode():
        nodes = [each.give.bind() for each in holders]
        for _ in range(STEPS):
            nodes = aiodag.collective.allreduce.bind(nodes)
        return holders[0].last.bind(nodes[0])


async def _seconds(dag: aiodag.Dag, expected: Any, *args: Any) -> float:
    started = perf_counter()
    if await dag.execute(*args) != expected:
        raise AssertionError("aiodag gave a wrong answer")
    return perf_counter() - started


async def _seconds_each(dag: aiodag.Dag, expected: Any, requests: int) -> float:
    return max(await asyncio.gather(*(_seconds(dag, expected) for _ in range(requests)))) / requests


async def beside_bare() -> dict[str, float]:
    holders = _holders(4, DEVICE, int(ON_GPUS))
    with aiodag.InputNode() as inp:
        timed = Bare.bind().seconds.bind(inp)  # type: ignore[attr-defined]
    async with (
        aiodag.compile(timed) as bare,
        aiodag.compile(_transfers(holders, "nccl" if ON_GPUS else "gloo")) as transfers,
        aiodag.compile(_allreduces(holders)) as allreduces,
    ):
        work = {
            "transfer": lambda: _seconds(transfers, 1),
            "overlapped": lambda: _seconds_each(transfers, 1, 4),
            "transfer_baseline": lambda: bare.execute(False),
            "allreduce": lambda: _seconds(allreduces, 2**STEPS),
            "allreduce_baseline": lambda: bare.execute(True),
        }
        return {name: each / STEPS * 1e6 for name, each in (await medians_in_turns(work, 12, 1)).items()}


async def barrier() -> dict[str, float]:
    with aiodag.InputNode() as inp:
        arrived = [declare().echo.bind(inp) for _ in range(3)]
        passed = aiodag.collective.barrier.bind(arrived)[0]
    async with aiodag.compile(passed) as meeting, aiodag.compile(echo_graph(3)) as echo:
        work = {
            "barrier": lambda: _seconds(meeting, SMALL, SMALL),
            "barrier_baseline": lambda: _seconds(echo, SMALL, SMALL),
        }
        return {name: each * 1e6 for name, each in (await medians_in_turns(work, 10, 500)).items()}


async def cuda_ipc() -> dict[str, float]:
    holders = _holders(64, "cuda", 0.5)
    async with (
        aiodag.compile(_transfers(holders, "cuda_ipc")) as ipc,
        aiodag.compile(_transfers(holders, "shm")) as shm,
    ):
        work = {"cuda_ipc": lambda: _seconds(ipc, 1), "cuda_ipc_baseline": lambda: _seconds(shm, 1)}
        return {name: each / STEPS * 1e6 for name, each in (await medians_in_turns(work, 5, 1)).items()}


async def main() -> dict[str, float]:
    return await beside_bare() | await barrier() | (await cuda_ipc() if torch.cuda.is_available() else {})


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
