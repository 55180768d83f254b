"""Transfers, collectives and barriers beside their baselines: `python -m benchmarks.tensors` prints the figures.

Two processes pass a tensor back and forth, or reduce it again and again. A figure is the time of one such step.
"""

import asyncio
import json
import os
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


@aiodag.actor
class Holder:
    def __init__(self, megabytes: int, device: str, poses_as_a_host: bool) -> None:
        if poses_as_a_host:  # NCCL refuses two ranks on one GPU of one host. aiodag does the same for Bare's ranks.
            os.environ["NCCL_HOSTID"] = str(os.getpid())
        self.tensor = torch.ones(megabytes << 18, device=device)

    def give(self) -> torch.Tensor:
        return self.tensor

    def echo(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def last(self, tensor: torch.Tensor) -> float:
        return float(tensor[-1])


@aiodag.actor(ranks=2)
class Bare:
    """This is torch.distributed at its best: in place, in a buffer that is reused. It times itself."""

    def __init__(self, megabytes: int, device: str) -> None:
        self.tensor = torch.zeros(megabytes << 18, device=device)
        self.barrier_tensor = torch.zeros(1, device=device)

    def seconds(self, reducing: bool, steps: int) -> float:
        rank = dist.get_rank()
        dist.all_reduce(self.barrier_tensor)
        float(self.barrier_tensor)
        started = perf_counter()
        for step in range(steps):
            if reducing:
                dist.all_reduce(self.tensor)
            else:
                (dist.send if step % 2 == rank else dist.recv)(self.tensor, 1 - rank)
        float(self.tensor[-1])
        return perf_counter() - started


def _holders(megabytes: int, device: str, gpus: float, poses_as_a_host: bool = False) -> list[Any]:
    declared = Holder.options(num_gpus=gpus)  # type: ignore[attr-defined]
    return [declared.bind(megabytes, device, poses_as_a_host) for _ in range(2)]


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


async def beside_bare(device: str, megabytes: int, turns: int) -> dict[str, float]:
    """On GPUs, both contenders get the same two. With only one, both are joined by NCCL's sockets."""
    gpus = 0.25 if device == "cuda" else 0
    holders = _holders(megabytes, device, gpus, poses_as_a_host=bool(gpus) and torch.cuda.device_count() < 2)
    with aiodag.InputNode() as inp:
        timed = Bare.options(num_gpus=gpus).bind(megabytes, device).seconds.bind(inp, STEPS)  # type: ignore[attr-defined]
    async with (
        aiodag.compile(timed) as bare,
        aiodag.compile(_transfers(holders, "nccl" if gpus else "gloo")) as transfers,
        aiodag.compile(_allreduces(holders)) as allreduces,
    ):
        work = {
            "transfer": lambda: _seconds(transfers, 1),
            "overlapped": lambda: _seconds_each(transfers, 1, 4),
            "transfer_baseline": lambda: bare.execute(False),
            "allreduce": lambda: _seconds(allreduces, 2**STEPS),
            "allreduce_baseline": lambda: bare.execute(True),
        }
        return {name: each / STEPS * 1e6 for name, each in (await medians_in_turns(work, turns, 1)).items()}


async def barrier() -> dict[str, float]:
    with aiodag.InputNode() as inp:
        arrived = [declare().echo.bind(inp) for _ in range(3)]
        passed = aiodag.collective.barrier.bind(arrived)[0]
    async with aiodag.compile(passed) as with_barrier, aiodag.compile(echo_graph(3)) as echo:
        work = {
            "barrier": lambda: _seconds(with_barrier, SMALL, SMALL),
            "barrier_baseline": lambda: _seconds(echo, SMALL, SMALL),
        }
        return {name: each * 1e6 for name, each in (await medians_in_turns(work, 10, 500)).items()}


async def cuda_ipc(megabytes: int, turns: int) -> dict[str, float]:
    holders = _holders(megabytes, "cuda", 0.5)
    async with (
        aiodag.compile(_transfers(holders, "cuda_ipc")) as ipc,
        aiodag.compile(_transfers(holders, "shm")) as shm,
    ):
        work = {"cuda_ipc": lambda: _seconds(ipc, 1), "cuda_ipc_baseline": lambda: _seconds(shm, 1)}
        return {name: each / STEPS * 1e6 for name, each in (await medians_in_turns(work, turns, 1)).items()}


async def main() -> dict[str, float]:
    return await beside_bare("cpu", 4, turns=12) | await barrier()


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
