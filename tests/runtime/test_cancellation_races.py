"""A cancellation can be swallowed by a method, or cross a result on its way to another loop. Nothing may hang then."""

import asyncio
import contextlib

import pytest

import aiodag
from aiodag.concurrency import run_on
from tests.support import idle


async def one_item_then_silence():
    yield 0
    await asyncio.Event().wait()


async def swallow_cancellation(journal):
    with contextlib.suppress(asyncio.CancelledError):
        journal.write("waiting")
        await asyncio.Event().wait()


async def read_afterwards(journal, items):
    await swallow_cancellation(journal)
    journal.write([item async for item in items])


async def read_in_another_task(journal, items):
    async def read():
        return [item async for item in items]

    reading = asyncio.create_task(read())
    await swallow_cancellation(journal)
    journal.write(await reading)


async def meet_afterwards(journal, items):
    await swallow_cancellation(journal)
    await aiodag.barrier(["a", "b"])
    journal.write("met")


@pytest.mark.parametrize("method", [read_afterwards, read_in_another_task, meet_afterwards])
@pytest.mark.parametrize("producer", [0, 1], ids=["same actor", "another actor"])
async def test_a_method_that_swallows_its_cancellation_is_not_left_waiting(kits, compiled, journal, method, producer):
    with aiodag.InputNode():
        items = kits[producer].generate_async.bind(one_item_then_silence)
        graph = kits[0].apply_async.bind(method, journal, aiodag.whole(items))
    async with compiled(graph) as dag:
        result = dag.execute()
        await journal.sees("waiting")
        result.cancel()
        await idle(dag)
    assert journal.entries == ["waiting"]


@pytest.mark.parametrize("method", [read_afterwards, read_in_another_task])
async def test_nor_is_it_left_waiting_on_a_stream_whose_generator_has_raised(kits, compiled, journal, method):
    async def fail_later():
        yield 0
        await journal.sees("waiting")
        raise ValueError("the second")

    a, b, c = kits
    with aiodag.InputNode():
        items = a.generate_async.bind(fail_later)
        b.apply_async.bind(method, journal, aiodag.whole(items))
        graph = c.echo.bind(items)
    async with compiled(graph) as dag:
        with pytest.raises(ValueError, match="the second"):
            await dag.execute()
        await idle(dag)
    assert journal.entries == ["waiting"]


async def test_a_mapped_generator_that_swallows_its_cancellation_waits_for_no_further_item(kits, compiled, journal):
    async def nothing(item):
        await swallow_cancellation(journal)
        return
        yield

    with aiodag.InputNode():
        graph = kits[1].generate_async.bind(nothing, kits[0].generate_async.bind(one_item_then_silence))
    async with compiled(graph) as dag:
        result = dag.execute()
        await journal.sees("waiting")
        result.cancel()
        await idle(dag)
    assert journal.entries == ["waiting"]


async def cancel_too_late(awaitable, other_loop):
    """Blocks this loop until the other one has had time to finish the work, and only then cancels it."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0)
    for _ in range(3):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), other_loop).result()
    task.cancel()
    await asyncio.wait([task])
    return task


@pytest.mark.parametrize("divisor", [1, 0], ids=["a result", "an error"])
async def test_a_cancellation_is_kept_when_the_other_loop_has_already_ended_the_work(divisor):
    async def divide():
        return 1 / divisor

    loop = asyncio.get_running_loop()
    task = await asyncio.to_thread(asyncio.run, cancel_too_late(run_on(loop, divide), loop))
    assert task.cancelled()


async def test_a_read_that_is_cancelled_on_another_loop_loses_no_item(kits, compiled):
    async def read_on_another_loop(items):
        async def read(home):
            assert (await cancel_too_late(anext(items), home)).cancelled()
            return [item async for item in items]

        return await asyncio.to_thread(asyncio.run, read(asyncio.get_running_loop()))

    with aiodag.InputNode():
        graph = kits[0].apply_async.bind(read_on_another_loop, aiodag.whole(kits[0].count.bind(5)))
    async with compiled(graph) as dag:
        assert await dag.execute() == [0, 1, 2, 3, 4]
