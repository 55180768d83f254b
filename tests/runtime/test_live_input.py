"""`aiodag.streamed`, and a flow's `AsyncIterator`."""

import asyncio
import itertools
import os
import signal
from collections.abc import AsyncIterator

import numpy
import pytest

import aiodag
from aiodag.transport.streams import CAPACITY
from tests.kit import Kit
from tests.support import idle, until


class Microphone:
    """The test hands it each item. An exception is raised, and None is the end."""

    def __init__(self, *items):
        self.queue, self.pulled, self.closings = asyncio.Queue(), 0, 0
        self.say(*items)

    def say(self, *items):
        for item in items:
            self.queue.put_nowait(item)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if isinstance(item := await self.queue.get(), BaseException):
            raise item
        if item is None:
            raise StopAsyncIteration
        self.pulled += 1
        return item

    async def aclose(self):
        self.closings += 1


def chain(kits):
    with aiodag.InputNode() as inp:
        return kits[1].add.bind(kits[0].echo.bind(aiodag.streamed(inp.audio)), inp.amount)


def as_a_flow(kits):
    with aiodag.InputNode() as inp:
        step = kits[0].add.bind(inp[0], inp[1])

    @aiodag.flow(step=step)
    async def added(step, audio: AsyncIterator[int], amount: int = 1):
        async for item in audio:
            yield await step.execute(item, amount)

    return added


def through_a_flow(kits):
    @aiodag.flow(inner=chain(kits))
    async def passed_on(inner, audio: AsyncIterator[int], amount: int = 1):
        async for item in inner.stream(audio=audio, amount=amount):
            yield item

    return passed_on


forms = pytest.mark.parametrize("form", [chain, as_a_flow, through_a_flow])


@pytest.mark.every_launcher
@forms
async def test_outputs_flow_while_inputs_still_arrive(compiled, kits, form):
    async with compiled(form(kits)) as dag:
        stream = dag.stream(audio=(microphone := Microphone()), amount=10)
        for number in range(3):
            microphone.say(number)
            assert await anext(stream) == number + 10
        microphone.say(None)
        assert [item async for item in stream] == []
        await until(lambda: microphone.closings == 1)
        for iterable in ([1, 2], (1, 2), range(1, 3), iter([1, 2]), numpy.array([1, 2]), Microphone(1, 2, None)):
            assert await dag.execute(audio=iterable) == [2, 3]
        assert await dag.execute(audio=[]) == []
        assert await dag.execute(audio=range(1000)) == list(range(1, 1001))


@forms
async def test_items_are_pulled_only_as_fast_as_they_are_read(compiled, kits, form):
    counter = itertools.count()
    async with compiled(form(kits)) as dag:
        stream = dag.stream(audio=(number for number in counter))
        assert await anext(stream) == 1
        for _ in range(30):  # Each takes the same way, and so gives the stalled one time to run ahead.
            await dag.execute(audio=[1])
        assert next(counter) <= 6 * CAPACITY
        await stream.aclose()


@forms
async def test_the_iterables_error_follows_its_items_and_fails_the_request(compiled, kits, form):
    async with compiled(form(kits)) as dag:
        microphone, got = Microphone(1, 2, KeyError("unplugged")), []
        with pytest.raises(KeyError, match="unplugged"):
            async for item in dag.stream(audio=microphone):
                got.append(item)
        assert got == [2, 3]
        await until(lambda: microphone.closings == 1)
        with pytest.raises(aiodag.NodeError, match="raised CancelledError"):
            await dag.execute(audio=Microphone(asyncio.CancelledError()))
        with pytest.raises(aiodag.NodeError, match="cannot be pickled"):
            await dag.execute(audio=[(each for each in ())])
        with pytest.raises(aiodag.InvalidInputError, match="audio is a stream, so it takes an iterable, not int"):
            await dag.execute(audio=3)


@forms
async def test_the_iterable_is_closed_however_the_request_ends(compiled, kits, form):
    running, queued, refused, failing, at_close = (Microphone() for _ in range(5))
    async with compiled(form(kits), max_inflight=1, max_queued=1) as dag:
        futures = [dag.execute(audio=each) for each in (running, queued)]
        with pytest.raises(aiodag.OverloadedError):
            await dag.execute(audio=refused)
        queued.say(1)
        running.say(1)
        await until(lambda: running.pulled)
        for future in reversed(futures):
            future.cancel()
        await idle(dag)
        failing.say("text")
        with pytest.raises(TypeError):
            await dag.execute(audio=failing)
        left = dag.execute(audio=at_close)
        await dag.close(0.01)
        with pytest.raises(aiodag.ClosedError):
            await left
    assert [each.closings for each in (running, queued, refused, failing, at_close)] == [1] * 5
    assert queued.pulled == 0


async def test_a_reader_that_leaves_early_ends_the_input(compiled, kits):
    async def first_two(items):
        return [await anext(items), await anext(items)]

    with aiodag.InputNode() as inp:
        graph = kits[0].apply_async.bind(first_two, aiodag.whole(aiodag.streamed(inp)))
    async with compiled(graph) as dag:
        assert await dag.execute(microphone := Microphone(1, 2)) == [1, 2]
        assert microphone.closings == 1
        assert await dag.execute(itertools.count()) == [0, 1]


async def test_it_binds_like_a_generators_stream(compiled, kits):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        pairs, other = aiodag.streamed(inp.pairs), aiodag.streamed(inp[0])
        sums = c.add.bind(a.echo.bind(pairs["x"]), aiodag.streamed(inp.pairs)["y"])
        last = b.echo.bind("ended").after(pairs)
        graph = aiodag.MultiOutputNode(
            [aiodag.whole(sums), aiodag.whole(pairs["x"]), a.total.bind(aiodag.whole(other)), last]
        )
    async with compiled(graph) as dag:
        assert await dag.execute([5, 6], pairs=[{"x": 1, "y": 2}, {"x": 3, "y": 4}]) == [[3, 7], [1, 3], 11, "ended"]
        with pytest.raises(aiodag.InvalidInputError, match=r"an item of streamed\(inp.pairs\) lacks a part: KeyError"):
            await dag.execute([], pairs=[{"x": 1}])
        await until(
            lambda: {(each.source, each.receiver) for each in dag.stats().edges if each.bytes} >= {("input", "c")}
        )
        assert not any("streamed" in name for name in dag.stats().nodes)


async def test_each_item_is_captured_when_it_is_pulled(compiled, kits):
    def reusing(buffer):
        for number in range(3):
            buffer[:] = number
            yield buffer

    with aiodag.InputNode() as inp:
        graph = kits[0].apply.bind(numpy.max, aiodag.streamed(inp))
    async with compiled(graph) as dag:
        for size in (4, 100_000):
            assert await dag.execute(reusing(numpy.zeros(size))) == [0, 1, 2]


async def test_a_flow_loses_no_item_to_a_timeout_and_cannot_hide_the_iterables_error(compiled):
    @aiodag.flow
    async def patient(audio: AsyncIterator[int]):
        while True:
            try:
                yield await asyncio.wait_for(anext(audio), 0.001)
            except TimeoutError:
                yield "silence"
            except Exception:
                return

    async with compiled(patient) as dag:
        stream = dag.stream(microphone := Microphone())
        assert await anext(stream) == "silence"
        microphone.say(1, OSError("unplugged"))
        got = []
        with pytest.raises(OSError, match="unplugged"):
            async for item in stream:
                got += [item] if item != "silence" else []
        assert got == [1]


@pytest.mark.parametrize("has_pulled", [False, True])
@pytest.mark.usefixtures("in_processes")
async def test_a_request_is_retried_only_until_an_item_has_been_pulled(compiled, has_pulled):
    with aiodag.InputNode() as inp:
        graph = Kit.bind().total.bind(aiodag.whole(aiodag.streamed(inp)))
    async with compiled(graph, retries=1) as dag:
        future = dag.execute(microphone := Microphone(*[1] * has_pulled))
        await until(lambda: microphone.pulled == has_pulled)
        os.kill(dag.stats().actors["Kit"].pid, signal.SIGKILL)
        await until(lambda: not dag.stats().ready or dag.stats().actors["Kit"].restarts)
        microphone.say(2, 3, None)
        (outcome,) = await asyncio.gather(future, return_exceptions=True)
        assert isinstance(outcome, aiodag.ActorDiedError) if has_pulled else outcome == 5


@forms
async def test_a_request_that_waits_takes_its_iterable_to_the_next_version(compiled, kits, form):
    async with compiled(form(kits), max_inflight=1) as dag:
        running = dag.execute(audio=(first := Microphone(1)))
        waiting = dag.execute(audio=(second := Microphone(7, None)))
        updating = asyncio.create_task(dag.update(chain(kits[::-1])))
        await until(lambda: dag.stats().version == 2)
        first.say(None)
        assert await asyncio.gather(running, waiting, updating) == [[2], [8], None]
        assert (first.closings, second.closings) == (1, 1)


async def test_a_request_that_waits_is_refused_by_a_version_that_takes_no_stream(compiled, kits):
    with aiodag.InputNode() as inp:
        plain = kits[0].echo.bind(inp.audio)
    async with compiled(chain(kits), max_inflight=1) as dag:
        running, waiting = dag.execute(audio=(first := Microphone())), dag.execute(audio=(second := Microphone()))
        updating = asyncio.create_task(dag.update(plain))
        with pytest.raises(aiodag.InvalidInputError, match="audio was a stream"):
            await waiting
        first.say(None)
        await asyncio.gather(running, updating)
        assert second.closings == 1


async def test_a_flows_live_input_may_be_optional_and_its_error_counts_although_it_is_not_read(compiled):
    @aiodag.flow
    async def first(audio: AsyncIterator[int] | None = None):
        return audio and await anext(audio)

    async with compiled(first) as dag:
        assert [await dag.execute(), await dag.execute(iter([4]))] == [None, 4]
        with pytest.raises(OSError, match="unplugged"):
            await dag.execute(Microphone(1, OSError("unplugged")))


@aiodag.actor
class Typed:
    def one(self, chunk: bytes, other=None): ...

    async def all(self, chunks: AsyncIterator[float], other=None): ...


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda a, inp: a.one.bind(aiodag.streamed(inp.x), inp.x), r"inp.x is streamed.*aiodag.streamed\(inp.x\)"),
        (lambda a, inp: a.one.bind(aiodag.streamed(inp), inp[0]), r"inp\[0\] is streamed"),
        (lambda a, inp: aiodag.streamed(inp.x["part"]), "takes a whole input"),
        (lambda a, inp: aiodag.streamed(a.one.bind(inp)), "takes an input"),
        (lambda a, inp: a.one.bind(aiodag.streamed(inp.x), aiodag.streamed(inp.y)), "cannot pair"),
        (lambda a, inp: a.one.bind(x := aiodag.streamed(inp), a.all.bind(aiodag.whole(x))), "would hang"),
        (lambda a, inp: aiodag.collective.allreduce.bind([aiodag.streamed(inp)]), "is a live input"),
        (lambda a, inp: aiodag.streamed(inp).spread(), "goes on a call of an actor's method"),
    ],
)
def test_what_cannot_work_is_refused(build, words):
    with pytest.raises(aiodag.GraphError, match=words):
        with aiodag.InputNode() as inp:
            graph = build(Typed.bind(), inp)
        aiodag.plan(graph)


async def test_an_input_has_the_type_of_its_items(compiled):
    with aiodag.InputNode() as inp:
        actor = Typed.bind()
        actor.all.bind(aiodag.whole(aiodag.streamed(inp.y)))
        plan = aiodag.plan(graph := actor.one.bind(aiodag.streamed(inp.x)))
    assert {each.name: (each.is_live, each.annotation) for each in plan.inputs} == {
        "x": (True, bytes),
        "y": (True, float),
    }
    assert "%1 = streamed(inp.y)  [live input]" in str(plan) and "n0 ==> n2" in plan.mermaid()
    async with compiled(graph) as dag:
        with pytest.raises(aiodag.InvalidInputError, match="To send these as one item"):
            await dag.execute(x=b"abc", y=[])
