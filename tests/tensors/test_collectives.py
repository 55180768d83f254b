"""Collectives, against plain torch."""

import asyncio
import random
import threading

import pytest
import torch

import aiodag
from aiodag import ReduceOp, collective
from tests.kit import Kit
from tests.runtime.versions import Holder, one_stage
from tests.support import idle

REDUCTIONS = {
    ReduceOp.SUM: lambda stack: stack.sum(0),
    ReduceOp.PRODUCT: lambda stack: stack.prod(0),
    ReduceOp.MIN: lambda stack: stack.amin(0),
    ReduceOp.MAX: lambda stack: stack.amax(0),
    ReduceOp.AVG: lambda stack: stack.mean(0),
}


def graph_of(actors, bind):
    with aiodag.InputNode() as inp:
        return aiodag.MultiOutputNode(bind([each.echo.bind(inp[rank]) for rank, each in enumerate(actors)]))


def every_collective(nodes, ops):
    root = len(nodes) - 1
    outputs = {"inputs": nodes, "broadcast": collective.broadcast.bind(nodes, root=root)}
    outputs |= {name: getattr(collective, name).bind(nodes) for name in ("allgather", "alltoall", "barrier")}
    for op in ops:
        outputs[f"allreduce {op}"] = collective.allreduce.bind(nodes, op)
        outputs[f"reducescatter {op}"] = collective.reducescatter.bind(nodes, op)
        outputs[f"reduce {op}"] = collective.reduce.bind(nodes, op, root=root)
    return outputs


def every_result(tensors, ops):
    size = len(tensors)
    results = {
        "inputs": tensors,
        "barrier": tensors,
        "broadcast": [tensors[-1]] * size,
        "allgather": [torch.cat(tensors)] * size,
        "alltoall": [torch.cat([each.chunk(size)[rank] for each in tensors]) for rank in range(size)],
    }
    for op in ops:
        total = REDUCTIONS[op](torch.stack(tensors)).to(tensors[0].dtype)
        results[f"allreduce {op}"] = [total] * size
        results[f"reducescatter {op}"] = list(total.chunk(size))
        results[f"reduce {op}"] = [*[None] * (size - 1), total]
    return results


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    ("dtypes", "ops"),
    [
        ([torch.float32, torch.bfloat16, torch.float16, torch.float64], list(ReduceOp)),
        ([torch.int64, torch.int32, torch.int8, torch.uint8], [op for op in ReduceOp if op is not ReduceOp.AVG]),
        ([torch.int16, torch.bool, torch.complex64], []),
    ],
    ids=["floats", "integers", "only moved"],
)
async def test_every_collective_equals_plain_torch(team, compiled, size, dtypes, ops):
    generator = torch.Generator().manual_seed(size)
    # Not in the order of declaration, so that a rank is seen to be a position in the list.
    graph = graph_of(team[:size][::-1], lambda nodes: every_collective(nodes, ops))
    async with compiled(graph) as dag:
        cases = [
            [torch.randint(0, 4, shape, generator=generator).to(dtype) for _ in range(size)]
            for dtype in dtypes
            for shape in [(12, 5), (size,), (12, 0)]
        ]
        for tensors, result in zip(cases, await asyncio.gather(*(dag.execute(*each) for each in cases)), strict=True):
            torch.testing.assert_close(result, every_result(tensors, ops))


@pytest.mark.every_launcher
async def test_a_round_leaves_its_input_and_the_default_group_alone(team, compiled):
    def make():
        return torch.arange(6.0).view(2, 3).requires_grad_().T

    def inspect(tensor, total):
        return tensor.tolist(), total.tolist(), torch.distributed.is_initialized()

    with aiodag.InputNode():
        made = [each.apply.bind(make) for each in team[:2]]
        graph = team[0].apply.bind(inspect, made[0], collective.allreduce.bind(made)[0])
    async with compiled(graph) as dag:
        assert await dag.execute() == (make().tolist(), (2 * make()).tolist(), False)


async def test_special_cases_of_shape_and_range(team, compiled):
    def bind(nodes):
        return [collective.allgather.bind(nodes), collective.allreduce.bind(nodes, ReduceOp.AVG)]

    large = torch.tensor(60000, dtype=torch.float16)
    async with compiled(graph_of(team[:2], bind)) as dag:
        torch.testing.assert_close(await dag.execute(large, large), [[large.repeat(2)] * 2, [large] * 2])
    async with compiled(graph_of(team[:2], lambda nodes: collective.broadcast.bind(nodes, 1))) as dag:
        torch.testing.assert_close(await dag.execute(None, large), [large] * 2)
    async with compiled(graph_of(team[:1], collective.allreduce.bind)) as dag:
        torch.testing.assert_close(await dag.execute(large), [large])


@pytest.mark.every_launcher
async def test_bad_input_fails_its_request_and_the_next_works(team, compiled):
    good = torch.ones(4)
    bad = [
        (
            [torch.ones(100), torch.ones(200)],
            r"w0.reducescatter has shape \(100,\).*w1.reducescatter has shape \(200,\)",
        ),
        ([good, good.half()], "float32.*float16"),
        ([torch.ones(3)] * 2, r"shape \(3,\).*must divide among 2"),
        ([torch.tensor(1.0)] * 2, "must divide"),
        ([good.long()] * 2, "int64.*AVG works on"),
        ([good.to(torch.float8_e4m3fn)] * 2, "float8_e4m3fn"),
        ([good, [1.0]], "w1.reducescatter takes a dense tensor, but got list"),
        ([good.to_sparse(), good], "a sparse, "),
    ]
    async with compiled(graph_of(team[:2], lambda nodes: collective.reducescatter.bind(nodes, ReduceOp.AVG))) as dag:
        for tensors, message in bad:
            failing, following = dag.execute(*tensors), dag.execute(good, 3 * good)
            with pytest.raises(aiodag.CollectiveError, match=message):
                await failing
            torch.testing.assert_close(await following, [torch.full((2,), 2.0)] * 2)


async def test_a_round_that_nobody_reads_still_runs(team, compiled):
    with aiodag.InputNode() as inp:
        collective.allreduce.bind([team[0].echo.bind(inp[0]), team[1].echo.bind(inp[1])])
        graph = team[2].echo.bind("done")
    async with compiled(graph) as dag:
        assert await dag.execute(torch.ones(1), torch.ones(1)) == "done"
        with pytest.raises(aiodag.CollectiveError, match="disagree"):
            await dag.execute(torch.ones(1), torch.ones(2))


async def test_if_one_rank_raises_or_is_cancelled_all_sit_the_round_out(team, compiled, journal):
    async def contribute(behaviour):
        if behaviour == "raise":
            raise KeyError(behaviour)
        if behaviour == "wait":
            journal.write("waiting")
            await asyncio.Event().wait()
        return torch.ones(2)

    with aiodag.InputNode() as inp:
        parts = [each.apply_async.bind(contribute, inp[rank]) for rank, each in enumerate(team[:3])]
        graph = team[0].note.bind(journal, "summed", total := collective.allreduce.bind(parts)[0])
        graph = aiodag.MultiOutputNode([graph, total])
    async with compiled(graph) as dag:
        with pytest.raises(KeyError):
            await dag.execute("", "raise", "")
        waiting = dag.execute("", "", "wait")
        await journal.sees("waiting")
        waiting.cancel()
        assert (await dag.execute("", "", ""))[1].tolist() == [3, 3]
    assert journal.entries == ["waiting", "summed"]


@pytest.mark.every_launcher
async def test_stamps_match_under_random_cancellation_with_overlapping_groups(team, compiled):
    async def stamp(number, pause):
        await asyncio.sleep(pause)
        return torch.full((1 + number % 7 * 5000,), float(number))

    hint = aiodag.TorchTensorType(transport="gloo")
    with aiodag.InputNode() as inp:
        a, b, c, d = (each.apply_async.bind(stamp, inp.number, inp.pauses[rank]) for rank, each in enumerate(team))
        sums = [*collective.allreduce.bind([a, b, c]), *collective.allreduce.bind([d, c, b])]
        sums += collective.allreduce.bind([team[3].echo.bind(sums[0].with_type_hint(hint)), a])
        graph = aiodag.MultiOutputNode(sums)
    chance = random.Random(0)

    async def request(number):
        future = dag.execute(number=number, pauses=[chance.random() * 0.005 for _ in team])
        if is_doomed := chance.random() < 0.5:
            await asyncio.sleep(chance.random() * 0.1)
            future.cancel()
        await asyncio.wait([future])
        if not (is_doomed and future.cancelled()):
            assert [each.unique().item() for each in future.result()] == [3 * number] * 6 + [4 * number] * 2

    async with compiled(graph, max_inflight=16) as dag:
        for start in range(0, 240, 16):
            await asyncio.gather(*map(request, range(start, start + 16)))
        await idle(dag)


@pytest.mark.every_launcher
async def test_closing_during_rounds_and_transfers_is_clean(team, compiled):
    def communication_threads():
        return sum(each.name == "aiodag communication" for each in threading.enumerate())

    hint = aiodag.TorchTensorType(transport="gloo")
    with aiodag.InputNode():
        sums = collective.allreduce.bind([each.apply.bind(torch.ones, 4 << 20) for each in team[:3]])
        graph = team[3].apply.bind(torch.mean, sums[0].with_type_hint(hint))
    counts = []
    for _ in range(5):
        dag = await compiled(graph)
        counts.append([await dag.call(each.apply, communication_threads) for each in team])
        first, *rest = [dag.execute() for _ in range(6)]
        assert await first == 3
        await dag.close(timeout=0)
        for each in await asyncio.gather(*rest, return_exceptions=True):
            assert isinstance(each, aiodag.ClosedError) or each == 3
    assert counts[0] == counts[-1] and min(map(min, counts[0])) >= 1


@pytest.mark.parametrize("operation", ["allreduce", "barrier"])
async def test_if_one_rank_is_skipped_all_sit_the_round_out(team, compiled, operation):
    async with compiled(graph_of(team[:3], getattr(collective, operation).bind)) as dag:
        assert await dag.execute(torch.ones(1), aiodag.SKIP, torch.ones(1)) == [None] * 3
        assert await dag.execute(*torch.zeros(3, 1)) == [0] * 3


@pytest.mark.parametrize("op", [ReduceOp.MIN, ReduceOp.MAX, ReduceOp.AVG])
async def test_nan_wins_and_inference_mode_does_no_harm(team, compiled, op):
    def set_inference_mode(on):
        if on:
            threading.current_thread().mode = torch.inference_mode()
            threading.current_thread().mode.__enter__()
        else:
            threading.current_thread().mode.__exit__(None, None, None)

    tensors = [torch.tensor([torch.nan, 1] * 2), torch.tensor([1, torch.nan, 3, 5])]
    async with compiled(graph_of(team[:2], lambda nodes: every_collective(nodes, [op]))) as dag:
        await dag.call(team[0].apply, set_inference_mode, True)
        result = await dag.execute(*tensors)
        await dag.call(team[0].apply, set_inference_mode, False)
    torch.testing.assert_close(result, every_result(tensors, [op]), equal_nan=True)


@pytest.mark.parametrize("way", ["round", "gloo", "shm"])
async def test_a_tensor_that_cannot_be_captured_fails_its_own_request(team, compiled, way):
    def make(flaw):
        tensor = torch.ones(1).expand(1 << 45) if flaw == "huge" else torch.ones(400, 400)[1:].T
        if flaw == "freed":
            tensor.untyped_storage().resize_(0)
        return tensor

    with aiodag.InputNode() as inp:
        node = team[0].apply.bind(make, inp)
        if way == "round":
            node = collective.broadcast.bind([node, team[1].echo.bind(None)])[1]
        else:
            node.with_type_hint(aiodag.TorchTensorType(transport=way))
        graph = team[1].apply.bind(torch.mean, node)
    async with compiled(graph) as dag:
        freed, huge, good = await asyncio.gather(*map(dag.execute, ["freed", "huge", ""]), return_exceptions=True)
    assert ("has been freed" in str(freed), "allocate memory" in str(huge), good) == (True, True, 1)


@pytest.mark.parametrize("overlap", [True, False])
async def test_a_collective_is_updated_under_load_and_keeps_its_unchanged_members(team, compiled, overlap):
    def build(amount):
        with aiodag.InputNode() as inp:
            members = [team[0].add.bind(inp, amount), Kit.options(name=f"adds {amount}").bind().add.bind(inp, amount)]
            return aiodag.MultiOutputNode(collective.allreduce.bind(members))

    async with compiled(build(1), max_inflight=4) as dag:
        updating, sums = asyncio.create_task(dag.update(build(10), overlap=overlap)), []
        while not updating.done() or sums[-1] == [2, 2]:
            batch = await asyncio.gather(*(dag.execute(torch.zeros(1)) for _ in range(8)))
            sums += [[int(each) for each in outputs] for outputs in batch]
        await updating
    assert sums == sorted(sums) and {tuple(each) for each in sums} == {(2, 2), (20, 20)}


async def test_each_replica_of_a_holder_runs_collectives_of_its_own(team, compiled):
    with aiodag.InputNode() as inp:
        summed = collective.allreduce.bind([each.add.bind(inp, rank) for rank, each in enumerate(team[:2])])[1]
    async with compiled(one_stage(holder := Holder.options(replicas=2).bind(summed), "once")) as dag:
        futures = [dag.execute(torch.full([2], number)) for number in range(40)]
        await dag.scale(holder, 1)
        assert [each.tolist() for each in await asyncio.gather(*futures)] == [[2 * n + 1] * 2 for n in range(40)]
