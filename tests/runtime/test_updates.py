"""`dag.update`."""

import asyncio
import importlib
import socket
import sys

import numpy
import pytest

import aiodag
from aiodag import hosting
from aiodag.protocol import messages
from tests.runtime.versions import Model, flag, one_stage, pipeline, traffic, with_state
from tests.support import PATIENCE, is_running, until


def pids(dag):
    return {name: actor.pid for name, actor in dag.stats().actors.items()}


@pytest.mark.every_launcher
@pytest.mark.parametrize("overlap", [True, False])
async def test_no_request_fails_or_sees_two_versions_and_the_counters_go_on(compiled, overlap):
    async with compiled(pipeline("v1")) as dag:
        async with traffic(dag) as answered:
            await until(lambda: "v1" in answered)
            await dag.update(pipeline("v2"), overlap=overlap)
            assert (await dag.execute([]), dag.stats().version) == (["v2", "v2"], 2)
            await until(lambda: "v2" in answered)
        await until(lambda: dag.stats().nodes["last.tag_all"].calls == len(answered) + 1)


async def test_only_the_actors_that_have_changed_are_replaced(compiled):
    same = Model.options(name="same").bind()

    def build(weights, **options):
        actors = [
            same,
            Model.options(name="equal").bind({"weights": numpy.arange(100_000)}),
            Model.options(name="arguments").bind(numpy.full(100_000, weights)),
            Model.options(name="options", **options).bind(),
        ]
        with aiodag.InputNode() as inp:
            return aiodag.MultiOutputNode([each.who.bind(each.tag.bind(inp)) for each in actors]), actors

    graph, first = build(1)
    async with compiled(graph) as dag:
        before = await dag.execute([])
        graph, second = build(2, threads=2)
        await dag.update(graph)
        assert [old == new for old, new in zip(before, await dag.execute([]), strict=True)] == [
            True,
            True,
            False,
            False,
        ]
        await until(lambda: [is_running(pid) for pid, _ in before] == [True, True, False, False])
        assert await dag.call(first[1].number_of_calls) == await dag.call(second[1].number_of_calls) == [2]
        with pytest.raises(aiodag.GraphError, match="one of this graph's actors"):
            await dag.call(first[2].who)


async def test_an_actor_is_replaced_if_any_code_that_it_imports_has_changed(compiled, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "user_stage.py").write_text(
        "import aiodag\n@aiodag.actor\nclass Stage:\n"
        "    def run(self, _):\n        import user_helper\n        return user_helper.ANSWER\n"
    )

    def build(answer, unrelated):
        (tmp_path / "user_helper.py").write_text(f"ANSWER = {answer!r}")
        (tmp_path / "user_other.py").write_text(f"NOTE = {unrelated!r}")
        monkeypatch.delitem(sys.modules, "user_stage", raising=False)
        importlib.invalidate_caches()
        return one_stage(importlib.import_module("user_stage").Stage.bind(), "run")

    async with compiled(build("old", 1)) as dag:
        before = pids(dag)
        await dag.update(build("old", 2))
        assert (pids(dag), await dag.execute(0)) == (before, "old")
        await dag.update(build("newer", 2))
        assert await dag.execute(0) == "newer"
    del sys.modules["user_stage"]


async def test_what_has_started_ends_on_the_old_version_and_what_has_not_takes_the_new(compiled, tmp_path):
    async with compiled(one_stage(Model.bind("v1", tmp_path), "wait"), max_inflight=2) as dag:
        with flag(tmp_path / "gate"):
            started = [dag.execute(0), dag.execute(1)]
            queued, cancelled, stream = dag.execute(mine := numpy.zeros(100_000)), dag.execute(3), dag.stream(4)
            reading, released = asyncio.ensure_future(anext(stream)), asyncio.Event()
            dag.on_release(queued, released.set)
            mine += 1
            async with dag.sequence() as sequence:
                in_sequence = [sequence.execute(5), sequence.execute(6)]
            updating = asyncio.create_task(dag.update(one_stage(Model.bind("v2", tmp_path), "wait")))
            await until(lambda: dag.stats().version == 2)
            cancelled.cancel()
            assert (dag.stats().inflight, dag.stats().queued, updating.done()) == (2, 4, False)
        assert [each[:2] for each in await asyncio.gather(*started)] == [(0, "v1"), (1, "v1")]
        assert [each[:2] for each in await asyncio.gather(reading, *in_sequence)] == [(4, "v2"), (5, "v2"), (6, "v2")]
        assert ((await queued)[0].max(), (await queued)[1]) == (0, "v2")
        await asyncio.gather(updating, released.wait())


async def test_an_open_stream_and_an_open_sequence_go_on_to_their_ends(compiled):
    async with compiled(one_stage(Model.bind("v1"), "count")) as dag:
        stream = dag.stream(1000)
        items = [await anext(stream)]
        first = asyncio.create_task(dag.update(with_state(Model.bind("v2"))))
        await until(lambda: dag.stats().version == 2)
        async with dag.sequence() as old, dag.sequence() as unused:
            await old.execute(1)
            second = asyncio.create_task(dag.update(with_state(Model.bind("v3"))))
            await until(lambda: dag.stats().version == 3)
            assert ((await old.execute(2))[:2], (await unused.execute(2))[:2]) == (([1, 2], "v2"), ([2], "v3"))
            assert not (first.done() or second.done())
        await second
        assert items + [each async for each in stream] == [(number, "v1") for number in range(1000)]
        await first


@pytest.mark.parametrize("overlap", [True, False])
async def test_what_is_left_after_the_timeout_fails(compiled, tmp_path, overlap):
    async with compiled(one_stage(Model.bind("v1", tmp_path), "wait")) as dag, dag.sequence() as sequence:
        await sequence.execute(0)
        with flag(tmp_path / "gate"):
            running = dag.execute(1)
            await dag.update(one_stage(Model.bind("v2")), overlap=overlap, timeout=0.05)
        for outcome in (running, sequence.execute(2)):
            with pytest.raises(aiodag.ClosedError, match="was updated"):
                await outcome
        assert (await dag.execute(3))[:2] == (3, "v2")


@pytest.mark.parametrize("overlap", [True, False])
async def test_if_the_new_version_cannot_start_the_old_one_goes_on(compiled, tmp_path, overlap):
    async with compiled(pipeline("v1", tmp_path)) as dag, traffic(dag) as answered:
        await dag.scale("first", 2)
        before = pids(dag)
        with flag(tmp_path / "no start v2"), pytest.raises(ValueError, match="v2 cannot start"):
            await dag.update(pipeline("v2", tmp_path), overlap=overlap)
        with pytest.raises(aiodag.GraphError, match="expected a graph or a flow"):
            await dag.update("v2")
        assert await dag.execute([]) == ["v1", "v1"]
        assert (pids(dag) == before, dag.stats().version) == (overlap, 1)
        await dag.update(pipeline("v3"), overlap=overlap)
        assert dag.stats().actors["first"].ready_replicas == 2
    assert "v2" not in answered


async def test_without_overlap_the_old_actors_have_stopped_before_the_new_start(compiled, tmp_path, journal):
    async with compiled(one_stage(Model.bind("v1", tmp_path, journal))) as dag:
        with flag(tmp_path / "slow start v2"):
            updating = asyncio.create_task(dag.update(one_stage(Model.bind("v2", tmp_path, journal)), overlap=False))
            await journal.sees("stop v1")
            queued = dag.execute(7)
            assert [each.waits_for for each in dag.stats().waiting] == ["the next version to start"]
            closing = asyncio.create_task(dag.close())
        assert (await queued)[:2] == (7, "v2")
        await asyncio.gather(updating, closing)
    assert journal.entries == ["start v1", "stop v1", "start v2", "stop v2"]


async def test_queued_requests_are_matched_to_the_new_inputs(compiled, tmp_path):
    model = Model.bind("v1", tmp_path)
    with aiodag.InputNode() as inp:
        old = model.wait.bind(model.tag.bind(inp.record["a"], inp.seconds))

    @aiodag.flow
    async def new(record, unit="new default"):
        return record["b"], unit

    async with compiled(old, max_inflight=1) as dag:
        with flag(tmp_path / "gate"):
            started, fits = (dag.execute(record={"a": [], "b": number}) for number in (0, 1))
            misfit = dag.execute(record={"a": []}, seconds=0)
            updating = asyncio.create_task(dag.update(new))
            with pytest.raises(aiodag.InvalidInputError, match="no longer fits: unknown argument 'seconds'"):
                await misfit
        assert ((await started)[1], await fits) == ("v1", (1, "new default"))
        await updating
        assert dag.stats().actors == {}


async def test_a_call_of_a_flow_stays_on_its_version(compiled):
    arrived, go = asyncio.Event(), asyncio.Event()

    def build(version):
        @aiodag.flow(model=pipeline(version))
        async def twice(model):
            first = await model.execute([])
            arrived.set()
            await go.wait()
            return await model.execute(first)

        return twice

    async with compiled(build("v1"), max_inflight=1) as dag:
        started, queued = dag.execute(), dag.execute()
        await arrived.wait()
        updating = asyncio.create_task(dag.update(build("v2")))
        await until(lambda: dag.stats().version == 2)
        go.set()
        assert await asyncio.gather(started, queued, updating) == [["v1"] * 4, ["v2"] * 4, None]


async def test_an_actor_that_another_graph_shares_goes_on_for_that_graph(compiled):
    shared = Model.bind("v1")
    async with compiled(one_stage(shared)) as dag, compiled(with_state(shared)) as other:
        await dag.update(one_stage(Model.bind("v2")), overlap=False)
        assert ((await dag.execute(0))[1], (await other.execute(0))[1]) == ("v2", "v1")


async def test_ordered_requests_stay_in_order_on_a_kept_actor(compiled, tmp_path):
    kept = Model.bind("kept", tmp_path)

    def build(version):
        with aiodag.InputNode() as inp:
            tagged = kept.tag.bind(Model.bind(version).tag.bind(inp, 0.002))
            return kept.number_of_calls.bind().after(tagged)

    async with compiled(build("v1"), ordered=True, max_inflight=100) as dag:
        futures = [dag.execute([]) for _ in range(400)]
        await dag.update(build("v2"))
        assert await asyncio.gather(*futures) == list(range(1, 401))


async def test_closing_ends_an_update_that_is_starting(compiled, tmp_path):
    dag = await compiled(one_stage(Model.bind("v1")))
    with flag(tmp_path / "slow start v2"):
        updates = [asyncio.create_task(dag.update(one_stage(Model.bind("v2", tmp_path)))) for _ in range(2)]
        await dag.execute(0)
        await dag.close()
    assert [type(each) for each in await asyncio.gather(*updates, return_exceptions=True)] == [aiodag.ClosedError] * 2


async def test_an_actor_that_an_update_has_stopped_starts_again_for_whoever_needs_it(compiled, tmp_path):
    old, new = one_stage(Model.bind("v1")), one_stage(Model.bind("v2", tmp_path))
    async with compiled(old) as dag:
        await asyncio.gather(dag.update(new, overlap=False), dag.update(old))
        assert (await dag.execute(0))[1] == "v1"
        with flag(tmp_path / "slow start v2"):
            updating = asyncio.create_task(dag.update(new, overlap=False))
            await until(lambda: not dag.stats().actors["Model"].ready_replicas)
            other = await compiled(old)
        async with other:
            await updating
            assert [(await each.execute(0))[1] for each in (other, dag)] == ["v1", "v2"]


async def test_a_scale_that_an_update_cuts_short_says_so_and_is_undone(compiled, tmp_path):
    async with compiled(one_stage(Model.bind("v1", tmp_path))) as dag:
        with flag(tmp_path / "slow start v1"):
            scaling = asyncio.create_task(dag.scale("Model", 3))
            await until(lambda: dag.stats().actors["Model"].wanted_replicas == 3)
            await dag.update(one_stage(Model.bind("v2")), overlap=False)
        with pytest.raises(aiodag.GraphError, match="an update stopped it"):
            await scaling
        assert dag.stats().actors["Model"].wanted_replicas == 1


async def test_a_new_actor_follows_a_scale_that_came_while_it_started(compiled, tmp_path):
    old = one_stage(Model.bind("v1"))
    async with compiled(old) as dag, compiled(old) as other:
        with flag(tmp_path / "slow start v2"):
            updating = asyncio.create_task(dag.update(one_stage(Model.bind("v2", tmp_path))))
            await until(lambda: dag._versions.staged and dag._versions.staged.controller._lease.directory)
            await other.scale("Model", 2)
        await updating
        await until(lambda: dag.stats().actors["Model"].ready_replicas == 2)


async def test_a_front_end_that_is_given_up_twice_at_once_does_not_hold_up_an_update(compiled):
    """Its link closes, and its supervisor cancels what is left of it before the clean-up has had a turn."""
    ours, theirs = socket.socketpair()
    host, front_end = hosting.Host(), hosting.FrontEnd(theirs)
    life, copy = host.serve("front end", ours), compiled(pipeline("v1"))
    async with compiled(pipeline("v1")) as dag:
        await front_end.open()
        front_end.attach(copy, host.ticket(dag), None)
        async with copy:
            assert await copy.execute([]) == ["v1", "v1"]
            life.cancel()
            await asyncio.sleep(0)
            life.cancel()
            await asyncio.wait([life])
            async with asyncio.timeout(PATIENCE):
                await dag.update(pipeline("v2"))
        await front_end.close()
        assert await dag.execute([]) == ["v2", "v2"]


async def test_the_counters_outlast_a_probe_of_a_worker_that_has_dropped_the_graph(compiled):
    async with compiled(pipeline("v1")) as dag:
        await dag.execute([])
        await until(lambda: dag.stats().nodes["last.tag_all"].calls == 1)
        (deployment,) = dag._versions.current.controller.offer.deployments
        for worker in deployment.members:
            worker.control.tell(messages.Uninstall(deployment.number))
        for _ in range(2):  # The first probe may overtake the change.
            deployment.watchdog.wake()
            await until(lambda: not deployment.watchdog.is_watching)
        assert dag.stats().nodes["last.tag_all"].calls == 1


async def test_an_ordered_graph_is_not_replaced_by_one_that_was_compiled_without_order(compiled):
    async with compiled(one_stage(Model.bind("v1")), ordered=True) as dag:
        with pytest.raises(aiodag.GraphError, match="without ordered=True"):
            await dag.update(compiled(one_stage(Model.bind("v2"))))
        assert dag.stats().version == 1
