"""Batched methods."""

import asyncio
import random

import numpy
import pytest

import aiodag
from tests.kit import Kit
from tests.support import idle, until


def work(values):
    """Each result is a value and the batch that it was in."""
    if "raise" in values:
        raise KeyError("raise")
    if "short" in values:
        return values[1:]
    return [ValueError("bad") if value == "bad" else (value, values) for value in values]


@aiodag.actor
class Batched(Kit):
    @aiodag.batch(max_size=8)
    def plain(self, values):
        return work(values)

    @aiodag.batch(max_size=8)
    async def waiting(self, values):
        await asyncio.sleep(0)
        return work(values)

    @aiodag.batch(max_size=4, max_wait=600)
    def patient(self, values):
        return work(values)

    @aiodag.batch(max_wait=0.02)
    def brief(self, values):
        return work(values)

    @aiodag.batch(max_cost=5, cost=len)
    def costed(self, values):
        return work(values)

    @aiodag.batch
    def scaled(self, values: list[float], offsets, *, factors: list[int] = 2) -> list[float | Exception]:
        return numpy.array(values) * factors + offsets

    @aiodag.batch(max_size=8)
    def stateful(self, values, states):
        for value, state in zip(values, states, strict=True):
            state.append(value)
        return [(list(state), len(batch)) for state, (_, batch) in zip(states, work(values), strict=True)]

    @aiodag.batch(max_size=2, max_wait=600)
    async def hanging(self, journals, values):
        await self.hang(journals[0], values)
        return values

    @aiodag.batch(max_size=2, max_wait=600)
    def reusing(self, values):
        self.memory = getattr(self, "memory", numpy.zeros((2, 20_000)))
        self.memory[:, 0] = values
        return self.memory


@pytest.fixture(scope="session")
async def batched(kits, launcher):
    actor = Batched.bind()
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode([actor.echo.bind(each.echo.bind(inp)) for each in kits])
    async with aiodag.compile(graph, launcher=launcher):
        yield actor


@pytest.fixture(params=["plain", "waiting"])
def method(batched, request):
    return getattr(batched, request.param)


def graph_of(method, *more):
    with aiodag.InputNode() as inp:
        return method.bind(inp, *more)


async def while_busy(dag, actor, journal, send):
    """What `send` gives, once the actor, which was busy while it ran, is free."""
    await dag.call(actor.pid)
    blocking = asyncio.create_task(dag.call(actor.block, journal, len(journal.entries)))
    await until(lambda: journal.entries[-1:] and journal.entries[-1].startswith("blocked"))
    futures = send()
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    journal.write("go")
    await blocking
    journal.path.write_text("")
    return await asyncio.gather(*futures, return_exceptions=True)


async def test_a_batch_is_what_is_ready_and_a_lone_call_does_not_wait(batched, method, compiled, journal):
    async with compiled(graph_of(method)) as dag, compiled(graph_of(method)) as other:
        assert await dag.execute("alone") == ("alone", ["alone"])
        assert await dag.call(method, 1) == [(1, [1])]
        results = await while_busy(dag, batched, journal, lambda: [(dag, other)[n % 2].execute(n) for n in range(11)])
    assert results == [(n, list(range(8)) if n < 8 else [8, 9, 10]) for n in range(11)]


async def test_a_bad_or_cancelled_member_disturbs_no_other(batched, method, compiled, journal):
    good = list(range(7))

    def with_one_cancelled():
        futures = [dag.execute(each) for each in ["cancelled", *good]]
        futures.pop(0).cancel()
        return futures

    async with compiled(graph_of(method)) as dag:
        *results, bad = await while_busy(dag, batched, journal, lambda: list(map(dag.execute, [*good, "bad"])))
        assert (results, repr(bad)) == ([(n, [*good, "bad"]) for n in good], "ValueError('bad')")
        raised, *results = await while_busy(dag, batched, journal, lambda: list(map(dag.execute, ["raise", *good])))
        assert (results, type(raised)) == ([(n, [n]) for n in good], KeyError)
        for each in await while_busy(dag, batched, journal, lambda: list(map(dag.execute, [1, "short"]))):
            assert isinstance(each, aiodag.NodeError)
            assert "a list of 2 results for its batch, but gave 1" in str(each)
        assert await while_busy(dag, batched, journal, with_one_cancelled) == [(n, good) for n in good]


async def test_costs_bound_a_batch_and_a_failing_cost_fails_its_own_call(batched, compiled, journal):
    values = ["aa", "bbb", "c", None, "dddd", "too dear", "e"]
    async with compiled(graph_of(batched.costed)) as dag:
        results = await while_busy(dag, batched, journal, lambda: list(map(dag.execute, values)))
    assert isinstance(results.pop(3), TypeError)
    assert [batch for _, batch in results] == [*[["aa", "bbb"]] * 2, *[["c", "dddd"]] * 2, ["too dear"], ["e"]]


async def test_max_wait_holds_a_batch_until_it_is_full_or_the_time_is_up(batched, compiled):
    async with compiled(graph_of(batched.patient)) as dag:
        futures = []
        for number in range(4):
            futures.append(dag.execute(number))
            await dag.call(batched.pid)
        assert await asyncio.gather(*futures) == [(n, [0, 1, 2, 3]) for n in range(4)]
        assert await dag.call(batched.brief, 1) == [(1, [1])]


async def test_constants_and_defaults_are_lists_too_and_types_are_the_elements(batched, compiled):
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode([batched.scaled.bind(inp.x, 1), batched.scaled.bind(inp.x, 0, factors=inp.k)])
        single = batched.scaled.bind(inp.x, 0)
    async with compiled(graph) as dag:
        assert await asyncio.gather(dag.execute(x=1), dag.execute(x=2, k=5)) == [[3, 2], [5, 10]]
    plan = aiodag.plan(single)
    assert ([each.annotation for each in plan.inputs], plan.result_annotation) == ([float, int], float)


async def test_items_of_a_stream_share_batches_and_keep_their_order(kits, batched, method, compiled):
    with aiodag.InputNode() as inp:
        full = batched.patient.bind(kits[0].count.bind(8))
    async with compiled(full) as dag:
        assert await dag.execute() == [(n, list(range(n - n % 4, n - n % 4 + 4))) for n in range(8)]
    for source in (kits[0], batched):
        with aiodag.InputNode() as inp:
            graph = method.bind(source.generate.bind(iter, inp))[0]
        async with compiled(graph) as dag:
            left, failing = dag.stream(range(10**9)), dag.stream([1, aiodag.SKIP, 2, "bad", 3])
            assert await asyncio.gather(*(dag.execute(range(n)) for n in (0, 1, 200))) == [[], [0], list(range(200))]
            assert [await anext(left), await anext(failing), await anext(failing)] == [0, 1, 2]
            with pytest.raises(ValueError, match="bad"):
                await anext(failing)
            await left.aclose()
            await idle(dag)


async def test_an_items_result_is_captured_before_the_next_batch(kits, batched, compiled):
    with aiodag.InputNode():
        graph = batched.reusing.bind(kits[0].count.bind(60))
    async with compiled(graph) as dag:
        for rows in await asyncio.gather(dag.execute(), dag.execute()):
            assert [row[0] for row in rows] == list(range(60))


async def test_sequences_join_and_leave_between_steps(batched, compiled):
    async def run(name, steps):
        async with dag.sequence() as sequence:
            results = [await sequence.execute((name, step)) for step in range(steps)]
        assert results[-1][0] == [(name, step) for step in range(steps)]
        return [size for _, size in results]

    async with compiled(graph_of(batched.stateful, aiodag.State(list))) as dag:
        longest, *_ = await asyncio.gather(*(run(name, 400 if name == 0 else 20) for name in range(8)))
    assert max(longest) > 1 == longest[-1]


async def test_a_method_with_a_state_is_not_tried_again(batched, compiled, journal):
    async with compiled(graph_of(batched.stateful, aiodag.State(list))) as dag:
        results = await while_busy(dag, batched, journal, lambda: list(map(dag.execute, [1, "raise"])))
    assert [type(each) for each in results] == [KeyError] * 2


async def test_a_later_call_waits_for_the_batch_to_start(batched, compiled, journal):
    with aiodag.InputNode() as inp:
        graph = batched.hanging.bind(journal, inp)
        batched.note.bind(journal, "later")
    async with compiled(graph) as dag:
        first = dag.execute(1)
        await dag.call(batched.pid)
        second = dag.execute(2)
        await until(lambda: len(journal.entries) == 3)
        assert journal.entries == ["waiting [1, 2]", "later", "later"]
        first.cancel()
        await dag.call(batched.pid)
        assert "cancelled [1, 2]" not in journal.entries
        second.cancel()
        await journal.sees("cancelled [1, 2]")
        journal.write("go")
        assert await asyncio.gather(dag.execute(3), dag.execute(4)) == [3, 4]


async def test_answers_stay_right_under_random_cancellation(kits, batched, compiled):
    with aiodag.InputNode() as inp:
        first = batched.waiting.bind(kits[0].echo.bind(inp))[0]
        graph = batched.waiting.bind(kits[1].echo.bind(batched.plain.bind(kits[2].count.bind(first))[0]))[0]
    chance = random.Random(0)
    async with compiled(graph, max_inflight=24) as dag:
        futures = [dag.execute(number % 50) for number in range(300)]
        for number, future in enumerate(futures):
            chance.choice(futures[number : number + 30]).cancel() if number % 2 else None
            await asyncio.wait([future])
            assert future.cancelled() or future.result() == list(range(number % 50))
        await idle(dag)


def test_what_cannot_be_batched_is_refused():
    for options, message in [
        ({"max_size": 0}, "max_size"),
        ({"max_cost": 3}, "go together"),
        ({"max_wait": -1}, "wait"),
    ]:
        with pytest.raises(aiodag.GraphError, match=message):
            aiodag.batch(**options)
    with pytest.raises(aiodag.GraphError, match="count is a generator"):
        aiodag.batch()(Kit.count)
    actor = Batched.bind()
    with pytest.raises(aiodag.GraphError, match="ordered=True"):
        aiodag.compile(graph_of(actor.plain), ordered=True)
    with pytest.raises(aiodag.GraphError, match="cannot take whole"), aiodag.InputNode():
        aiodag.plan(actor.waiting.bind(aiodag.whole(actor.count.bind(1))))
