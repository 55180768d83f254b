"""A cancellation can be swallowed by a method, or cross a result on its way to another loop. Nothing may hang then."""

import asyncio
import contextlib

import pytest

import aiodag
from aiodag.concurrency import run_on
from tests.support import PATIENCE, idle, until


async def one_item_then_silence():
    yield 0
    await asyncio.Event().wait()


async def swallow_cancellation(journal):
    with contextlib.suppress(asyncio.CancelledError):
        journal.write("waiting")
        await asyncio.Event().wait()


async def cancel_once_waiting(dag, journal):
    result = dag.execute()
    await journal.sees("waiting")
    result.cancel()
    await idle(dag)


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
        await cancel_once_waiting(dag, journal)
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
        await cancel_once_waiting(dag, journal)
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


@pytest.mark.parametrize("ending", ["returns", "is cancelled"])
async def test_a_task_that_outlives_its_method_does_not_take_part_of_a_stream_for_all(kits, compiled, journal, ending):
    async def start_reading(items):
        async def read():
            await journal.sees("ended")
            try:
                journal.write([item async for item in items])
            except aiodag.ClosedError as error:
                journal.write(error)

        await anext(items)
        reading = asyncio.create_task(read())
        journal.write("started")
        if ending == "is cancelled":
            await asyncio.shield(reading)

    with aiodag.InputNode():
        items = kits[0].generate_async.bind(one_item_then_silence)
        graph = kits[1].apply_async.bind(start_reading, aiodag.whole(items))
    async with compiled(graph) as dag:
        result = dag.execute()
        await journal.sees("started")
        result.cancel() if ending == "is cancelled" else await result
        await idle(dag)
        journal.write("ended")
        await until(lambda: len(journal.entries) == 3)
    assert journal.entries[2] == "b.apply_async has ended, so its stream was cut short"


@pytest.mark.parametrize("is_mapped", [False, True], ids=["a generator", "a mapped call"])
async def test_a_call_whose_readers_left_before_it_started_waits_for_nothing(kits, compiled, journal, is_mapped):
    async def silence(*_):
        yield await asyncio.Event().wait()

    async def leave(items, _):
        await items.aclose()
        return [item async for item in items]

    a, b, c = kits
    with aiodag.InputNode():
        has_heard_of_the_request = b.echo.bind(True)
        source = a.generate_async.bind(silence) if is_mapped else None
        items = b.generate_async.bind(silence, source, a.hang.bind(journal, 1))
        left = c.apply_async.bind(leave, aiodag.whole(items), has_heard_of_the_request)
        # The producer can start only after this note, which is written after its reader has left.
        graph = a.note.bind(journal, "go", left)
    async with compiled(graph) as dag, asyncio.timeout(PATIENCE):
        assert await dag.execute() == "go"


async def test_a_mapped_call_that_swallows_the_news_that_nobody_reads_it_still_ends(kits, compiled, journal):
    async def leave(items):
        await journal.sees("waiting")
        return "left"

    a, b, c = kits
    with aiodag.InputNode():
        items = b.apply_async.bind(
            lambda _: swallow_cancellation(journal), a.generate_async.bind(one_item_then_silence)
        )
        graph = c.apply_async.bind(leave, aiodag.whole(items))
    async with compiled(graph) as dag, asyncio.timeout(PATIENCE):
        assert await dag.execute() == "left"
