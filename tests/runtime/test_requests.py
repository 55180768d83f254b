"""Futures, backpressure, cancellation, errors and closing."""

import asyncio
import gc
import threading
import traceback
import uuid

import numpy
import pytest

import aiodag
from tests.support import idle, until


@pytest.fixture
def chain(kits):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        return b.add.bind(a.add.bind(inp))


@pytest.fixture
def hanging(kits, journal):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        return b.hang.bind(journal, a.echo.bind(inp))


async def test_a_thousand_requests_before_any_await_get_their_own_answers(chain, compiled):
    async with compiled(chain, max_inflight=4) as dag:
        futures = [dag.execute(number) for number in range(1000)]
        assert (dag.stats().inflight, dag.stats().queued) == (4, 996)
        assert await asyncio.gather(*futures) == list(range(2, 1002))


async def test_results_are_ordinary_futures(chain, compiled):
    async with compiled(chain) as dag:
        first, second = dag.execute(1), dag.execute(2)
        assert isinstance(first, asyncio.Future)
        assert [await second, await first, await first] == [4, 3, 3]
        done, _ = await asyncio.wait([dag.execute(0), dag.execute(1)])
        assert {each.result() for each in done} == {2, 3}
        assert {await each for each in asyncio.as_completed([dag.execute(0), dag.execute(1)])} == {2, 3}
        kept = dag.execute(5)
        asyncio.shield(kept).cancel()
        assert await kept == 7


@pytest.mark.every_launcher
async def test_a_timeout_cancels_that_request_only(hanging, compiled, journal):
    async with compiled(hanging) as dag:
        other = dag.execute("other")
        future = dag.execute("late")
        await journal.sees("waiting late")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await future
        await journal.sees("cancelled late")
        journal.write("go")
        assert [await other, await dag.execute("next")] == ["other", "next"]


@pytest.mark.parametrize("max_inflight", [1, 256])
async def test_cancelled_requests_never_reach_user_code(kits, compiled, journal, max_inflight):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        graph = b.note.bind(journal, a.block.bind(journal, inp))
    async with compiled(graph, max_inflight=max_inflight) as dag:
        futures = [dag.execute(number) for number in range(21)]
        await journal.sees("blocked 0")
        for future in futures[1:20]:
            future.cancel()
        journal.write("go")
        assert [await futures[0], await futures[20]] == [0, 20]
        await idle(dag)
    assert sorted(journal.entries) == ["0", "20", "blocked 0", "blocked 20", "go"]


async def test_a_cancelled_request_keeps_its_place_until_the_actors_let_go(kits, compiled, journal):
    with aiodag.InputNode() as inp:
        graph = kits[0].block.bind(journal, inp)
    async with compiled(graph, max_inflight=1) as dag:
        first, second = dag.execute(1), dag.execute(2)
        await journal.sees("blocked 1")
        first.cancel()
        assert (dag.stats().inflight, dag.stats().queued) == (1, 1)
        journal.write("go")
        assert await second == 2


@pytest.mark.every_launcher
async def test_a_finished_result_does_not_wait_behind_a_slow_call(kits, compiled, journal):
    def quick_until_told(slow):
        if slow:
            slow.block_until("go")

    with aiodag.InputNode() as inp:
        graph = kits[0].apply.bind(quick_until_told, inp)
    async with compiled(graph) as dag:
        await asyncio.gather(*(dag.execute(None) for _ in range(100)))
        *quick, slow = [dag.execute(each) for each in (None, None, None, journal)]
        await asyncio.gather(*quick)
        journal.write("go")
        await slow


async def test_dropped_futures_return_their_capacity_and_a_failure_is_logged_once(chain, compiled, no_leaks):
    async with compiled(chain, max_inflight=16) as dag:
        for number in range(10_000):
            dag.execute(number)
        dag.execute("not a number")
        await idle(dag)
        assert sum(issubclass(type(each), asyncio.Future) for each in gc.get_objects()) < 1000
    assert [type(context["exception"]) for context in no_leaks] == [TypeError]
    no_leaks.clear()


async def test_past_max_queued_a_request_is_refused(hanging, compiled, journal):
    async with compiled(hanging, max_inflight=2, max_queued=1) as dag:
        futures = [dag.execute(number) for number in range(3)]
        with pytest.raises(aiodag.OverloadedError, match="max_queued=1"):
            await dag.execute(3)
        with pytest.raises(aiodag.OverloadedError):
            await anext(dag.stream(3))
        journal.write("go")
        assert await asyncio.gather(*futures) == [0, 1, 2]


async def test_submit_waits_for_room_and_is_never_refused(hanging, compiled, journal):
    async with compiled(hanging, max_inflight=1, max_queued=0) as dag:
        first = await dag.submit(0)
        producers = [asyncio.create_task(dag.submit(number)) for number in range(1, 5)]
        await journal.sees("waiting 0")
        assert not any(each.done() for each in producers)
        producers.pop(0).cancel()
        journal.write("go")
        assert [await first] + [await (await each) for each in producers] == [0, 2, 3, 4]


@pytest.mark.every_launcher
async def test_an_error_keeps_its_type_names_its_node_and_cancels_the_rest(kits, compiled, journal):
    a, b, _ = kits

    def refuse(_):
        journal.block_until("waiting 1")
        raise ValueError("no good")

    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode([a.hang.bind(journal, inp), b.apply.bind(refuse, inp)])
    async with compiled(graph) as dag:
        with pytest.raises(ValueError, match="no good") as caught:
            await dag.execute(1)
        await journal.sees("cancelled 1")
    assert caught.value.__notes__ == ["raised in b.apply"]
    assert "in refuse" in "".join(traceback.format_exception(caught.value.__cause__))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: ValueError(threading.Lock()), "ValueError"),
        (StopIteration, "StopIteration"),
        (asyncio.CancelledError, "CancelledError"),
        (SystemExit, "SystemExit"),
    ],
)
@pytest.mark.every_launcher
@pytest.mark.parametrize("method", ["apply", "apply_async"])
async def test_what_cannot_be_raised_arrives_as_a_node_error(kits, compiled, make, text, method):
    def raise_it(wanted):
        if wanted:
            raise make()
        return asyncio.sleep(0) if method == "apply_async" else None

    with aiodag.InputNode() as inp:
        graph = getattr(kits[0], method).bind(raise_it, inp)
    async with compiled(graph) as dag:
        with pytest.raises(aiodag.NodeError, match=rf"a\.{method}.*{text}"):
            await dag.execute(True)
        assert await dag.execute(False) is None


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.every_launcher
async def test_a_value_that_does_not_pickle_fails_its_request_only(kits, compiled):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        graph = b.echo.bind(a.apply.bind(inp))
    async with compiled(graph) as dag:
        with pytest.raises(aiodag.NodeError, match=r"input of a\.apply.*lock"):
            await dag.execute(threading.Lock())
        with pytest.raises(aiodag.NodeError, match=r"result of a\.apply.*lock"):
            await dag.execute(lambda: threading.Lock())
        with pytest.raises(aiodag.NodeError, match=r"from a\.apply cannot be unpickled"):
            await dag.execute(Unloadable)
        assert await dag.execute(int) == 0


async def test_call_reaches_a_method_outside_the_graph_and_its_limits(kits, hanging, compiled, journal):
    a, _, c = kits
    async with compiled(hanging, max_inflight=1, max_queued=0) as dag:
        future = dag.execute(1)
        assert await asyncio.gather(*(dag.call(a.add, n, amount=2) for n in range(3))) == [[2], [3], [4]]
        assert await dag.call(a.count, 2) == [[0, 1]]
        with pytest.raises(TypeError):
            await dag.call(a.add)
        with pytest.raises(aiodag.GraphError, match="this graph's actors"):
            await dag.call(c.pid)
        future.cancel()


async def test_stats_count_calls_and_errors(chain, compiled):
    async with compiled(chain) as dag:
        await asyncio.gather(dag.execute(1), dag.execute(None), return_exceptions=True)
        await until(lambda: [(each.calls, each.errors) for each in dag.stats().nodes.values()] == [(2, 1), (1, 0)])
        assert dag.stats().ready
        assert dag.stats().actors["a"].calls == 2
    assert not dag.stats().ready


@pytest.mark.every_launcher
async def test_close_lets_admitted_requests_end_and_refuses_new_ones(hanging, compiled, journal):
    dag = await compiled(hanging, max_inflight=1)
    futures = [dag.execute(number) for number in range(3)]
    producer = asyncio.create_task(dag.submit(3))
    closing = asyncio.gather(dag.close(), dag.close())
    with pytest.raises(aiodag.ClosedError):
        await producer
    with pytest.raises(aiodag.ClosedError):
        await dag.execute(4)
    journal.write("go")
    await closing
    await dag.close()
    assert [future.result() for future in futures] == [0, 1, 2]


@pytest.mark.every_launcher
async def test_close_with_a_timeout_fails_what_is_left(hanging, compiled, journal):
    dag = await compiled(hanging, max_inflight=1)
    futures = [dag.execute(1), dag.execute(2)]
    await journal.sees("waiting 1")
    await dag.close(timeout=0.01)
    assert [type(future.exception()) for future in futures] == [aiodag.ClosedError] * 2
    await journal.sees("cancelled 1")


async def test_leaving_by_an_exception_cancels_requests(hanging, compiled, journal):
    with pytest.raises(KeyError):
        async with compiled(hanging, max_inflight=1) as dag:
            futures = [dag.execute(1), dag.execute(2)]
            await journal.sees("waiting 1")
            raise KeyError
    assert all(future.cancelled() for future in futures)
    await journal.sees("cancelled 1")


@pytest.mark.every_launcher
async def test_a_graph_must_be_open_and_on_its_own_loop(chain, compiled):
    dag = compiled(chain)
    with pytest.raises(aiodag.ClosedError, match="not open"):
        dag.execute(1)

    async def elsewhere():
        with pytest.raises(RuntimeError, match="loop that opened it"):
            dag.execute(1)
        with pytest.raises(aiodag.GraphError, match="another event loop"):
            await compiled(chain)

    async with dag:
        await asyncio.to_thread(asyncio.run, elsewhere())


@pytest.mark.parametrize("ordered", [None, 0, 1, numpy.True_], ids=repr)
async def test_ordered_may_be_any_truth_value_and_a_request_may_have_any_name(kits, compiled, ordered):
    with aiodag.InputNode() as inp:
        graph = kits[0].echo.bind(inp)
    async with compiled(graph, ordered=ordered, call_timeout=60) as dag:
        token = aiodag.request_id.set(uuid.uuid4())
        assert await dag.execute(1) == 1
        aiodag.request_id.reset(token)


async def test_a_close_that_times_out_while_the_graph_opens_still_closes_it(compiled, journal):
    @aiodag.actor
    class Slow:
        def __init__(self):
            journal.write("starting")
            journal.block_until("go")

        def run(self):
            pass

    with aiodag.InputNode():
        dag = compiled(Slow.bind().run.bind())
    opening = asyncio.ensure_future(dag)
    await journal.sees("starting")
    await dag.close(0)
    journal.write("go")
    with pytest.raises(aiodag.ClosedError, match="closed while it opened"):
        await opening
    assert not dag.is_open
