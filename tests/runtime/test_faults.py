"""Deaths, and the retries that hide them."""

import asyncio
import os
import signal
import time

import numpy
import psutil
import pytest

import aiodag
from tests.kit import Kit
from tests.runtime.mortal import Mortal
from tests.support import idle, until


@pytest.fixture(autouse=True)
def only_processes(launcher):
    if launcher == "inline":
        pytest.skip("a thread cannot be killed")


def kill(dag, name):
    os.kill(dag.stats().actors[name].pid, signal.SIGKILL)


@pytest.mark.every_launcher
async def test_any_stage_may_die_during_large_writes(compiled):
    stages = [Kit.options(name=name).bind() for name in ("first", "middle", "last")]
    with aiodag.InputNode() as inp:
        graph = stages[2].echo.bind(stages[1].echo.bind(stages[0].echo.bind(inp)))
    outcomes = []

    async def send(size):
        while True:
            stamp = len(outcomes)
            try:
                result = await dag.execute([numpy.full(size, stamp) for _ in range(8)])
                outcomes.append(all((each == stamp).all() and each.size == size for each in result))
            except aiodag.ActorDiedError:
                outcomes.append("died")

    async with compiled(graph) as dag:
        senders = [asyncio.create_task(send(size)) for size in (900, 900, 900, 300_000, 300_000)]
        for name in ("first", "middle", "last"):
            await until(lambda: outcomes[-20:] == [True] * 20)
            deaths = outcomes.count("died")
            kill(dag, name)
            await until(lambda deaths=deaths: outcomes.count("died") > deaths)
        await until(lambda: outcomes[-20:] == [True] * 20)
        for sender in senders:
            assert sender.cancel()
        assert [actor.restarts for actor in dag.stats().actors.values()] == [1, 1, 1]
    assert False not in outcomes


@pytest.mark.parametrize("deaths", [2, 3])
async def test_a_lost_request_runs_again_with_its_original_input(compiled, journal, deaths):
    with aiodag.InputNode() as inp:
        result = Mortal.bind().die_at_first.bind(journal, deaths, Mortal.bind().spoil.bind(inp))
        graph = aiodag.MultiOutputNode([result, inp])
    async with compiled(graph, retries=2) as dag:
        future = dag.execute(mine := numpy.zeros(100_000))
        mine += 10
        if deaths == 2:
            assert [set(each) for each in await future] == [{1}, {0}]
        else:
            with pytest.raises(aiodag.ActorDiedError):
                await future
        await idle(dag)
    assert journal.entries == ["try"] * 3


@pytest.mark.parametrize("seconds_to_die", [0, 0.6])
async def test_a_request_that_kills_its_actor_fails_alone(compiled, seconds_to_die):
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(Mortal.bind().work.bind(inp, seconds_to_die))
    async with compiled(graph, retries=2) as dag:
        results = await asyncio.gather(*map(dag.execute, ["poison", *range(50)]), return_exceptions=True)
        assert isinstance(results[0], aiodag.ActorDiedError)
        assert results[1:] == list(range(50))
        assert dag.stats().actors["Mortal"].restarts == 3


@pytest.mark.parametrize(("way", "dies_after"), [("stream", 0), ("stream", 1), ("execute", 1)])
async def test_a_stream_runs_again_only_if_it_has_delivered_nothing(compiled, journal, way, dies_after):
    with aiodag.InputNode():
        graph = Kit.bind().add.bind(Mortal.bind().items.bind(journal, dies_after))
    async with compiled(graph, retries=1) as dag:
        if way == "execute":
            future = dag.execute()
            await until(lambda: dag.stats().nodes["Kit.add"].calls == 1)
            journal.write("go")
            assert await future == [1, 2, 3]
        elif dies_after:
            stream = dag.stream()
            assert await anext(stream) == 1
            journal.write("go")
            with pytest.raises(aiodag.ActorDiedError):
                await anext(stream)
        else:
            journal.write("go")
            assert [item async for item in dag.stream()] == [1, 2, 3]


async def test_a_flows_requests_run_again_but_not_its_body_or_a_sequence(compiled, journal):
    with aiodag.InputNode() as inp:
        step = Mortal.bind().die_at_first.bind(journal, inp, "done")

    @aiodag.flow(step=step)
    async def flow(step):
        journal.write("body")
        journal.write(await step.execute(1))
        async with step.sequence() as sequence:
            await sequence.execute(3)

    async with compiled(flow, retries=5) as dag:
        with pytest.raises(aiodag.ActorDiedError):
            await dag.execute()
    assert journal.entries == ["body", "try", "try", "done", "try"]


async def test_a_rerun_waits_for_the_first_attempt_and_can_be_cancelled(compiled, journal):
    with aiodag.InputNode() as inp:
        graph = Kit.options(name="last").bind().echo.bind(Kit.bind().block.bind(journal, inp))
    async with compiled(graph, retries=1) as dag:
        cancelled, kept = dag.execute(1), dag.execute(2)
        await journal.sees("blocked 1")
        kill(dag, "last")
        await until(lambda: dag.stats().actors["last"].restarts)
        cancelled.cancel()
        assert dag.stats().inflight == 2
        journal.write("go")
        assert await kept == 2
        await idle(dag)
    assert journal.entries == ["blocked 1", "go", "blocked 2"]


@pytest.mark.every_launcher
async def test_retries_end_when_the_restarts_are_used_up(compiled):
    with aiodag.InputNode() as inp:
        graph = Mortal.options(max_restarts=1).bind().work.bind(inp)
    async with compiled(graph, retries=100) as dag:
        with pytest.raises(aiodag.ActorDiedError):
            await dag.execute("poison")
        await idle(dag)
        assert dag.stats().actors["Mortal"].pids == [None]


async def test_with_two_replicas_and_retries_no_request_fails_and_nothing_piles_up(compiled):
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(Kit.options(name="pair", replicas=2).bind().apply.bind(inp[0], inp[1]))

    def descriptors():
        return psutil.Process(dag.stats().actors["Kit"].pid).num_fds()

    async with compiled(graph, retries=1) as dag:
        before = descriptors()
        for victim in (0, 1, 0):
            futures = [dag.execute(lambda array: time.sleep(0.002) or array, numpy.full(9000, n)) for n in range(60)]
            await futures[0]
            os.kill(pid := dag.stats().actors["pair"].pids[victim], signal.SIGKILL)
            assert [each[-1] for each in await asyncio.gather(*futures)] == list(range(60))
            await until(lambda pid=pid: not {pid, None} & set(dag.stats().actors["pair"].pids))
        del futures
        # At most a segment of shared memory from each replica, and one to the caller.
        await until(lambda: descriptors() <= before + 3)


async def test_a_delayed_branch_of_a_fan_in_keeps_its_order(compiled):
    with aiodag.InputNode():
        numbers = Kit.bind().count.bind(200)
        graph = Kit.bind().gather.bind(Kit.bind().echo.bind(numbers), Kit.options(name="slow").bind().add.bind(numbers))
    async with compiled(graph) as dag:
        slow = psutil.Process(dag.stats().actors["slow"].pid)
        slow.suspend()
        futures = [dag.execute() for _ in range(3)]
        try:
            await until(lambda: any("slow, which does not answer" in each.waits_for for each in dag.stats().waiting))
        finally:
            slow.resume()
        assert await asyncio.gather(*futures) == [[((n, n + 1), {}) for n in range(200)]] * 3


async def test_after_two_deaths_the_lost_requests_run_side_by_side_again(compiled, journal):
    with aiodag.InputNode() as inp:
        graph = Kit.bind().hang.bind(journal, inp)
    async with compiled(graph, retries=2) as dag:
        futures = [dag.execute(number) for number in range(16)]
        for attempts in (1, 2):
            await until(lambda attempts=attempts: len(journal.entries) == 16 * attempts)
            kill(dag, "Kit")
        await until(lambda: len(journal.entries) == 16 * 3)
        journal.write("go")
        assert await asyncio.gather(*futures) == list(range(16))
