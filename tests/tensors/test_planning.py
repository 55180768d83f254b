"""What is decided about tensors before anything runs."""

import pytest
import torch

import aiodag
from aiodag import ReduceOp, TorchTensorType, collective
from aiodag.compiler.placement import Gpu, needed_groups, resolve_transports
from tests.kit import Kit


def hinted(transport, **options):
    a, b = (Kit.options(name=name, **options).bind() for name in "ab")
    with aiodag.InputNode() as inp:
        sent = a.echo.bind(inp).with_type_hint(TorchTensorType(transport=transport))
        a.echo.bind(sent)
        return b.echo.bind(sent)


@pytest.mark.parametrize(
    ("transport", "options", "shown"),
    [
        ("nccl", {"num_gpus": 1}, "nccl"),
        ("gloo", {}, "gloo"),
        ("auto", {}, "shm"),
        ("auto", {"num_gpus": 0.5}, "cuda_ipc on one GPU, else nccl"),
        ("auto", {"num_gpus": 1, "replicas": 2}, "shm"),
    ],
)
def test_a_plan_shows_each_edges_transport(transport, options, shown):
    lines = [line.strip() for line in str(aiodag.plan(hinted(transport, **options))).splitlines()]
    assert {"inp -> a: shm", "%1 -> a: in process", f"%1 -> b: {shown}", "%3 -> caller: shm"} <= set(lines)


def test_auto_follows_the_gpus_that_the_actors_got():
    plan = aiodag.plan(hinted("auto", num_gpus=0.5))
    one, two = {0: Gpu("x"), 1: Gpu("x")}, {0: Gpu("x"), 1: Gpu("y")}
    assert list(resolve_transports(plan, one, False).values()) == ["cuda_ipc"]
    assert needed_groups(plan, resolve_transports(plan, two, False), two) == {(0, 1): {"nccl"}}
    assert resolve_transports(plan, {0: Gpu("x")}, False) == {}
    with pytest.raises(aiodag.GraphError, match='one GPU, not on x and y. Use "nccl"'):  # noqa: RUF043
        resolve_transports(aiodag.plan(hinted("cuda_ipc", num_gpus=1)), two, False)


@pytest.mark.every_launcher
async def test_nccl_without_a_gpu_says_what_to_use(compiled):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    for options in ({}, {"num_gpus": 1}):
        with pytest.raises(aiodag.GraphError, match='"gloo"'):
            await compiled(hinted("nccl", **options))


async def test_actors_that_were_given_a_gpu_which_torch_cannot_use_take_the_host(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    async with aiodag.compile(hinted("auto", num_gpus=0.5), launcher="local") as dag:
        assert await dag.execute(torch.ones(1)) == 1
        assert {edge.transport for edge in dag.stats().edges} == {"shm", "in process"}


def waits_for_its_own_stream(a, b, inp):
    items = a.count.bind(inp)
    sums = collective.allreduce.bind([a.total.bind(aiodag.whole(items)), b.echo.bind(inp)])
    return b.add.bind(items, sums[1])


def two_transports(a, b, inp):
    pair = a.echo.bind(inp)
    return b.add.bind(*(pair[at].with_type_hint(TorchTensorType(transport=t)) for at, t in enumerate(["gloo", "shm"])))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a, b, inp: collective.allreduce.bind([a.echo.bind(inp), a.echo.bind(inp)]), "entries 0 and 1 are both"),
        (lambda a, b, inp: collective.allreduce.bind([]), "a list with one node for each actor"),
        (lambda a, b, inp: collective.allreduce.bind(a.echo.bind(inp)), "a list with one node for each actor"),
        (lambda a, b, inp: collective.allgather.bind([a.echo.bind(inp), inp]), "entry 1 is InputNode"),
        (lambda a, b, inp: collective.allreduce.bind([a.echo.bind(inp)], "sum"), "aiodag.ReduceOp"),
        (lambda a, b, inp: collective.reduce.bind([a.echo.bind(inp)], ReduceOp.MAX, root=1), "0 to 0; not 1"),
        (lambda a, b, inp: collective.barrier.bind([a.count.bind(1), b.echo.bind(inp)])[1], "cannot take a stream"),
        (lambda a, b, inp: collective.barrier.bind([Kit.options(replicas=2).bind().pid.bind()]), "has replicas"),
        (lambda a, b, inp: Kit.options(ranks=2).bind().count.bind(1), "must be a plain `def`"),
        (lambda a, b, inp: hinted("gloo", replicas=2), "a has replicas"),
        (lambda a, b, inp: TorchTensorType(transport="mpi"), "transport must be one of"),
        (lambda a, b, inp: TorchTensorType(shape=3), "shape must be"),
        (lambda a, b, inp: TorchTensorType(dtype="float16"), "dtype must be"),
        (lambda a, b, inp: inp.with_type_hint("nccl"), "takes an aiodag.TorchTensorType"),
        (two_transports, "their hints say gloo and shm"),
        (waits_for_its_own_stream, "would hang"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(build, message):
    with pytest.raises(aiodag.GraphError, match=message), aiodag.InputNode() as inp:
        aiodag.plan(build(Kit.bind(), Kit.bind(), inp))
