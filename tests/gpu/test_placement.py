"""Which GPU a local actor really gets, and uses on each of its threads."""

import os

import pytest
import torch

import aiodag
from aiodag.controller import pool
from tests.gpu.actors import by, compiled, kill, on_gpu, one_hop, pid_of, transports
from tests.support import until


def own_gpu():
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


async def test_each_whole_gpu_is_another_and_goes_by_its_index(gpus):
    def describe():
        return own_gpu(), os.environ["CUDA_VISIBLE_DEVICES"].isdecimal(), torch.cuda.device_count()

    with aiodag.InputNode():
        graph = aiodag.MultiOutputNode([on_gpu(f"on {each}", num_gpus=1).apply.bind(describe) for each in gpus])
    async with compiled(graph) as dag:
        found = await dag.execute()
    assert [rest for _, *rest in set(found)] == [[True, 1]] * len(gpus)


async def test_peers_are_placed_as_their_transports_need_and_stay_there_after_a_death(several_gpus):
    a, b, c, d = actors = [on_gpu(name, num_gpus=0.5) for name in "abcd"]
    with aiodag.InputNode():
        tensor = by("cuda_ipc", b.plus.bind(by("nccl", a.filled.bind(1, 8)), 1))
        graph = d.extremes.bind(by("auto", c.plus.bind(tensor, 1)))
    async with compiled(graph) as dag:
        before = [(await dag.call(each.apply, own_gpu))[0] for each in actors]
        assert before[0] == before[3] != before[1] == before[2]
        assert (await dag.execute(), transports(dag)) == ([3, 3], ["nccl", "cuda_ipc", "nccl"])
        pids = {name: pid_of(dag, name) for name in "abcd"}
        for name in "dcba":
            kill(dag, name)
        await until(lambda: dag.stats().ready and all(pid_of(dag, name) != pid for name, pid in pids.items()))
        assert await dag.execute() == [3, 3]
        assert [(await dag.call(each.apply, own_gpu))[0] for each in actors] == before


@pytest.mark.parametrize("transport", ["cuda_ipc", "nccl"])
async def test_transfers_use_the_device_that_the_constructor_chose(several_gpus, transport):
    def choose(index):
        def set_up():
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(several_gpus)
            torch.cuda.set_device(index)

        return set_up

    devices = {"a": 1, "b": 1 if transport == "cuda_ipc" else 0}
    actors = {name: on_gpu(name, choose(index)) for name, index in devices.items()}
    async with compiled(one_hop(*actors.values(), "auto")) as dag:
        assert (await dag.execute(2, 8), transports(dag)) == ([2, 2], [transport])
        for name, index in devices.items():
            has_context = await dag.call(
                actors[name].apply, lambda: list(map(torch._C._cuda_hasPrimaryContext, (0, 1)))
            )
            assert has_context == [[index == 0, index == 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
async def test_cuda_ipc_peers_share_a_gpu_whichever_allocator_torch_uses(monkeypatch, allocator):
    monkeypatch.setattr(pool, "_pools", {})  # torch reads the setting as it loads, so it must not be loaded already.
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    async with compiled(one_hop(on_gpu("a"), on_gpu("b"), "cuda_ipc")) as dag:
        assert await dag.execute(3, 10**6) == [3, 3]
