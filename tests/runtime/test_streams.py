import asyncio
import contextlib
import itertools
import sys
import time

import pytest

import aiodag
from aiodag.transport.streams import CAPACITY
from tests.support import PATIENCE, idle, until


async def collect(stream):
    return [item async for item in stream]


@pytest.mark.every_launcher
async def test_a_stream_runs_through_every_stage(kits, compiled):
    a, b, c = kits

    async def twice(item):
        yield item
        yield -item

    with aiodag.InputNode() as inp:
        graph = a.add.bind(c.generate_async.bind(twice, b.add.bind(a.count.bind(inp.stop), inp.amount)), 0)
    expected = [sign * (number + 10) for number in range(200) for sign in (1, -1)]
    async with compiled(graph) as dag:
        assert await collect(dag.stream(stop=200, amount=10)) == expected
        assert await dag.execute(stop=200, amount=10) == expected
        assert await collect(dag.stream(stop=0)) == []


async def test_items_arrive_before_the_generator_ends(kits, compiled, journal):
    a, b, _ = kits

    def pause_between():
        yield 1
        journal.block_until("go")
        yield 2

    with aiodag.InputNode():
        graph = b.echo.bind(a.generate.bind(pause_between))
    async with compiled(graph) as dag:
        stream = dag.stream()
        assert await anext(stream) == 1
        journal.write("go")
        assert await collect(stream) == [2]


async def test_stream_on_a_plain_graph_gives_one_item(kits, compiled):
    with aiodag.InputNode() as inp:
        graph = kits[0].echo.bind(inp)
    async with compiled(graph) as dag:
        assert await collect(dag.stream([1, 2])) == [[1, 2]]


async def test_streams_of_one_source_pair_up(kits, compiled):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        numbers = a.count.bind(inp)
        graph = a.add.bind(c.add.bind(b.add.bind(numbers, 1000), numbers), numbers)
    async with compiled(graph) as dag:
        assert await dag.execute(300) == [1000 + 3 * number for number in range(300)]


async def test_whole_gives_an_iterator_to_a_method_and_a_list_to_the_caller(kits, compiled):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        numbers = aiodag.whole(a.count.bind(inp))
        graph = aiodag.MultiOutputNode([numbers, a.total.bind(numbers), b.total.bind(numbers)])
    async with compiled(graph) as dag:
        assert await dag.execute(100) == [list(range(100)), 4950, 4950]


@pytest.mark.parametrize("reader", [0, 1], ids=["same actor", "other actor"])
async def test_a_whole_reader_that_returns_early_stops_the_generator(kits, compiled, journal, reader):
    with aiodag.InputNode():
        graph = kits[reader].apply_async.bind(anext, aiodag.whole(kits[0].endless.bind(journal)))
    async with compiled(graph) as dag:
        assert await dag.execute() == 0
        assert journal.entries[-1] == "closed"


async def test_a_reader_may_leave_before_the_generators_actor_has_heard_of_the_request(kits, compiled, journal):
    a, b, c = kits

    async def read_nothing(_):
        journal.write("go")

    with aiodag.InputNode() as inp:
        numbers = a.generate.bind(lambda _: itertools.count(), c.hang.bind(journal, inp))
        graph = b.apply_async.bind(read_nothing, aiodag.whole(numbers))
    async with compiled(graph) as dag:
        assert await dag.execute(1) is None


async def test_a_reader_that_stops_pauses_its_own_generator_only(kits, compiled, journal):
    a, b, _ = kits

    def numbers(log):
        for number in itertools.count() if log else range(2000):
            if log:
                log.write(number)
            yield number

    with aiodag.InputNode() as inp:
        graph = b.echo.bind(a.generate.bind(numbers, inp))
    async with compiled(graph) as dag:
        stalled = dag.stream(journal)
        assert await anext(stalled) == 0
        assert len(await collect(dag.stream(None))) == 2000
        assert len(journal.entries) <= 2 * CAPACITY + 2
        assert [await anext(stalled) for _ in range(500)] == list(range(1, 501))
        await stalled.aclose()


@pytest.mark.every_launcher
@pytest.mark.parametrize("how", ["aclose", "break", "timeout"])
async def test_leaving_a_stream_closes_its_generator(kits, compiled, journal, how):
    a, b, _ = kits

    async def one_then_wait(number):
        await asyncio.sleep(3600 * number)

    with aiodag.InputNode():
        graph = b.apply_async.bind(one_then_wait, a.endless.bind(journal))
    async with compiled(graph) as dag:
        if how == "break":
            async for _ in dag.stream():
                break
        else:
            stream = dag.stream()
            await anext(stream)
        if how == "aclose":
            await stream.aclose()
            assert await collect(stream) == []
        elif how == "timeout":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
            with pytest.raises(aiodag.ClosedError):
                await anext(stream)
        await journal.sees("closed")
        await idle(dag)


def three_then_fail():
    yield from range(3)
    raise ValueError("the fourth")


@pytest.mark.parametrize("stages", [0, 1, 3])
async def test_an_error_follows_the_items_before_it(kits, compiled, stages):
    with aiodag.InputNode():
        graph = kits[0].generate.bind(three_then_fail)
        for kit in [*kits[1:], kits[2]][:stages]:
            graph = kit.echo.bind(graph)
    async with compiled(graph) as dag:
        for _ in range(20):
            stream = dag.stream()
            await idle(dag)
            assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
            with pytest.raises(ValueError, match="the fourth"):
                await anext(stream)


async def test_an_error_does_not_wait_for_an_item_that_is_stuck_nor_pass_for_the_end(kits, compiled, journal):
    a, b, c = kits
    with aiodag.InputNode():
        items = a.generate.bind(three_then_fail)
        c.note.bind(journal, "summed", c.total.bind(aiodag.whole(items)))
        graph = b.hang.bind(journal, items)
    async with compiled(graph) as dag:
        with pytest.raises(ValueError, match="the fourth"):
            await anext(dag.stream())
        await idle(dag)
    assert journal.entries == ["waiting 0", "cancelled 0"]


async def test_leaving_a_block_ends_the_stream_that_was_being_read(kits, compiled, journal):
    with aiodag.InputNode():
        graph = kits[0].endless.bind(journal)
    async with compiled(graph, max_inflight=1) as dag:
        async with dag.sequence() as sequence:
            first = sequence.stream()
            assert await anext(first) == 0
        second = dag.stream()
        assert await anext(second) == 0
    assert journal.entries.count("closed") == 2


async def test_a_stream_does_not_look_finished_while_another_call_can_fail(kits, compiled, journal):
    a, b, _ = kits
    with aiodag.InputNode():
        graph = a.count.bind(1)
        b.fail.bind(KeyError("late"), b.hang.bind(journal, 0))
    async with compiled(graph) as dag:
        stream = dag.stream()
        assert await anext(stream) == 0
        journal.write("go")
        with pytest.raises(KeyError):
            await anext(stream)


async def test_a_mapped_call_holds_back_no_later_call(kits, compiled, journal):
    a, b, _ = kits

    def after_go():
        journal.block_until("go")
        yield 1

    with aiodag.InputNode():
        graph = b.add.bind(a.generate.bind(after_go))
        b.note.bind(journal, "go")
    async with compiled(graph) as dag:
        assert await dag.execute() == [2]


@pytest.mark.every_launcher
async def test_a_generator_may_reuse_the_object_that_it_yields(kits, compiled):
    a, b, _ = kits

    def growing():
        items = []
        for number in range(50):
            items.append(number)
            yield items

    with aiodag.InputNode():
        lists = a.generate.bind(growing)
        graph = aiodag.MultiOutputNode([aiodag.whole(each.apply.bind(len, lists)) for each in (a, b)])
    async with compiled(graph) as dag:
        assert await dag.execute() == [list(range(1, 51))] * 2


async def test_close_does_not_wait_for_a_stream_that_only_the_closer_could_read(kits, compiled, journal):
    with aiodag.InputNode():
        graph = kits[0].endless.bind(journal)
    async with compiled(graph) as dag:
        stream = dag.stream()
        await anext(stream)
    with pytest.raises(aiodag.ClosedError):
        await collect(stream)
    await journal.sees("closed")


async def test_close_waits_for_a_stream_that_another_task_reads(kits, compiled, journal):
    async def read_slowly(stream):
        first = await anext(stream)
        journal.write("reading")
        await until(lambda: not dag.is_open)
        await asyncio.sleep(0.2)
        return [first, *await collect(stream)]

    with aiodag.InputNode():
        graph = kits[0].count.bind(500)
    async with compiled(graph) as dag:
        reading = asyncio.create_task(read_slowly(dag.stream()))
        await journal.sees("reading")
    assert await reading == list(range(500))


async def test_items_that_have_arrived_are_read_at_once_and_make_room(kits, compiled):
    a, b, _ = kits

    def odd_numbers_then_a_fault():
        for number in range(10 * CAPACITY):
            yield number if number % 2 else aiodag.SKIP
        raise ValueError("the last word")

    def has_read_all():
        items.extend(stream.read_ready())
        return len(items) == 5 * CAPACITY

    with aiodag.InputNode():
        graph = b.echo.bind(a.generate.bind(odd_numbers_then_a_fault))
    async with compiled(graph) as dag:
        stream, items = dag.stream(), []
        await until(has_read_all)
        assert items == list(range(1, 10 * CAPACITY, 2))
        assert stream.read_ready() == []
        with pytest.raises(ValueError, match="the last word"):
            await anext(stream)


async def test_reading_only_what_is_ready_gets_items_that_use_up_all_credits(kits, compiled):
    def has_read_all():
        sizes.extend(map(len, stream.read_ready()))
        return len(sizes) == 3

    with aiodag.InputNode():
        graph = kits[0].generate.bind(lambda: (bytes(9 << 20) for _ in range(3)))
    async with compiled(graph) as dag:
        stream, sizes = dag.stream(), []
        await until(has_read_all)
        assert await collect(stream) == []
    assert sizes == [9 << 20] * 3


async def test_a_filter_that_lets_nothing_through_does_not_starve_other_requests(kits, compiled, journal):
    a, b, _ = kits

    def negative_only(item):
        journal.write("filtering")
        time.sleep(0.005)
        if item < 0:
            yield item

    with aiodag.InputNode() as inp:
        graph = b.generate.bind(negative_only, a.generate.bind(inp))
    async with compiled(graph) as dag, contextlib.aclosing(dag.stream(itertools.count)):
        await journal.sees("filtering")
        async with asyncio.timeout(PATIENCE):
            assert await dag.execute(lambda: iter([-1])) == [-1]


@aiodag.actor
class Stopper:
    def plain(self, number):
        return next(iter(())) if number == 2 else number

    @aiodag.batch
    def batched(self, numbers):
        return [self.plain(each) for each in numbers]

    @aiodag.batch
    async def batched_coroutine(self, numbers):
        return self.batched(numbers)

    def add_two(self, number):
        return number + 2

    def generator(self, number):
        yield self.plain(number)


@pytest.mark.parametrize("is_on_one_actor", [False, True])
async def test_a_stop_iteration_in_a_method_is_never_taken_for_the_end_of_its_stream(kits, compiled, is_on_one_actor):
    stopper = Stopper.bind()
    with aiodag.InputNode():
        keeper = stopper.plain.bind(0)
    async with compiled(keeper):
        for method in ("plain", "batched", "batched_coroutine", "generator"):
            with aiodag.InputNode():
                items = stopper.generator.bind(0) if is_on_one_actor else kits[0].count.bind(5)
                graph = getattr(stopper, method).bind(stopper.add_two.bind(items) if is_on_one_actor else items)
            async with compiled(graph) as dag:
                with pytest.raises(aiodag.NodeError, match="StopIteration"):
                    await dag.execute()


@pytest.mark.parametrize("producer", ["actor", "flow"])
async def test_clean_ups_that_overlap_leave_no_exception_behind(kits, compiled, journal, producer):
    async def items(name):
        try:
            for number in itertools.count():
                journal.write(f"{name} {number}")
                yield number
        finally:
            journal.write(f"{name} is closing")
            await journal.sees(f"{name} may close")

    with aiodag.InputNode() as inp:
        graph = kits[0].generate_async.bind(items, inp)
    async with compiled(graph if producer == "actor" else aiodag.flow(items)) as dag:
        for name in "ab":
            stream = dag.stream(name)
            await journal.sees(f"{name} 63")  # It now waits for its reader, outside the generator.
            await stream.aclose()
            await journal.sees(f"{name} is closing")
        for left, name in ((1, "a"), (0, "b")):
            journal.write(f"{name} may close")
            await until(lambda: dag.stats().inflight == left)  # noqa: B023
        in_actor = await dag.call(kits[0].apply, sys.exception) if producer == "actor" else [None]
    assert (in_actor, sys.exception()) == ([None], None)
