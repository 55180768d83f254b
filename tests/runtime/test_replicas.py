"""Replicas, and actors that come back."""

import asyncio
import os
import signal

import numpy
import pytest

import aiodag
from tests.kit import Kit
from tests.support import idle, until


@aiodag.actor
class Named(Kit):
    def sign(self, signatures=(), *_):
        return [*signatures, (os.getpid(), id(self))]

    def remember(self, seen):
        seen.append(1)
        return self.sign()[0], len(seen)


async def test_branches_and_streams_meet_again_at_one_replica(compiled):
    ends, left, right = (Named.options(replicas=count).bind() for count in (2, 3, 1))
    with aiodag.InputNode() as inp:
        first = ends.sign.bind([], inp)
        total = ends.total.bind(aiodag.whole(left.count.bind(right.apply.bind(len, first))))
        graph = ends.sign.bind(left.sign.bind(first, inp), right.sign.bind(first), total)
    async with compiled(graph) as dag:
        results = await asyncio.gather(*(dag.execute(numpy.zeros(20_000)) for _ in range(60)))
        in_order = [each[0] for each in await dag.call(left.sign)]
        assert [pid for pid, _ in in_order] == dag.stats().actors["Named_2"].pids
        await until(lambda: dag.stats().nodes["Named_2.sign"].calls == 60)
    assert all(start == end for start, _, end in results)
    assert len({start for start, _, _ in results}) == 2
    assert {middle for _, middle, _ in results} == set(in_order)


async def test_the_least_busy_replica_is_chosen_and_a_sequence_stays_put(compiled, journal):
    actor = Named.options(replicas=3).bind()
    with aiodag.InputNode():
        remembering = actor.remember.bind(aiodag.State(list))
    with aiodag.InputNode():
        waiting = actor.sign.bind([], actor.hang.bind(journal, 1))
    async with compiled(remembering) as dag, compiled(waiting) as slow:
        busy = slow.execute()
        async with dag.sequence() as sequence:
            pinned, _ = await sequence.execute()
            (free,) = {(await dag.execute())[0] for _ in range(6)}
            assert [await sequence.execute() for _ in range(3)] == [(pinned, 2), (pinned, 3), (pinned, 4)]
        journal.write("go")
        assert len({pinned, free, *await busy}) == 3
        assert len({(await dag.execute())[0] for _ in range(3)}) == 3


@pytest.mark.every_launcher
async def test_a_replica_dies_alone_and_comes_back(compiled, launcher, journal):
    if launcher == "inline":
        pytest.skip("a thread cannot be killed")
    actor = Named.options(replicas=2).bind()
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(actor.remember.bind(aiodag.State(list)))
        actor.apply_async.bind(lambda entry: journal.sees(entry), inp)
    journal.write("now")
    async with compiled(graph) as dag, dag.sequence() as doomed, dag.sequence() as lucky:
        ((victim, _), _), (survivor, _) = await doomed.execute("now"), await lucky.execute("now")
        waiting = [dag.execute("go"), dag.execute("go")]
        os.kill(victim, signal.SIGKILL)
        (lost,), (kept,) = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(lost.exception(), aiodag.ActorDiedError)
        assert (await dag.execute("now"))[0] == survivor
        assert victim not in await dag.call(actor.pid)

        async def is_served_by_the_newcomer():
            return (await dag.execute("now"))[0] != survivor

        await until(is_served_by_the_newcomer)
        journal.write("go")
        assert (await kept)[0] == survivor
        assert await lucky.execute("now") == (survivor, 2)
        with pytest.raises(aiodag.ActorDiedError, match="states are lost"):
            await doomed.execute("now")
        await idle(dag)


async def test_requests_queue_for_a_restart_and_fail_once_there_are_none_left():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(Kit.options(max_restarts=1).bind().apply.bind(inp, 1))
    async with aiodag.compile(graph, launcher="local", max_inflight=1) as dag:
        results = await asyncio.gather(*map(dag.execute, [os._exit, str, os._exit, str]), return_exceptions=True)
        assert [type(each) for each in results] == [aiodag.ActorDiedError, str, *[aiodag.ActorDiedError] * 2]
        assert not dag.stats().ready
