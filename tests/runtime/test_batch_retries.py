"""A batch that raises is tried one call at a time, and each try sees the arguments as they were sent."""

import asyncio
import threading
from types import SimpleNamespace

import numpy
import pytest

import aiodag
from aiodag.worker.engine.snapshots import Recorder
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


@pytest.mark.parametrize("reads_the_result", [True, False])
async def test_a_later_call_on_the_actor_sees_the_change_once(reads_the_result):
    halver = Halver.bind()
    with aiodag.InputNode() as inp:
        halved = halver.halve.bind(inp)
        graph = halver.apply.bind(lambda box, _: box["values"][0], inp, halved if reads_the_result else None)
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


async def test_a_lock_is_passed_again_but_a_call_whose_generator_may_be_used_up_fails():
    def equip(box):
        return box | {"tool": (each for each in "once") if box["values"].size == 1 else threading.Lock()}

    halver = Halver.bind()
    with aiodag.InputNode() as inp:
        graph = halver.halve.bind(halver.apply.bind(equip, inp))
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await outcomes(dag, [box(False, 1)] * 4) == [4] * 4
        assert await outcomes(dag, [box(False), box(True), box(False, 1), box(False)]) == [4, ValueError, ValueError, 4]


@pytest.mark.parametrize("checks_first", [True, False])
async def test_writes_to_the_actors_own_objects_happen_once(checks_first):
    @aiodag.actor
    class Sessions:
        def __init__(self):
            self.sessions = {"list": [], "object": SimpleNamespace(words=[])}

        def find(self, name):
            return self.sessions[name]

        @aiodag.batch(max_size=4, max_wait=60)
        def add(self, sessions, words):
            assert not (checks_first and "bad" in words)
            for session, word in zip(sessions, words, strict=True):
                assert word != "bad"
                getattr(session, "words", session).append(word)
            return words

    sessions = Sessions.bind()
    with aiodag.InputNode() as inp:
        graph = sessions.add.bind(sessions.find.bind(inp[0]), inp[1])
    async with aiodag.compile(graph, launcher="local") as dag:
        sent = [("list", "a"), ("object", "b"), ("list", "c"), ("list", "bad")]
        results = await asyncio.gather(*(dag.execute(*each) for each in sent), return_exceptions=True)
        assert results[:3] == ["a", "b", "c"]
        assert await dag.call(sessions.find, "list") == [["a", "c"]]
        assert await dag.call(sessions.find, "object") == [SimpleNamespace(words=["b"])]


async def test_a_retry_does_not_begin_with_what_a_later_call_has_written(journal):
    @aiodag.actor
    class Reader(Kit):
        @aiodag.batch(max_size=2, max_wait=60)
        async def read(self, lists):
            if len(lists) > 1:
                raise MemoryError
            at_the_start = [list(each) for each in lists]
            await until(lambda: len(journal.entries) == 2)
            return at_the_start

    reader = Reader.bind()
    with aiodag.InputNode() as inp:
        graph = reader.read.bind(inp)
        reader.note.bind(journal, "written", reader.apply.bind(list.append, inp, "later"))
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await outcomes(dag, [[], []]) == [[], []]


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_restored_in_place(order):
    array = numpy.arange(60_000.0).reshape(200, 300).copy(order)
    snapshot, expected = Recorder().snapshot(array), array.tolist()
    array += 1
    assert snapshot.restored(in_place=True) is array
    assert array.tolist() == expected
