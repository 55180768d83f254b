"""Large values, and the memory that they take."""

import asyncio
import contextlib
import gc
import os
import re
import weakref
from collections import Counter
from pathlib import Path

import numpy
import pytest

import aiodag
from tests.support import idle, until

MB = 1 << 20
SEGMENT = re.compile(r"(\d+) +/memfd:aiodag.*?\nRss: +(\d+)", re.DOTALL)


def shared_bytes(dag, with_driver=True):
    """The memory that the segments of the caller and the actors really hold."""
    segments = Counter()
    for pid in {*[os.getpid()] * with_driver, *(actor.pid for actor in dag.stats().actors.values())}:
        for inode, kilobytes in SEGMENT.findall(Path(f"/proc/{pid}/smaps").read_text()):
            segments[inode] = max(segments[inode], int(kilobytes) << 10)  # The sender has touched every page.
    return segments.total()


@pytest.fixture
def echo(kits):
    with aiodag.InputNode() as inp:
        return kits[1].echo.bind(kits[0].echo.bind(inp))


@pytest.mark.every_launcher
async def test_a_hundred_large_results_can_be_kept_even_after_closing(echo, compiled):
    async with compiled(echo) as dag:
        results = [await dag.execute(numpy.full(MB, number, "u1")) for number in range(100)]
        assert shared_bytes(dag) >= 100 * MB
    assert all((result == number).all() for number, result in enumerate(results))


@pytest.mark.every_launcher
async def test_a_view_keeps_its_result_alive(echo, compiled):
    async with compiled(echo) as dag:
        view = (await dag.execute(numpy.ones(MB, "u1")))[10:20]
        for _ in range(10):
            await dag.execute(numpy.zeros(MB, "u1"))
    assert view.tolist() == [1] * 10


@pytest.mark.every_launcher
async def test_tiny_and_huge_values_alternate_to_two_readers_and_the_memory_returns(kits, compiled, journal):
    a, b, c = kits

    def describe(array):
        return len(array), int(array.min()), int(array.max())

    with aiodag.InputNode() as inp:
        made = a.apply.bind(numpy.full, inp[0], inp[1], "u1")
        graph = aiodag.MultiOutputNode(
            [b.note.bind(journal, b.apply.bind(describe, made)), c.apply.bind(describe, made)]
        )
    expected = [(size, number, number) for number, size in enumerate([10, 200 * MB] * 2)]
    async with compiled(graph) as dag:
        results = await asyncio.gather(*(dag.execute(size, number) for size, number, _ in expected))
        assert results == [[each, each] for each in expected]
        assert journal.entries == [str(each) for each in expected]
        await until(lambda: shared_bytes(dag) < 8 * MB)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_quick_stage_does_not_pile_large_values_up_before_a_slow_one(kits, compiled, journal, is_async):
    a, b, _ = kits

    def inflate(number):
        journal.write("made")
        return numpy.full(10 * MB, number, "u1")

    async def inflate_async(number):
        return inflate(number)

    def consume(array):
        journal.block_until("go")
        journal.write("used")
        return int(array[-1])

    with aiodag.InputNode() as inp:
        made = a.apply_async.bind(inflate_async, inp) if is_async else a.apply.bind(inflate, inp)
        graph = b.apply.bind(consume, made)
    async with compiled(graph) as dag:
        futures = [dag.execute(number) for number in range(80)]
        await until(lambda: len(journal.entries) >= 4)
        for _ in range(20):
            await dag.call(a.pid)
        journal.write("go")
        assert await asyncio.gather(*futures) == list(range(80))
    waiting = numpy.cumsum([{"made": 1, "used": -1, "go": 0}[entry] for entry in journal.entries])
    assert waiting.max() <= 8


async def test_a_part_of_a_result_that_is_kept_holds_no_other_part(kits, compiled):
    with aiodag.InputNode() as inp:
        graph = kits[0].apply.bind(lambda n: [numpy.full(100_000, n, "u1"), numpy.full(16 * MB, n, "u1")], inp)
    async with compiled(graph) as dag:
        kept = [(await dag.execute(number))[0] for number in range(20)]
        await until(lambda: shared_bytes(dag) < 12 * MB)
    assert [set(each) for each in kept] == [{number} for number in range(20)]


@pytest.mark.parametrize("is_whole", [False, True], ids=["mapped", "whole"])
@pytest.mark.parametrize("ending", ["skipped", "broken off"])
async def test_a_stream_that_does_not_finish_leaves_no_argument_of_its_reader_behind(
    kits, compiled, journal, ending, is_whole
):
    def make_argument():
        weakref.finalize(argument := numpy.zeros(10), journal.write, "freed")
        return argument

    async def read(argument, items):
        return [item async for item in items]

    a, b, _ = kits
    with aiodag.InputNode():
        argument = b.apply.bind(make_argument)
        stop = a.apply.bind(lambda _: aiodag.SKIP if ending == "skipped" else "text", b.apply.bind(len, argument))
        items = a.count.bind(stop)
        graph = b.apply_async.bind(read, argument, aiodag.whole(items) if is_whole else items)
    async with compiled(graph) as dag:
        with pytest.raises(TypeError) if ending == "broken off" else contextlib.nullcontext():
            await dag.execute()
        await idle(dag)
        await dag.call(b.apply, gc.collect)
        assert journal.entries == ["freed"]


@pytest.mark.parametrize("launcher", ["inline"])
async def test_an_actor_that_keeps_an_argument_is_freed_with_it(compiled, journal):
    """The collector cannot see inside an array, so no cycle may lead through one."""

    @aiodag.actor
    class Keeper:
        def keep(self, array):
            self.kept = array
            weakref.finalize(self, journal.write, "freed")

    with aiodag.InputNode() as inp:
        graph = Keeper.bind().keep.bind(inp)
    async with compiled(graph) as dag:
        await dag.execute(numpy.ones(MB, "u1"))
    gc.collect()
    assert journal.entries == ["freed"]
