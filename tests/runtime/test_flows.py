"""Flows, sequences and states."""

import asyncio
import contextvars
import functools
import itertools

import pytest

import aiodag
from tests.support import idle, until


class Tally:
    def __init__(self, journal):
        self.journal = journal
        self.total = 0

    def close(self):
        self.journal.write(f"closed {self.total}")


def accumulate(amount, tally):
    if amount == "block":
        tally.journal.write("blocked")
        tally.journal.block_until("go")
        amount = 1000
    tally.total += amount
    return tally.total


@pytest.fixture
def step(kits, journal):
    """A running total on one actor, and the total of those on another."""
    a, b, _ = kits
    state = aiodag.State(functools.partial(Tally, journal))
    with aiodag.InputNode() as inp:
        return b.apply.bind(accumulate, a.apply.bind(accumulate, inp, state), state)


async def closed(journal, *totals):
    expected = sorted(f"closed {total}" for total in totals)
    await until(lambda: sorted(each for each in journal.entries if each.startswith("closed")) == expected)


async def test_each_sequence_has_its_own_states(step, compiled, journal):
    async with compiled(step) as dag:
        async with dag.sequence() as first, dag.sequence() as second:
            assert [await first.execute(1), await second.execute(10), await first.execute(2)] == [1, 10, 4]
            assert journal.entries == []
        await closed(journal, 3, 4, 10, 10)
        with pytest.raises(aiodag.ClosedError, match="ended"):
            await first.execute(1)


async def test_outside_a_sequence_a_state_lasts_one_request(step, compiled, journal):
    async with compiled(step) as dag:
        assert [await dag.execute(1), await dag.execute(2)] == [1, 2]
        await closed(journal, 1, 1, 2, 2)


async def test_a_sequence_runs_its_requests_in_order_even_after_it_is_left(step, compiled):
    async with compiled(step) as dag, dag.sequence() as sequence:
        futures = [sequence.execute(number) for number in range(100)]
        assert dag.stats().inflight == 1
    assert [each.result() for each in futures] == list(itertools.accumulate(itertools.accumulate(range(100))))


async def test_after_a_cancelled_step_the_sequence_is_closed(step, compiled, journal):
    async with compiled(step) as dag:
        async with dag.sequence() as sequence:
            cancelled, queued = sequence.execute("block"), sequence.execute(1)
            await journal.sees("blocked")
            cancelled.cancel()
            with pytest.raises(aiodag.ClosedError, match="may disagree"):
                await sequence.execute(1)
        assert journal.entries == ["blocked"]
        journal.write("go")
        with pytest.raises(aiodag.ClosedError):
            await queued
        await closed(journal, 1000)


async def test_after_a_failed_step_the_sequence_is_closed(step, compiled):
    async with compiled(step) as dag, dag.sequence() as sequence:
        results = await asyncio.gather(*map(sequence.execute, [1, None, 2]), return_exceptions=True)
    assert [type(each) for each in results] == [int, TypeError, aiodag.ClosedError]


async def test_a_step_that_is_cancelled_in_the_line_stops_those_behind_it(step, compiled):
    async with compiled(step) as dag, dag.sequence() as sequence:
        futures = [sequence.execute(1) for _ in range(4)]
        futures[2].cancel()
        results = await asyncio.gather(*futures, return_exceptions=True)
    assert results[:2] == [1, 3]
    assert isinstance(results[3], aiodag.ClosedError)


@pytest.mark.every_launcher
async def test_closing_the_graph_drops_the_states_of_open_sequences(step, compiled, journal):
    async with compiled(step) as dag:
        await dag.sequence().execute(5)
    await closed(journal, 5, 5)


@pytest.fixture
def totals(step):
    @aiodag.flow(step=step)
    async def totals(step, count: int, amount: int = 1):
        async with step.sequence() as sequence:
            for _ in range(count):
                yield await sequence.execute(amount)

    return totals


async def test_a_flow_is_executed_and_streamed_like_a_graph(totals, compiled):
    async with compiled(totals) as dag:
        assert await dag.execute(3) == [1, 3, 6]
        assert [item async for item in dag.stream(count=2, amount=2)] == [2, 6]
        with pytest.raises(TypeError, match="missing argument 'count'"):
            dag.execute()
        await until(lambda: dag.stats().nodes["step/a.apply"].calls == 5)


async def test_leaving_a_flows_stream_drops_its_states(totals, compiled, journal):
    async with compiled(totals) as dag:
        async for _ in dag.stream(10**9, 0):
            break
        await closed(journal, 0, 0)
        await idle(dag)


async def test_flows_nest_and_inner_requests_are_never_refused(totals, step, compiled):
    @aiodag.flow(totals=totals, step=step)
    async def outer(width, *, totals, step):
        return await asyncio.gather(totals.execute(2), *map(step.execute, range(width)))

    async with compiled(outer, max_inflight=1, max_queued=0) as dag:
        admitted = dag.execute(300)
        with pytest.raises(aiodag.OverloadedError):
            await dag.execute(1)
    assert admitted.result() == [[1, 3], *range(300)]


async def test_a_flow_gets_copies_and_its_callers_context(compiled):
    user = contextvars.ContextVar("user")

    @aiodag.flow
    async def who(items):
        await asyncio.sleep(0)
        return user.get(), items

    async with compiled(who, max_inflight=1) as dag:
        items, futures = [], []
        for name in "xy":
            user.set(name)
            items.append(name)
            futures.append(dag.execute(items))
        assert await asyncio.gather(*futures) == [("x", ["x"]), ("y", ["x", "y"])]


async def test_a_flows_errors_and_cancellations_free_its_place(compiled):
    @aiodag.flow
    async def raising(error):
        if error:
            raise error
        await asyncio.Event().wait()

    async with compiled(raising, max_inflight=1) as dag:
        dag.execute(None).cancel()
        with pytest.raises(KeyError):
            await dag.execute(KeyError())
        with pytest.raises(aiodag.NodeError, match="raising raised CancelledError"):
            await dag.execute(asyncio.CancelledError())
        assert dag.stats().inflight == 0


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
async def test_a_flow_that_ends_early_takes_its_inner_requests_along(kits, compiled, journal, ending):
    with aiodag.InputNode() as inp:
        wait = kits[0].hang.bind(journal, inp)
    with aiodag.InputNode():
        count = kits[1].endless.bind(journal)

    @aiodag.flow(wait=wait, count=count)
    async def careless(wait, count):
        first, _second, items = wait.execute(1), wait.execute(2), count.stream()
        await anext(items)
        await journal.sees("waiting 2")
        journal.write("ready")
        if ending == "failed":
            raise KeyError
        await first

    async with compiled(careless) as dag:
        future = dag.execute()
        await journal.sees("ready")
        future.cancel()
        await asyncio.gather(future, return_exceptions=True)
        await idle(dag)
        assert {"cancelled 1", "cancelled 2", "closed"} <= set(journal.entries)
