"""Collectives on CUDA tensors, between actors and among the ranks of one."""

import asyncio
import functools
import os
import random
import threading

import pytest
import torch

import aiodag
from aiodag import ReduceOp, collective
from aiodag.collectives import default_group
from tests.gpu.actors import A_MOMENT, by, compiled, kill, on_gpu, watch_nccl
from tests.tensors.test_collectives import every_collective, every_result

pytestmark = pytest.mark.usefixtures("gpus")


def uploaded_late(tensor):
    on_the_gpu = tensor.cuda()
    torch.cuda._sleep(A_MOMENT)
    return on_the_gpu.clone()


async def check_every_collective(journal):
    """Gives what rank 0 asked of NCCL while it connected, and afterwards."""
    actors = [on_gpu("a", functools.partial(watch_nccl, journal.write)), on_gpu("b")]
    with aiodag.InputNode() as inp:
        nodes = [each.apply.bind(uploaded_late, inp[rank]) for rank, each in enumerate(actors)]
        results = every_collective(nodes, list(ReduceOp))
        device = actors[1].apply.bind(lambda tensor: tensor.device.type, results["allgather"][1])
        graph = aiodag.MultiOutputNode([device, results])
    async with compiled(graph) as dag:
        while_connecting = journal.entries
        with pytest.raises(aiodag.CollectiveError, match="disagree"):
            await dag.execute(torch.ones(2), torch.ones(4))
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            tensors = list(torch.randint(0, 4, (2, 12, 5), generator=torch.Generator().manual_seed(0)).to(dtype))
            tensors[0][0, 0] = torch.nan
            device, results = await dag.execute(*tensors)
            torch.testing.assert_close(results, every_result(tensors, list(ReduceOp)), equal_nan=True)
            assert device == "cuda"
        return set(while_connecting), set(journal.entries[len(while_connecting) :])


async def test_every_collective_equals_plain_torch_and_has_connected_before_the_first_request(journal):
    while_connecting, afterwards = await check_every_collective(journal)
    assert while_connecting == afterwards > {"_allgather_base", "_reduce_scatter_base"}


async def test_ranks_on_one_gpu_take_the_host(one_gpu, journal):
    assert await check_every_collective(journal) == (set(), set())


@aiodag.actor(ranks=2, num_gpus=0.5)
class Ranked:
    def total(self, tensor):
        torch.distributed.all_reduce(tensor := tensor.cuda())
        return tensor.tolist(), "NCCL_HOSTID" in os.environ


@pytest.mark.parametrize("machine", ["one_gpu", "several_gpus"])
async def test_the_ranks_of_an_actor_reduce_over_nccl_and_share_a_gpu_only_if_they_must(request, machine):
    request.getfixturevalue(machine)
    with aiodag.InputNode() as inp:
        graph = Ranked.bind().total.bind(inp)
    async with compiled(graph) as dag:
        assert await dag.execute(torch.ones(2)) == ([2, 2], machine == "one_gpu")


async def test_ranks_that_cannot_connect_in_time_fail_the_start():
    @aiodag.actor(ranks=2, num_gpus=0.5)
    class Unreachable(Ranked):
        def __init__(self):
            default_group.CONNECT_SECONDS = 0.1
            torch.distributed.all_reduce = lambda tensor: threading.Event().wait()

    with aiodag.InputNode() as inp:
        graph = Unreachable.bind().total.bind(inp)
    with pytest.raises(aiodag.CollectiveError, match=r"could not connect on rank \d: it was still trying after 0\.1 s"):
        await compiled(graph)


@pytest.mark.parametrize("seed", range(2))
async def test_overlapping_groups_give_right_answers_under_cancellations_and_a_death(seed):
    chance = random.Random(seed)
    a, b, c = actors = list(map(on_gpu, "abc"))
    with aiodag.InputNode() as inp:
        parts = [each.filled.bind(inp.number, inp.size, inp.cycles[at]) for at, each in enumerate(actors)]
        left, right = collective.allreduce.bind(parts[:2]), collective.allreduce.bind(parts[:0:-1])
        passed = c.plus.bind(by("auto", left[0]), 1, inp.cycles[0])
        graph = aiodag.MultiOutputNode([a.extremes.bind(by("auto", passed)), b.extremes.bind(by("auto", right[0]))])

    async def request(number):
        cycles = [chance.randrange(A_MOMENT) for _ in actors]
        future = dag.execute(number=number, size=chance.choice([1, 100, 100_000]), cycles=cycles)
        if is_doomed := chance.random() < 0.3:
            await asyncio.wait([future], timeout=chance.random() * 0.1)
            future.cancel()
        await asyncio.wait([future])
        if not (is_doomed and future.cancelled()):
            assert future.result() == [[2 * number + 1] * 2, [2 * number] * 2]

    async with compiled(graph, max_inflight=8, retries=2) as dag:
        requests = [asyncio.ensure_future(request(number)) for number in range(40)]
        await asyncio.gather(*requests[:12])
        kill(dag, chance.choice("abc"))
        await asyncio.gather(*requests)
