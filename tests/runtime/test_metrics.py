"""What `stats()`, request ids and timelines say about work whose cost is known."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest

import aiodag
from aiodag.observability import timeline
from aiodag.worker.engine.activity import Tracker
from tests.support import until


@aiodag.actor
class Batched:
    @aiodag.batch(max_size=4, max_wait=30)
    def names(self, values):
        return [aiodag.request_id.get()] * len(values)


def name_here(*_):
    return aiodag.request_id.get()


async def name_later(*_):
    await asyncio.sleep(0.01)
    return name_here()


def named(name, start, *args):
    token = aiodag.request_id.set(name)
    try:
        return start(*args)
    finally:
        aiodag.request_id.reset(token)


@pytest.mark.every_launcher
async def test_computing_is_busy_and_awaiting_is_not(compiled, kits):
    a, b, c = kits

    async def compute(seconds):
        time.sleep(seconds)

    with aiodag.InputNode() as inp:
        calls = [
            a.apply.bind(time.sleep, inp),
            b.apply_async.bind(asyncio.sleep, inp),
            c.apply_async.bind(compute, inp),
        ]
    async with compiled(aiodag.MultiOutputNode(calls)) as dag:
        await asyncio.sleep(0.5)  # The last test's figures come within 0.2 s.
        before = {name: actor.busy_seconds for name, actor in dag.stats().actors.items()}
        await dag.execute(0.5)
        await until(lambda: all(node.seconds >= 0.49 for node in dag.stats().nodes.values()))
        await until(lambda: all(dag.stats().actors[name].busy_seconds - before[name] >= 0.49 for name in "ac"))
        assert dag.stats().actors["b"].busy_seconds - before["b"] < 0.4


@pytest.mark.every_launcher
async def test_waits_queues_and_bytes_are_counted_where_they_arise(compiled, kits):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        items = a.generate.bind(lambda size: [bytes(size)] * 2, inp)
        graph = b.apply.bind(len, b.apply.bind(lambda item: time.sleep(0.05) or item, items))
    with aiodag.InputNode():
        slow = b.apply.bind(time.sleep, 0.05)
    async with compiled(graph) as dag, compiled(slow) as queueing:
        assert await dag.execute(100_000) == [100_000] * 2
        await until(lambda: all(node.calls == 2 for node in dag.stats().nodes.values() if node.actor == "b"))
        await until(lambda: sum(edge.bytes for edge in dag.stats().edges) > 200_000)
        edges = {(edge.source, edge.receiver): (edge.transport, edge.bytes // 1000) for edge in dag.stats().edges}
        assert edges["a.generate", "b"] == ("shm", 200)
        assert edges["b.apply", "b"] == ("in process", 0)
        futures = [queueing.execute() for _ in range(20)]
        await until(lambda: queueing.stats().nodes["b.apply"].queued)
        await asyncio.gather(*futures)
        await until(lambda: (node := queueing.stats().nodes["b.apply"]).calls == 20 and not node.queued)
        assert queueing.stats().nodes["b.apply"].wait_seconds > 0.05 * sum(range(15))


@pytest.mark.every_launcher
async def test_every_kind_of_method_finds_its_requests_name(compiled, kits):
    a, b, c = kits
    with aiodag.InputNode():
        first = a.apply.bind(name_here)
        items = c.apply.bind(name_here, a.generate.bind(range, 1))
        graph = aiodag.MultiOutputNode([first, b.apply_async.bind(name_later, first), aiodag.whole(items)])

    @aiodag.flow(graph=graph)
    async def flow(graph):
        return await graph.execute()

    for target in (graph, flow):
        async with compiled(target) as dag:
            names = ["one", None, "\ud800 two", None] * 10
            results = await asyncio.gather(*(named(name, dag.execute) for name in names))
            assert results == [[name, name, [name]] for name in names]


async def test_a_batch_has_all_its_names_and_is_counted():
    with aiodag.InputNode() as inp:
        graph = Batched.bind().names.bind(inp)
    async with aiodag.compile(graph, launcher="inline") as dag:
        assert await asyncio.gather(*(named(name, dag.execute, 0) for name in ("a", None, "b", "c"))) == ["a,b,c"] * 4
        await until(lambda: dag.stats().nodes["Batched.names"].calls == 4)
        assert dag.stats().nodes["Batched.names"].batches == 1


@pytest.mark.every_launcher
async def test_a_timeline_has_a_track_for_each_actor_and_a_lane_for_each_overlap(compiled, kits):
    a, b, _ = kits
    with aiodag.InputNode():
        graph = b.apply_async.bind(asyncio.sleep, 0.05, a.apply.bind(time.sleep, 0.002))
    async with compiled(graph) as dag:
        recording = asyncio.ensure_future(dag.record(1))
        for turn in itertools.count():
            if recording.done():
                break
            await asyncio.gather(*(named(f"{turn}.{each}", dag.execute) for each in range(3)))
        with pytest.raises(aiodag.InvalidInputError, match="seconds"):
            await dag.record(0)
    events = recording.result()["traceEvents"]
    assert {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"} == {1: "a", 2: "b"}
    slices = [each for each in events if each["ph"] == "X"]
    lanes = {tid: [each for each in slices if each["tid"] == tid] for tid in {each["tid"] for each in slices}}
    assert sorted(lane[0]["pid"] for lane in lanes.values()) == [1, 2, 2, 2]
    for lane in lanes.values():
        assert all(one["ts"] + one["dur"] <= later["ts"] + 0.2 for one, later in itertools.pairwise(lane))
    first, second = ({each["args"]["requests"][0]: each for each in slices if each["pid"] == pid} for pid in (1, 2))
    # A call that began before the recording is cut, and starts at 0.
    assert (whole := [name for name in first.keys() & second.keys() if first[name]["ts"]])
    assert all(first[name]["ts"] + 2000 <= second[name]["ts"] for name in whole)


@pytest.mark.parametrize("paused", range(3))
def test_a_pause_between_two_clocks_does_not_shift_a_track(monkeypatch, paused):
    readings = itertools.count()
    monkeypatch.setattr(timeline, "time", SimpleNamespace(time=lambda: 1000))
    monkeypatch.setattr(timeline, "perf_counter", lambda: 15 if next(readings) == paused else 10)
    tracker = Tracker()
    tracker.begin_recording()
    tracker.slices.append(timeline.Slice("a.work", [], 1, 2))
    assert tracker.end_recording() == [("a.work", [], 991, 992)]


@pytest.mark.every_launcher
async def test_an_actor_is_seen_to_be_busy_before_its_call_ends(compiled, kits, journal):
    with aiodag.InputNode():
        graph = kits[0].block.bind(journal, 1)
    async with compiled(graph) as dag:
        future = dag.execute()
        await until(lambda: dag.stats().waiting)
        before = dag.stats().actors["a"].busy_seconds
        await until(lambda: dag.stats().actors["a"].busy_seconds > before + 0.2)
        journal.write("go")
        assert await future == 1


@pytest.mark.every_launcher
async def test_work_in_a_methods_own_tasks_is_busy_too(compiled, kits):
    async def spin():
        until = time.thread_time() + 0.5
        while time.thread_time() < until:
            pass

    with aiodag.InputNode():
        graph = kits[0].apply_async.bind(lambda: asyncio.create_task(spin()))
    async with compiled(graph) as dag:
        before = dag.stats().actors["a"].busy_seconds
        await dag.execute()
        await until(lambda: dag.stats().actors["a"].busy_seconds > before + 0.4)


async def test_a_timeline_shows_calls_that_outlast_it_and_is_taken_one_at_a_time(compiled, kits, journal):
    a, b, _ = kits
    with aiodag.InputNode():
        graph = aiodag.MultiOutputNode([a.block.bind(journal, 1), b.hang.bind(journal, 2)])
    async with compiled(graph) as dag:
        future = dag.execute()
        await until(lambda: {"blocked 1", "waiting 2"} <= set(journal.entries))
        recording = asyncio.ensure_future(dag.record(0.05))
        await asyncio.sleep(0)
        with pytest.raises(aiodag.OverloadedError):
            await dag.record(1)
        events = (await recording)["traceEvents"]  # It does not wait for the actor that is inside a `def`.
        journal.write("go")
        await future
    slices = [(each["name"], each["ts"], each["dur"]) for each in events if each["ph"] == "X"]
    assert slices == [("a.block", 0, 50_000), ("b.hang", 0, 50_000)]
