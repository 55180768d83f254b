"""Inputs, outputs, order and ownership."""

import asyncio
import collections

import numpy
import pytest

import aiodag
from tests.support import Journal

Point = collections.namedtuple("Point", "x y")


@pytest.mark.every_launcher
async def test_a_chain_passes_its_value_through_every_actor(kits, compiled):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        graph = c.add.bind(b.add.bind(a.add.bind(inp), 10), amount=100)
    async with compiled(graph) as dag:
        assert await dag.execute(0) == 111
    async with compiled(graph) as again:
        assert await again.execute(1) == 112


async def test_nodes_stand_as_keywords_and_inside_containers(kits, compiled):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        first = a.add.bind(inp[0])
        graph = b.gather.bind([first, (inp[1], 7)], Point(inp.x, first), named={"k": inp["y z"], "c": [1]})
    async with compiled(graph) as dag:
        args, kwargs = await dag.execute(1, "two", x=3, **{"y z": 4})
    assert args == ([2, ("two", 7)], Point(3, 2))
    assert type(args[1]) is Point
    assert kwargs == {"named": {"k": 4, "c": [1]}}


async def test_several_outputs_come_as_a_list_or_a_dict(kits, compiled):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        one, two = a.add.bind(inp), b.add.bind(inp, 2)
    async with compiled(aiodag.MultiOutputNode([two, one, one, inp, "constant"])) as dag:
        assert await dag.execute(1) == [3, 2, 2, 1, "constant"]
    async with compiled(aiodag.MultiOutputNode({"one": one, "both": [one, two]})) as dag:
        assert await dag.execute(1) == {"one": 2, "both": [2, 3]}


async def test_only_the_picked_part_travels(kits, compiled):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        made = a.apply.bind(lambda x: {"good": [x, x + 1], "unpicklable": (each for each in ())}, inp)
        graph = b.add.bind(made["good"][1])
    async with compiled(graph) as dag:
        assert await dag.execute(1) == 3


async def test_a_missing_part_fails_that_request(kits, compiled):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        graph = b.echo.bind(a.echo.bind(inp.value["outer"])["inner"])
    async with compiled(graph) as dag:
        with pytest.raises(aiodag.InvalidInputError, match=r"a\.echo.*outer"):
            await dag.execute(value={})
        with pytest.raises(KeyError, match="inner"):
            await dag.execute(value={"outer": {}})
        assert await dag.execute(value={"outer": {"inner": 5}}) == 5


async def test_arguments_are_checked_at_the_call(kits, compiled):
    a, *_ = kits
    with aiodag.InputNode() as inp:
        graph = a.add.bind(inp.value, inp.amount)
    async with compiled(graph) as dag:
        assert await dag.execute(value=1) == 2
        assert await dag.execute(value=1, amount=5) == 6
        with pytest.raises(TypeError, match="missing argument 'value'"):
            dag.execute(amount=1)
        with pytest.raises(TypeError, match="unknown argument 'other'"):
            dag.stream(value=1, other=2)
        with pytest.raises(TypeError, match="positional"):
            await dag.submit(1)


async def test_a_graph_may_have_no_inputs_or_no_calls(kits, compiled):
    with aiodag.InputNode():
        constant = kits[0].echo.bind(4)
    with aiodag.InputNode() as inp:
        pass
    async with compiled(constant) as first, compiled(inp, max_inflight=1) as second:
        assert await first.execute() == 4
        assert await asyncio.gather(*map(second.execute, range(3))) == [0, 1, 2]


async def test_a_call_that_no_output_reads_runs_and_can_fail_the_request(kits, compiled, journal):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        graph = a.echo.bind(inp)
        c.apply.bind(lambda x: 1 / x, b.note.bind(journal, graph))
    async with compiled(graph) as dag:
        assert await dag.execute(1) == 1
        assert journal.entries == ["1"]
        with pytest.raises(ZeroDivisionError):
            await dag.execute(0)


async def test_after_waits_for_a_call_whose_value_it_does_not_read(kits, compiled, journal):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        slow = a.hang.bind(journal, inp)
        graph = b.note.bind(journal, "second").after(slow)
        c.note.bind(journal, "free")
    async with compiled(graph) as dag:
        future = dag.execute(1)
        await journal.sees("waiting 1")
        await journal.sees("free")
        journal.write("go")
        await future
    assert journal.entries[-2:] == ["go", "second"]


@pytest.mark.parametrize(
    "first_stage",
    ["F0 F1 F2 B0 B1 B2", "F0 F1 B0 F2 B1 B2"],
    ids=["GPipe", "1F1B"],
)
async def test_actors_start_their_calls_in_bind_order(kits, compiled, tmp_path, first_stage):
    last_stage = first_stage if first_stage.startswith("F0 F1 F2") else "F0 B0 F1 B1 F2 B2"
    schedules = [first_stage.split(), last_stage.split()]
    journals = [Journal(tmp_path / str(stage)) for stage in range(2)]
    waiting, nodes = [list(each) for each in schedules], {}
    with aiodag.InputNode() as inp:
        while any(waiting):
            for stage, steps in enumerate(waiting):
                step = steps[0] if steps else None
                needs = step and {("F", 1): (0, step), ("B", 0): (1, step)}.get((step[0], stage))
                if step and (needs is None or needs in nodes):
                    nodes[stage, steps.pop(0)] = kits[stage].note.bind(journals[stage], step, nodes.get(needs, inp))
    async with compiled(nodes[0, "B2"]) as dag:
        for _ in range(5):
            await dag.execute(None)
    assert [each.entries for each in journals] == [each * 5 for each in schedules]


async def test_a_def_does_not_overtake_a_coroutine_bound_before_it(kits, compiled, journal):
    a, *_ = kits
    with aiodag.InputNode() as inp:
        graph = a.hang.bind(journal, inp)
        a.note.bind(journal, "go")
    async with compiled(graph) as dag:
        assert await dag.execute(1) == 1
    assert journal.entries == ["waiting 1", "go"]


async def test_async_methods_overlap(kits, compiled, journal):
    with aiodag.InputNode() as inp:
        graph = kits[0].hang.bind(journal, inp)
    async with compiled(graph) as dag:
        futures = [dag.execute(number) for number in range(3)]
        await journal.sees("waiting 2")
        journal.write("go")
        assert await asyncio.gather(*futures) == [0, 1, 2]


async def test_ordered_finishes_each_request_before_the_next(kits, compiled, journal):
    a, b, _ = kits

    async def earlier_is_slower(number):
        await asyncio.sleep((5 - number) * 0.005)
        return number

    with aiodag.InputNode() as inp:
        graph = a.note.bind(journal, b.apply_async.bind(earlier_is_slower, a.note.bind(journal, inp)))
    async with compiled(graph, ordered=True) as dag:
        assert await asyncio.gather(*map(dag.execute, range(5))) == list(range(5))
    assert "".join(journal.entries) == "0011223344"


@pytest.mark.every_launcher
async def test_values_pass_by_reference_within_an_actor(kits, compiled):
    a, *_ = kits
    with aiodag.InputNode():
        unpicklable = a.apply.bind(lambda: (each for each in ()))
        graph = a.apply.bind(lambda x, y: x is y, a.echo.bind(unpicklable), unpicklable)
    async with compiled(graph) as dag:
        assert await dag.execute() is True


@pytest.mark.every_launcher
@pytest.mark.parametrize("size", [10, 1 << 20])
async def test_a_value_is_captured_when_it_leaves(kits, compiled, size):
    a, b, c = kits

    def scribble(array, *_):
        before = int(array.sum())
        array += 100
        return before

    with aiodag.InputNode() as inp:
        made = a.echo.bind(inp)
        first = a.apply.bind(scribble, made)
        second = b.apply.bind(scribble, made, first)
        graph = aiodag.MultiOutputNode([first, second, c.apply.bind(scribble, made, second), made])
    async with compiled(graph, max_inflight=1) as dag:
        array = numpy.ones(size, numpy.int8)
        futures = [dag.execute(array), dag.execute(array)]
        array[:] = 9
        for *sums, result in await asyncio.gather(*futures):
            assert sums == [size] * 3
            assert (result == 1).all()
            assert result.flags.writeable


@pytest.mark.every_launcher
async def test_a_changed_constant_does_not_reach_the_next_request(kits, compiled):
    with aiodag.InputNode() as inp:
        graph = kits[0].apply.bind(lambda items, new: items.append(new) or items, [0], inp)
    async with compiled(graph) as dag:
        assert [await dag.execute(1), await dag.execute(2)] == [[0, 1], [0, 2]]


@pytest.mark.every_launcher
async def test_tensors_and_arrays_keep_dtype_and_shape(kits, compiled):
    a, b, _ = kits
    import torch  # Here, because actors import this file.

    grid = torch.arange(60_000.0).reshape(200, 300)
    tensors = [grid, grid.T, grid[3, 4], grid[:0], grid.bfloat16(), grid > 5, grid[:2].clone().requires_grad_()]
    arrays = [grid.numpy().T, grid.numpy()[::2], numpy.array(["a", "bc"]), numpy.frombuffer(bytes(1 << 17), "u1")]
    with aiodag.InputNode() as inp:
        graph = b.echo.bind(a.echo.bind(inp))
    async with compiled(graph) as dag:
        result = await dag.execute({"tensors": tensors, "arrays": arrays})
    for sent, got in zip(tensors, result["tensors"], strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert not got.requires_grad
    for sent, got in zip(arrays, result["arrays"], strict=True):
        numpy.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (2, 3), (300, 300)])
async def test_arrays_of_every_kind_arrive_as_they_were(kits, compiled, shape):
    numbers = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape) % 100
    dtypes = [*"?bBhHiIlLqQefdgFDG", ">f4", "M8[s]", "m8[ms]", "U2", "S2", "O", [("x", "i2"), ("y", "f8")]]
    dtypes += [numpy.dtype("f4", metadata={"unit": "m"}), ("i4", [("low", "i2"), ("high", "i2")])]
    arrays = [numpy.array(numbers).astype(dtype) for dtype in dtypes]
    arrays += [numpy.asfortranarray(numbers), numpy.ma.masked_greater(numbers, 2)]
    with aiodag.InputNode() as inp:
        graph = kits[0].echo.bind(inp)
    async with compiled(graph) as dag:
        result = await dag.execute(arrays)

    def facts(array):
        dtype, flags = array.dtype, array.flags
        metadata = dtype.metadata or None  # Before numpy 2.4, any pickle gives a time an empty one.
        return type(array), array.shape, dtype, dtype.fields, metadata, flags.f_contiguous, flags.aligned

    for sent, got in zip(arrays, result, strict=True):
        assert facts(got) == facts(sent)
        assert got.tolist() == sent.tolist()
        assert got.flags.writeable


@pytest.mark.every_launcher
async def test_a_class_with_no_module_of_its_own_keeps_its_identity(kits, compiled):
    class Local:
        pass

    with aiodag.InputNode() as inp:
        graph = kits[0].echo.bind(inp)
    async with compiled(graph) as dag:
        assert type(await dag.execute(Local())) is Local
