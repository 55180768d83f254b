"""Tensors on edges that have a transport. Gloo runs the code that NCCL does."""

import asyncio
import dataclasses
import os
import signal
import threading
import weakref

import numpy
import pytest
import torch

import aiodag
from aiodag import TorchTensorType
from tests.kit import Kit
from tests.support import idle, until

GLOO = TorchTensorType(transport="gloo")


@dataclasses.dataclass
class Box:
    content: torch.Tensor


def came_by_a_carrier(tensor):
    """A tensor from a link is a view of a Python buffer."""
    return tensor.untyped_storage().resizable()


@pytest.mark.every_launcher
async def test_any_value_reaches_every_reader(team, compiled):
    values = [
        torch.randn(3, 4).T,
        torch.tensor(7),
        torch.randn(1 << 20).bfloat16(),
        {"a": [torch.ones(2, dtype=torch.bool), numpy.arange(50_000), torch.empty(0, 3)], "b": (torch.arange(5), 1)},
        [torch.randn(2, dtype=torch.complex64).conj(), torch.nn.Parameter(torch.ones(2))],
        4.5,
    ]
    with aiodag.InputNode() as inp:
        sent = team[0].echo.bind(inp).with_type_hint(GLOO)
        graph = aiodag.MultiOutputNode([sent, *(each.echo.bind(sent) for each in team[:3])])
    async with compiled(graph) as dag:
        for value, results in zip(values, await asyncio.gather(*map(dag.execute, values)), strict=True):
            torch.testing.assert_close(results, [value] * 4)
        assert not (await dag.execute(torch.nn.Parameter(torch.ones(1))))[2].requires_grad


async def test_a_hint_decides_the_way_of_its_part(team, compiled):
    with aiodag.InputNode() as inp:
        pair = team[0].echo.bind(inp)
        hinted = team[1].apply.bind(lambda box: came_by_a_carrier(box.content), pair[0].with_type_hint(GLOO))
        graph = aiodag.MultiOutputNode([hinted, team[2].apply.bind(came_by_a_carrier, pair[1])])
    async with compiled(graph) as dag:
        assert await dag.execute([Box(torch.ones(4)), torch.ones(4)]) == [True, False]


async def test_stream_items_keep_their_order_and_are_captured(team, compiled):
    def reusing(count):
        tensor = torch.empty(100_000)
        for number in range(count):
            yield tensor.fill_(number) if number % 3 else [number]

    with aiodag.InputNode() as inp:
        items = team[1].echo.bind(team[0].generate.bind(reusing, inp).with_type_hint(GLOO)).with_type_hint(GLOO)
        graph = team[2].apply.bind(lambda item: int(item[-1]), items)
    async with compiled(graph) as dag:
        left = dag.stream(10**9)
        assert await anext(left) == 0
        assert await asyncio.gather(dag.execute(100), dag.execute(50)) == [list(range(100)), list(range(50))]
        await left.aclose()
        await idle(dag)


async def test_two_actors_swap_large_tensors(team, compiled):
    a, b = team[:2]
    with aiodag.InputNode() as inp:
        ours, theirs = (each.apply.bind(torch.full, (4 << 20,), inp[at]) for at, each in enumerate((a, b)))
        means = [
            a.apply.bind(torch.mean, theirs.with_type_hint(GLOO)),
            b.apply.bind(torch.mean, ours.with_type_hint(GLOO)),
        ]
    async with compiled(aiodag.MultiOutputNode(means)) as dag:
        results = await asyncio.gather(*(dag.execute(float(each), -float(each)) for each in range(12)))
    assert results == [[-each, each] for each in range(12)]


@pytest.mark.every_launcher
async def test_a_transfer_goes_on_while_its_sender_computes(team, compiled, journal):
    with aiodag.InputNode():
        tensor = team[0].apply.bind(torch.ones, 4 << 20).with_type_hint(GLOO)
        graph = team[0].block.bind(journal, "finished")
        team[1].note.bind(journal, "go", tensor)
    async with compiled(graph) as dag:
        assert await dag.execute() == "finished"


async def test_a_gpu_transport_inside_one_actor_leaves_the_value_in_the_process(team, compiled):
    def remember():
        threading.current_thread().remembered = weakref.ref(tensor := torch.ones(1))
        return tensor

    with aiodag.InputNode():
        made = team[0].apply.bind(remember).with_type_hint(TorchTensorType(transport="nccl"))
        graph = team[0].apply.bind(lambda tensor: tensor is threading.current_thread().remembered(), made)
    async with compiled(graph) as dag:
        assert await dag.execute() is True


@pytest.mark.parametrize("transport", ["gloo", "auto"])
async def test_shape_and_dtype_are_checked(team, compiled, transport):
    hint = TorchTensorType((None, 2), torch.float16, transport)
    good = torch.ones(5, 2).half()
    with aiodag.InputNode() as inp:
        graph = team[1].echo.bind(team[0].echo.bind(inp).with_type_hint(hint))
    async with compiled(graph) as dag:
        for value, found in [
            (good.T, r"\(2, 5\)"),
            (good.float(), "float32"),
            ("text", "str"),
            ([good, good[0]], "2,"),
        ]:
            with pytest.raises(aiodag.NodeError, match=f"w0.echo gave .*{found}.*its hint says"):
                await dag.execute(value)
            torch.testing.assert_close(await dag.execute(good), good)


async def test_hints_on_inputs_and_items_are_checked(team, compiled):
    with aiodag.InputNode() as inp:
        rows = team[0].generate.bind(iter, inp.rows.with_type_hint(TorchTensorType(dtype=torch.float32)))
        graph = rows.with_type_hint(TorchTensorType((2,)))
    async with compiled(graph) as dag:
        assert len(await dag.execute(rows=torch.ones(3, 2))) == 3
        with pytest.raises(aiodag.InvalidInputError, match=r"rows holds a tensor .* torch\.int64"):
            await dag.execute(rows=torch.arange(2))
        with pytest.raises(aiodag.NodeError, match=r"shape \(3,\)"):
            await dag.execute(rows=torch.ones(2, 3))


@pytest.mark.every_launcher
async def test_a_failed_transfer_is_never_read_and_the_groups_form_again(team, compiled, launcher):
    if launcher == "inline":
        pytest.skip("it replaces a communication thread, which here would be this process's")

    def fail_one_receive():
        from aiodag.collectives.transports import GroupTransport

        def out_of_memory(self, header):
            GroupTransport.receive = receive
            raise MemoryError("no room for it")

        receive, GroupTransport.receive = GroupTransport.receive, out_of_memory

    with aiodag.InputNode() as inp:
        graph = team[1].apply.bind(torch.sum, team[0].echo.bind(inp).with_type_hint(GLOO))
    async with compiled(graph) as dag:
        await dag.call(team[1].apply, fail_one_receive)
        for failure in await asyncio.gather(*(dag.execute(torch.ones(3)) for _ in range(3)), return_exceptions=True):
            assert isinstance(failure, aiodag.CollectiveError)
            assert "on w1: MemoryError: no room for it" in str(failure)
        assert await dag.execute(torch.ones(5)) == 5


async def test_a_long_def_delays_neither_the_abort_of_its_groups_nor_the_new_ones(journal, preload):
    preload("torch")
    busy, other = Kit.options(name="busy").bind(), Kit.options(name="other").bind()
    with aiodag.InputNode() as inp:
        graph = other.apply.bind(torch.sum, busy.echo.bind(inp).with_type_hint(GLOO))
    async with aiodag.compile(graph, launcher="local") as dag:
        blocked = asyncio.create_task(dag.call(busy.block, journal, 1))
        await journal.sees("blocked 1")
        os.kill(dag.stats().actors["other"].pid, signal.SIGKILL)
        await until(lambda: dag.stats().actors["other"].restarts and dag.stats().ready)
        future = dag.execute(torch.ones(3))
        journal.write("go")
        assert (await future, await blocked) == (3, [1])
