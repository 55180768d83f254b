"""What slow requests wait for, and the time limit on calls."""

import asyncio
import ctypes
import time

import pytest

import aiodag
from aiodag.controller import watchdog
from tests.kit import Kit
from tests.support import idle, until


async def waits(dag, *expected):
    def found():
        return [(each.node, each.waits_for) for each in dag.stats().waiting]

    try:
        await until(lambda: found() == list(expected))
    finally:
        assert found() == list(expected)


@pytest.mark.every_launcher
async def test_stats_and_the_log_say_who_waits_where_for_what(compiled, kits, journal, caplog, monkeypatch):
    monkeypatch.setattr(watchdog, "_STUCK_SECONDS", 1.0)
    a, b, c = kits
    with aiodag.InputNode() as inp:
        graph = c.echo.bind(b.block.bind(journal, a.echo.bind(inp)))
    async with compiled(graph, max_inflight=2) as dag:
        futures = [dag.execute(1)]
        await journal.sees("blocked 1")
        futures += [dag.execute(2), dag.execute(3)]
        await waits(
            dag,
            ("b.block", "its method to return"),
            ("b.block", "b, which is inside b.block"),
            (None, "room in max_inflight"),
        )
        first, second, third = dag.stats().waiting
        assert (first.actor, second.request, third.request) == ("b", first.request + 1, first.request + 2)
        await until(lambda: len(caplog.messages) == 2)
        assert caplog.messages[0].startswith(f"request {first.request}, ")
        assert caplog.messages[1].endswith("waits at b.block for b, which is inside b.block")
        futures[0].cancel()
        await until(lambda: dag.stats().waiting[0].waits_for.endswith("though it has been cancelled"))
        journal.write("go")
        await idle(dag)
        assert dag.stats().waiting == []


async def test_waits_for_streams_and_barriers_are_named_and_have_no_time_limit(compiled, kits, journal):
    a, b, c = kits

    async def late_items():
        yield 1
        await aiodag.barrier(["a", "c"])

    with aiodag.InputNode():
        total = b.total.bind(aiodag.whole(a.generate_async.bind(late_items)))
        unread = b.echo.bind(a.count.bind(1000))
        c.apply_async.bind(lambda _: aiodag.barrier(["a", "c"]), c.total.bind(aiodag.whole(unread)))
        b.note.bind(journal, total)
    async with compiled(unread, call_timeout=0.5) as dag:
        stream = dag.stream()
        await waits(
            dag,
            ("a.generate_async", "the barrier of a, c"),
            ("a.count", "its stream to be read"),
            ("b.total", "an item of a.generate_async"),
            ("b.echo", "its stream to be read"),
            ("c.total", "an item of b.echo"),
        )
        await until(lambda: dag.stats().waiting[0].seconds > 1.5)
        assert len([item async for item in stream]) == 1000
    assert journal.entries == ["1"]


@aiodag.actor(call_timeout=0.5)
class Limited:
    def plain(self, seconds):
        time.sleep(seconds)

    async def coroutine(self, seconds):
        await asyncio.sleep(seconds)

    def generator(self, seconds):
        yield time.sleep(seconds)

    @aiodag.batch
    def batched(self, seconds):
        return [time.sleep(each) for each in seconds]

    def holding_the_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)

    async def deaf(self, seconds):
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            await asyncio.sleep(seconds)


@pytest.mark.parametrize("method", ["plain", "coroutine", "generator", "batched", "holding_the_gil"])
async def test_a_call_past_its_limit_restarts_its_actor(method):
    with aiodag.InputNode() as inp:
        graph = getattr(Limited.bind(), method).bind(inp)
    cause = "it did not stir for" if method == "holding_the_gil" else f"Limited.{method} ran past"
    async with aiodag.compile(graph, launcher="local") as dag:
        with pytest.raises(aiodag.ActorDiedError, match=f"{cause} its call_timeout of 0.5 s"):
            await dag.execute(600)
        assert await dag.execute(0) in (None, [None])
        assert dag.stats().actors["Limited"].restarts == 1


async def test_a_call_that_outlives_its_cancellation_is_stopped_too():
    with aiodag.InputNode() as inp:
        graph = Limited.bind().deaf.bind(inp)
    async with aiodag.compile(graph, launcher="local", max_inflight=1) as dag:
        stuck = dag.execute(600)
        await until(lambda: dag.stats().waiting or stuck.done())
        stuck.cancel()
        assert await dag.execute(0) is None
        assert dag.stats().actors["Limited"].restarts == 1


async def test_the_limit_is_for_each_call_and_not_for_the_wait_before_it():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().apply.bind(time.sleep, inp)
    async with aiodag.compile(graph, launcher="local", call_timeout=1) as dag:
        assert await asyncio.gather(*map(dag.execute, [0.05] * 40)) == [None] * 40
        with pytest.raises(aiodag.ActorDiedError, match="call_timeout of 1 s"):
            await dag.execute(600)


@pytest.mark.parametrize(
    "options", [{"retries": -1}, {"retries": True}, {"retries": 1, "ordered": True}, {"call_timeout": 0}], ids=str
)
def test_bad_options_are_named(options):
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(inp)
    with pytest.raises(aiodag.GraphError, match=next(iter(options))):
        aiodag.compile(graph, **options)
