"""`dag.scale` and `Autoscale`."""

import asyncio
import os
import signal
from collections import Counter

import pytest

import aiodag
from tests.runtime.versions import Model, flag, one_stage, pipeline, traffic, with_state
from tests.support import is_running, until


def counts(dag, name="Model"):
    actor = dag.stats().actors[name]
    return actor.ready_replicas, actor.wanted_replicas


@pytest.mark.every_launcher
async def test_scaling_up_and_down_fails_no_request(compiled):
    async with compiled(pipeline("v1")) as dag, traffic(dag) as answered:
        for name, count in [("first", 2), ("last", 2), ("first", 1)]:
            await dag.scale(name, count)
            assert counts(dag, name) == (count, count)
            before = len(answered)
            await until(lambda: len(answered) > before + 20)  # noqa: B023
        await until(lambda: dag.stats().nodes["first.tag"].calls >= before)


@pytest.mark.parametrize("stages", [1, 3])
async def test_new_replicas_take_the_backlog_that_exists(compiled, tmp_path, stages):
    slow = Model.options(name="slow").bind("v1", tmp_path)
    with aiodag.InputNode() as inp:
        graph = slow.tag.bind(inp if stages == 1 else Model.bind("before").tag.bind(inp), 0.05)
        graph = aiodag.MultiOutputNode([slow.who.bind(graph), graph if stages == 1 else Model.bind().tag.bind(graph)])
    async with compiled(graph) as dag:
        futures = [dag.execute([number]) for number in range(120)]
        await dag.scale(slow, 4)
        left = [each for each in futures if not each.done()]
        assert [tags[0] for _, tags in await asyncio.gather(*futures)] == list(range(120))
    shares = Counter(each.result()[0] for each in left)
    assert len(shares) == 4 and max(shares.values()) <= len(left) / 4 + 20


async def test_a_removed_replica_finishes_its_requests_and_sequences_first(compiled, tmp_path):
    model = Model.options(replicas=2).bind("v1", tmp_path)
    async with compiled(one_stage(model, "wait")) as dag, compiled(with_state(model)) as other:
        async with other.sequence() as one, other.sequence() as two:
            places = [(await each.execute(1))[2] for each in (one, two)]
            with flag(tmp_path / "gate"):
                running = [dag.execute(0), dag.execute(1)]
                scaling = asyncio.create_task(dag.scale(model, 1))
                await until(lambda: counts(other) == (1, 1))
            assert {who for _, _, who in await asyncio.gather(*running)} == set(places)
            assert [await each.execute(2) for each in (one, two)] == [([1, 2], "v1", who) for who in places]
            assert len({(await dag.execute(0))[2] for _ in range(4)}) == 1
            assert not scaling.done()
        await scaling
        await until(lambda: sum(is_running(pid) for pid, _ in places) == 1)  # Ray ends a process a moment later.


async def test_a_replica_that_is_draining_is_taken_back(compiled):
    model = Model.options(replicas=2).bind()
    async with compiled(with_state(model)) as dag, dag.sequence() as one, dag.sequence() as two:
        await one.execute(1), await two.execute(1)
        before = await dag.call(model.who)
        down = asyncio.create_task(dag.scale(model, 1))
        await until(lambda: counts(dag) == (1, 1))
        await asyncio.gather(dag.scale(model, 2), down)
        assert await dag.call(model.who) == before


async def test_a_scale_ends_if_its_replica_is_retired_and_then_taken_back(compiled):
    model = Model.options(replicas=2).bind()
    async with compiled(with_state(model)) as dag, dag.sequence() as one, dag.sequence() as two:
        await one.execute(1), await two.execute(1)  # The sequences keep a retired replica draining.
        calls = [asyncio.create_task(dag.scale(model, count)) for count in (1, 2, 1)]
        await one.execute(2), await two.execute(2)
        assert counts(dag) == (1, 1)
        await dag.scale(model, 2)
        await until(lambda: all(each.done() for each in calls))
        assert [each.result() for each in calls] == [None] * 3 and counts(dag) == (2, 2)


async def test_a_replica_that_cannot_start_leaves_the_count(compiled, tmp_path):
    async with compiled(one_stage(Model.bind("v1", tmp_path))) as dag:
        with flag(tmp_path / "no start v1"), pytest.raises(ValueError, match="v1 cannot start"):
            await dag.scale("Model", 3)
        assert counts(dag) == (1, 1)
        with flag(tmp_path / "slow start v1"):
            scaling = asyncio.create_task(dag.scale("Model", 3))
            await until(lambda: counts(dag) == (1, 3))
            scaling.cancel()
            await asyncio.wait([scaling])
            assert counts(dag) == (1, 1)
        assert (await dag.execute(5))[0] == 5


async def test_a_new_replica_gets_the_arguments_that_the_first_did(compiled):
    version = ["v1"]
    model = Model.bind(version)
    async with compiled(one_stage(model)) as dag:
        version.append("changed")
        await dag.scale(model, 2)
        assert await dag.call(model.tag, []) == [[["v1"]]] * 2


async def test_bad_input_names_its_cause_and_changes_nothing(compiled):
    a, b = Model.options(name="a").bind(), Model.options(name="b").bind()
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode(aiodag.collective.barrier.bind([a.who.bind(inp), b.who.bind(inp)]))
    async with compiled(graph) as dag:
        for actor, count, cause in [
            ("c", 2, "'c' is not one of this graph's actors. It has these: a, b"),
            (Model.bind(), 2, "Model is not one of"),
            (a, -1, "not -1"),
            (a, "2", "not '2'"),
            (a, True, "not True"),
            (a, 10**6, "to 1024"),
            (a, 2, "a cannot have replicas: it takes part in a collective"),
        ]:
            with pytest.raises(aiodag.GraphError, match=cause):
                await dag.scale(actor, count)
        await dag.scale(a, 1)
        assert counts(dag, "a") == (1, 1) and len(await dag.execute(0)) == 2
    with pytest.raises(aiodag.ClosedError):
        await dag.scale(a, 1)


def test_an_actor_that_is_not_scalable_cannot_be_declared_with_replicas():
    with pytest.raises(aiodag.GraphError, match="scalable=False has one replica"):
        aiodag.actor(scalable=False, replicas=2)


@pytest.mark.parametrize("options", [{"min": -1}, {"min": 3, "max": 2}, {"max": 0}, {"target": 0}, {"down_after": "1"}])
def test_an_autoscale_that_makes_no_sense_is_refused(options):
    with pytest.raises(aiodag.GraphError, match=f"Autoscale's {list(options)[-1]}"):
        aiodag.Autoscale(**options)


async def test_the_count_follows_the_load_of_that_actor_alone(compiled, tmp_path):
    rule = aiodag.Autoscale(min=1, max=3, target=2, down_after=0.3)
    quick, slow = (Model.options(name=name, replicas=rule).bind("v1", tmp_path) for name in ("quick", "slow"))
    with aiodag.InputNode() as inp:
        graph = slow.gated.bind(quick.tag.bind(inp))
    async with compiled(graph) as dag:
        with flag(tmp_path / "gate"):
            futures = [dag.execute([number]) for number in range(40)]
            await until(lambda: counts(dag, "slow") == (3, 3))
            assert counts(dag, "quick") == (1, 1)
            await until(lambda: len({each.actor for each in dag.stats().waiting if each.node}) == 3)
        assert len({who for _, _, who in await asyncio.gather(*futures)}) == 3
        await until(lambda: counts(dag, "slow") == (1, 1))


async def test_an_unused_actor_stops_and_the_next_request_starts_it(compiled):
    model = Model.options(replicas=aiodag.Autoscale(min=0, max=2, down_after=0)).bind()
    async with compiled(with_state(model), max_queued=0) as dag:
        (pid, _) = (await dag.execute(1))[2]
        await until(lambda: counts(dag) == (0, 0) and not is_running(pid))
        assert dag.stats().ready and await dag.call(model.who) == []
        async with dag.sequence() as sequence:
            assert [each[0] for each in await asyncio.gather(dag.execute(1), sequence.execute(2))] == [[1], [2]]
        await dag.scale(model, 0)
        assert (await dag.execute(3))[0] == [3]


async def test_a_replica_that_dies_while_it_drains_is_not_restarted(compiled, tmp_path):
    model = Model.options(replicas=2).bind("v1", tmp_path)
    async with compiled(one_stage(model, "wait"), retries=1) as dag:
        with flag(tmp_path / "gate"):
            futures, (_, victim) = [dag.execute(0), dag.execute(1)], dag.stats().actors["Model"].pids
            scaling = asyncio.create_task(dag.scale(model, 1))
            await until(lambda: counts(dag) == (1, 1))
            os.kill(victim, signal.SIGKILL)
            await scaling
        assert [each[0] for each in await asyncio.gather(*futures)] == [0, 1]
        assert dag.stats().actors["Model"].restarts == 0
