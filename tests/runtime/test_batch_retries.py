"""A batch that raises is tried one call at a time, and each try sees the arguments as they were sent."""

import asyncio
import threading

import numpy
import pytest

import aiodag
from tests.kit import Kit
from tests.support import until


@aiodag.actor
class Halver(Kit):
    @aiodag.batch(max_size=4, max_wait=60)
    def halve(self, boxes):
        for box in boxes:
            box["values"] /= 2
        if any(box["is_bad"] for box in boxes):
            raise ValueError("a bad box")
        return [float(box["values"].mean()) for box in boxes]

    @aiodag.batch(max_size=4, max_wait=60)
    async def halve_async(self, boxes):
        return self.halve(boxes)


def box(is_bad, size=4):
    return {"values": numpy.full(size, 8.0), "is_bad": is_bad}


async def outcomes(dag, inputs):
    results = await asyncio.gather(*map(dag.execute, inputs), return_exceptions=True)
    return [type(each) if isinstance(each, Exception) else each for each in results]


@pytest.mark.parametrize("method", ["halve", "halve_async"])
@pytest.mark.parametrize("by_reference", [False, True])
async def test_one_bad_input_changes_no_other_answer(method, by_reference):
    halver = Halver.bind()
    with aiodag.InputNode() as inp:
        graph = getattr(halver, method).bind(halver.echo.bind(inp) if by_reference else inp)
    async with aiodag.compile(graph, launcher="local") as dag:
        for size in (4, 100_000):
            assert await outcomes(dag, [box(n == 2, size) for n in range(4)]) == [4, 4, ValueError, 4]


async def test_a_later_call_on_the_actor_sees_the_change_once():
    halver = Halver.bind()
    with aiodag.InputNode() as inp:
        graph = halver.apply.bind(lambda box, _: box["values"][0], inp, halver.halve.bind(inp))
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await outcomes(dag, [box(n == 0) for n in range(4)]) == [ValueError, 4, 4, 4]


async def test_the_items_before_a_bad_one_are_right():
    with aiodag.InputNode() as inp:
        graph = Halver.bind().halve.bind(Kit.bind().generate.bind(list, inp))
    items = []
    async with aiodag.compile(graph, launcher="local") as dag:
        with pytest.raises(ValueError, match="a bad box"):
            async for item in dag.stream([box(n == 3) for n in range(4)]):
                items.append(item)
    assert items == [4, 4, 4]


async def test_arguments_that_cannot_be_copied_are_not_tried_again():
    halver = Halver.bind()
    with aiodag.InputNode() as inp:
        graph = halver.halve.bind(halver.apply.bind(lambda box: box | {"lock": threading.Lock()}, inp))
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await outcomes(dag, [box(False)] * 4) == [4] * 4
        assert await outcomes(dag, [box(n == 2) for n in range(4)]) == [ValueError] * 4


async def test_a_later_call_that_overlaps_the_retries_cannot_write_to_their_arguments(journal):
    @aiodag.actor
    class Reader(Kit):
        @aiodag.batch(max_size=2, max_wait=60)
        async def read(self, lists):
            if len(lists) > 1:
                raise MemoryError
            await until(lambda: len(journal.entries) == 2)
            return lists

    reader = Reader.bind()
    with aiodag.InputNode() as inp:
        graph = reader.read.bind(inp)
        reader.note.bind(journal, "written", reader.apply.bind(list.append, inp, "later"))
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await outcomes(dag, [[], []]) == [[], []]
