"""CUDA tensors on edges: they arrive whole and in order, whenever their kernels run."""

import asyncio
import functools
import os

import pytest
import torch

import aiodag
from aiodag.collectives import cuda_ipc
from tests.gpu.actors import (
    A_MOMENT,
    FOR_EVER,
    by,
    compiled,
    kill,
    on_gpu,
    one_hop,
    shared_blocks,
    transports,
    watch_driver,
    watch_nccl,
)
from tests.kit import Kit
from tests.support import until

pytestmark = pytest.mark.usefixtures("gpus")
DIRECT = ["cuda_ipc", "nccl"]


async def test_tensors_arrive_whole_by_each_way_between_actors_that_share_a_gpu(one_gpu):
    a, b = on_gpu("a"), on_gpu("b")
    async with compiled(one_hop(a, b, None)):
        for hint, way in [(None, "shm"), ("auto", "cuda_ipc"), ("cuda_ipc",) * 2, ("gloo",) * 2, ("shm",) * 2]:
            async with compiled(one_hop(a, b, hint)) as dag:
                results = await asyncio.gather(*(dag.execute(n, 1 + n % 3 * 10**6) for n in range(1, 20)))
                assert (results, transports(dag)) == ([[n, n] for n in range(1, 20)], [way])


async def test_a_cuda_tensor_that_waits_behind_a_gloo_transfer_still_arrives_on_the_gpu():
    with aiodag.InputNode():
        pair = by("gloo", on_gpu("a").apply.bind(lambda: (torch.ones(1 << 20), torch.ones(1, device="cuda"))))
        graph = on_gpu("b").apply.bind(lambda pair: [each.device.type for each in pair], pair)
    async with compiled(graph) as dag:
        assert [await dag.execute() for _ in range(5)] == [["cpu", "cuda"]] * 5


async def test_a_tensor_arrives_on_the_cpu_where_there_is_no_gpu():
    def describe(tensor):
        return str(tensor), torch.cuda.is_available()

    with aiodag.InputNode():
        tensor = by("auto", on_gpu("a").filled.bind(7, 1))
        graph = aiodag.MultiOutputNode([Kit.bind().apply.bind(describe, tensor), tensor])
    async with compiled(graph) as dag:
        in_an_actor, in_the_caller = await dag.execute()
    assert (in_an_actor, str(in_the_caller)) == (("tensor([7.])", False), "tensor([7.])")


@pytest.mark.parametrize("transport", DIRECT)
async def test_a_burst_flows_through_three_stages_while_its_last_kernel_still_runs(transport):
    """A transfer that took its turn before its tensor was complete would hold up the middle stage's results."""
    a, b, c = map(on_gpu, "abc")
    with aiodag.InputNode() as inp:
        first = by(transport, a.filled.bind(inp.number, 100_000, inp.cycles))
        graph = c.extremes.bind(by(transport, b.plus.bind(first, 100)))
    dag = await compiled(graph)
    try:
        # CUDA loads a kernel when it is first used, and that may wait for the whole device.
        await asyncio.gather(*(dag.execute(number=0, cycles=A_MOMENT) for _ in range(8)))
        cycles = [100 * A_MOMENT, *[A_MOMENT] * 6, FOR_EVER]
        *earlier, last = [dag.execute(number=number, cycles=each) for number, each in enumerate(cycles)]
        assert await asyncio.gather(*earlier) == [[100 + number] * 2 for number in range(7)]
        assert not last.done()
        last.cancel()
        kill(dag, "a")  # Nothing else ends that kernel.
    finally:
        await dag.close(timeout=0)


@pytest.mark.parametrize("transport", DIRECT)
async def test_each_item_is_one_transfer_and_is_captured_before_the_next_is_made(transport, journal):
    def items():
        reused = torch.empty(3, 2, device="cuda", dtype=torch.bfloat16).T
        for number in range(30):
            torch.cuda._sleep(A_MOMENT)
            odd = torch.full((3,), number, device="cuda", dtype=torch.uint8)
            yield {"odd": odd, "reused": reused.fill_(number), "cpu": torch.tensor(number), "again": reused}

    def describe(item):
        storages = {each.untyped_storage().data_ptr() for each in item.values()}
        return [(each.device.type, tuple(each.shape), int(each.max())) for each in item.values()], len(storages)

    a, b = on_gpu("a", functools.partial(watch_nccl, journal.write)), on_gpu("b")
    with aiodag.InputNode():
        graph = b.apply.bind(describe, by(transport, a.generate.bind(items)))
    async with compiled(graph) as dag:
        while_connecting = journal.entries
        kinds = [("cuda", (3,)), ("cuda", (2, 3)), ("cpu", ()), ("cuda", (2, 3))]
        assert await dag.execute() == [([(*kind, number) for kind in kinds], 3) for number in range(30)]
        expected = (["send", "recv"], ["send"] * 30) if transport == "nccl" else ([], [])
        assert (while_connecting, journal.entries[2:]) == expected


async def test_nccl_between_actors_on_one_gpu_is_refused_at_the_start(one_gpu):
    with pytest.raises(aiodag.GraphError, match=r'from a\.filled needs the actors on two GPUs.*"cuda_ipc" or "auto"'):
        await compiled(one_hop(on_gpu("a"), on_gpu("b"), "nccl"))


async def test_nccl_that_cannot_connect_fails_the_start():
    def refuse(operation):
        if operation != "abort":
            raise RuntimeError("no route")

    a, b = (on_gpu(name, functools.partial(watch_nccl, refuse)) for name in "ab")
    with pytest.raises(aiodag.CollectiveError, match=r"NCCL could not connect on [ab]: RuntimeError: no route"):
        await compiled(one_hop(a, b, "nccl"))


async def test_nccl_stays_on_loopback_and_leaves_the_settings_of_other_groups_alone(monkeypatch):
    def settings():
        return os.environ.get("NCCL_SOCKET_IFNAME"), os.environ.get("TORCH_NCCL_BLOCKING_WAIT")

    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    async with compiled(one_hop(a := on_gpu("a"), on_gpu("b"), "nccl")) as dag:
        assert await dag.call(a.apply, settings) == [("lo", None)]


async def test_where_cuda_ipc_is_forbidden_auto_takes_the_host(one_gpu, caplog):
    a, b = on_gpu("a"), on_gpu("b", functools.partial(watch_driver, "cuIpcOpenMemHandle_v2"))
    async with compiled(one_hop(a, b, "auto")) as dag:
        assert (await dag.execute(3, 10), transports(dag)) == ([3, 3], ["shm"])
        assert "go through the host, because CUDA IPC does not work here" in caplog.text
        with pytest.raises(aiodag.GraphError, match=r'to b does not work here: .* not permitted\. Use "shm"'):
            await compiled(one_hop(a, b, "cuda_ipc"))


async def test_shared_memory_is_reused_capped_and_freed(one_gpu):
    def with_room_for_20_mb():
        watch_driver()
        cuda_ipc._MOST_OF_THE_GPU = (20 << 20) / torch.cuda.get_device_properties(0).total_memory

    async def blocks():
        """Besides the one with which the actors tried CUDA IPC."""
        (own, _), (_, mapped) = [(await plain.call(each.apply, shared_blocks))[0] for each in (a, b)]
        return own - 1, mapped

    async def are_freed():
        return await blocks() == (0, 0)

    a, b = on_gpu("a", with_room_for_20_mb), on_gpu("b", watch_driver)
    async with compiled(one_hop(a, b, None)) as plain:
        async with compiled(one_hop(a, b, "cuda_ipc")) as dag:
            for number in range(12):
                assert await dag.execute(number, 500_000) == [number] * 2
            assert await blocks() == (1, 1)
            sizes = [1_500_000] * 6 + [6_000_000]
            assert await asyncio.gather(*map(dag.execute, range(7), sizes)) == [[number] * 2 for number in range(7)]
            assert await blocks() <= (2, 2)
        await until(are_freed)
