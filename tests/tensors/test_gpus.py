"""The CUDA paths. One GPU is enough, and neither Ray nor a network is needed."""

import asyncio
import os
import signal

import pytest
import torch

import aiodag
from aiodag import ReduceOp, TorchTensorType
from tests.kit import Kit
from tests.tensors.test_collectives import every_collective, every_result

pytestmark = pytest.mark.gpu


def pose_as_a_host(name):
    """NCCL refuses two ranks on one GPU of one host."""
    os.environ.update(NCCL_HOSTID=name, NCCL_SOCKET_IFNAME="lo")


@aiodag.actor(num_gpus=0.25)
class OnGpu(Kit):
    def __init__(self, name):
        pose_as_a_host(name)

    def slowly_filled(self, number, size):
        """Returns long before its kernels have run, so a transfer that does not wait for them reads zeros."""
        tensor = torch.zeros(size, device="cuda")
        torch.cuda._sleep(5_000_000)
        return tensor.add_(number)

    def slowly_read(self, tensor):
        torch.cuda._sleep(5_000_000)
        return tensor.is_cuda, torch.stack([tensor.min(), tensor.max()])


def pair():
    return OnGpu.bind("a"), OnGpu.bind("b")


@pytest.mark.parametrize("transport", [None, "auto", "cuda_ipc", "nccl", "gloo", "shm"])
async def test_cuda_tensors_arrive_whole_on_the_receivers_gpu(transport):
    a, b = pair()
    with aiodag.InputNode() as inp:
        sent = a.slowly_filled.bind(inp[0], inp[1])
        if transport is not None:
            sent.with_type_hint(TorchTensorType(transport=transport))
        graph = b.slowly_read.bind(sent)
    async with aiodag.compile(graph, launcher="local") as dag:
        results = await asyncio.gather(*(dag.execute(number, 1 + number % 3 * 10**6) for number in range(1, 40)))
    for number, (on_gpu, extremes) in enumerate(results, 1):
        assert (on_gpu, extremes.is_cuda, extremes.tolist()) == (True, False, [number] * 2)


async def test_an_actor_without_a_gpu_gets_the_tensor_on_the_cpu():
    with aiodag.InputNode():
        graph = Kit.bind().apply.bind(str, OnGpu.bind("a").slowly_filled.bind(7, 1).with_type_hint(TorchTensorType()))
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await dag.execute() == "tensor([7.])"


@pytest.mark.parametrize("transport", ["cuda_ipc", "nccl"])
async def test_a_transfer_does_not_wait_for_later_kernels_and_survives_a_death(transport):
    def keep_the_gpu_busy():
        torch.cuda._sleep(10_000_000_000)
        return torch.cuda.current_stream().record_event()

    a, b = pair()
    with aiodag.InputNode() as inp:
        received = b.apply.bind(
            torch.sum, a.slowly_filled.bind(1, inp).with_type_hint(TorchTensorType(transport=transport))
        )
    with aiodag.InputNode():
        sent = a.slowly_filled.bind(1, 8).with_type_hint(TorchTensorType(transport=transport))
        busy = a.apply.bind(keep_the_gpu_busy)
        overlapped = a.apply.bind(lambda event, _: not event.query(), busy, b.apply.bind(len, sent))
    async with aiodag.compile(received, launcher="local") as dag, aiodag.compile(overlapped, launcher="local") as other:
        await other.execute()  # The first transfer connects, which may wait for the whole device.
        await dag.call(a.apply, torch.cuda.synchronize)
        assert await other.execute()
        futures = [dag.execute(1 << 24) for _ in range(20)]
        await futures[0]
        os.kill(dag.stats().actors["OnGpu"].pid, signal.SIGKILL)
        for each in await asyncio.gather(*futures, return_exceptions=True):
            assert isinstance(each, aiodag.ActorDiedError) or each == 1 << 24
        assert await dag.execute(5) == 5


@pytest.mark.parametrize("transport", ["cuda_ipc", "nccl"])
async def test_stream_items_with_mixed_devices(transport):
    def items():
        reused = torch.empty(3, 2, device="cuda", dtype=torch.bfloat16).T
        for number in range(50):
            yield {"gpu": reused.fill_(number), "cpu": torch.tensor(number)}

    def describe(item):
        return [(each.device.type, int(each.max())) for each in item.values()]

    a, b = pair()
    with aiodag.InputNode():
        graph = b.apply.bind(describe, a.generate.bind(items).with_type_hint(TorchTensorType(transport=transport)))
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await dag.execute() == [[("cuda", number), ("cpu", number)] for number in range(50)]


async def test_every_collective_on_nccl_equals_plain_torch():
    with aiodag.InputNode() as inp:
        nodes = [each.apply.bind(lambda tensor: tensor.cuda(), inp[rank]) for rank, each in enumerate(pair())]
        graph = aiodag.MultiOutputNode(every_collective(nodes, list(ReduceOp)))
    async with aiodag.compile(graph, launcher="local") as dag:
        with pytest.raises(aiodag.CollectiveError, match="disagree"):
            await dag.execute(torch.ones(2), torch.ones(4))
        for dtype in (torch.float32, torch.bfloat16):
            tensors = list(torch.randint(0, 4, (2, 12, 5)).to(dtype))
            torch.testing.assert_close(await dag.execute(*tensors), every_result(tensors, list(ReduceOp)))


async def test_ranks_reduce_over_nccl():
    @aiodag.actor(ranks=2, num_gpus=0.5)
    class Ranked:
        def __init__(self):
            pose_as_a_host(os.environ["RANK"])

        def total(self, tensor):
            torch.distributed.all_reduce(tensor := tensor.cuda())
            return tensor

    with aiodag.InputNode() as inp:
        graph = Ranked.bind().total.bind(inp)
    async with aiodag.compile(graph, launcher="local") as dag:
        assert (await dag.execute(torch.ones(2))).tolist() == [2, 2]
