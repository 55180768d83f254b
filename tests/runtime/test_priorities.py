"""`aiodag.priority`, and the turns that the calls of a flow take. The actors' journals give the order, and no clock."""

import asyncio
import contextvars
import random
import time

import pytest

import aiodag
from aiodag.scheduling import FairQueue
from aiodag.transport.reactor import TURN_SECONDS
from tests.support import idle, until


def at(priority, function, *args, **kwargs):
    context = contextvars.copy_context()
    context.run(aiodag.priority.set, priority)
    return context.run(function, *args, **kwargs)


@aiodag.actor
class Stage:
    """Each method notes its value, and a value named `gate` keeps the actor until the test lets it go."""

    def __init__(self, journal):
        self.journal = journal

    def plain(self, value):
        self.journal.write(value)
        time.sleep(0.0002)  # Quicker calls are started several at a time.
        if "gate" in str(value):
            self.journal.block_until("go")
            time.sleep(2 * TURN_SECONDS)  # A stream's items follow each other until a turn's time is up.
        return value

    async def coroutine(self, value):
        return self.plain(value)

    def generator(self, value):
        yield self.plain(value)

    @aiodag.batch(max_size=4)
    def batch(self, values):
        self.plain(",".join(values))
        return values

    @aiodag.batch(max_size=4)
    async def async_batch(self, values):
        return self.batch(values)

    async def reader(self, values):
        return [self.plain(each) async for each in values]

    def own_priority(self, *_):
        return aiodag.priority.get()


def one_stage(actor, method):
    with aiodag.InputNode() as inp:
        return getattr(actor, method).bind(inp)


def after_the_gate(journal):
    entries = [each for each in journal.entries if each != "go"]
    return entries[next(at for at, each in enumerate(entries) if "gate" in each) + 1 :]


async def let_go(journal):
    for _ in range(8):  # A flow or a live input starts, and the client flushes, within this many turns of the loop.
        await asyncio.sleep(0)
    journal.write("go")


@pytest.mark.parametrize("method", ["plain", "coroutine", "generator", "batch", "async_batch"])
@pytest.mark.parametrize(("bulk", "urgent"), [(0, -1), (5, 0)])
async def test_an_urgent_request_waits_only_for_what_is_running(compiled, journal, method, bulk, urgent):
    async with compiled(one_stage(Stage.bind(journal), method)) as dag:
        futures = [at(bulk, dag.execute, "gate" if number == 2 else f"bulk {number}") for number in range(100)]
        await until(lambda: any("gate" in each for each in journal.entries))
        futures.append(at(urgent, dag.execute, "urgent"))
        await let_go(journal)
        await asyncio.gather(*futures)
    assert after_the_gate(journal)[0].startswith("urgent") and len(after_the_gate(journal)) > 10


@pytest.mark.parametrize(
    ("bulk", "urgent"), [("batch", "plain"), ("plain", "batch"), ("generator", "coroutine"), ("plain", "generator")]
)
async def test_it_also_overtakes_other_graphs_and_kinds_of_method(compiled, journal, bulk, urgent):
    stage = Stage.bind(journal)
    async with compiled(one_stage(stage, bulk)) as slow, compiled(one_stage(stage, urgent)) as quick:
        futures = [slow.execute("gate" if number == 0 else f"bulk {number}") for number in range(30)]
        await until(lambda: journal.entries)
        futures.append(at(-1, quick.execute, "urgent"))
        await let_go(journal)
        await asyncio.gather(*futures)
    assert after_the_gate(journal)[0] == "urgent"


@pytest.mark.parametrize("method", ["plain", "coroutine", "batch", "reader"])
async def test_an_urgent_stream_overtakes_the_items_of_others(compiled, journal, method):
    with aiodag.InputNode() as inp:
        items = aiodag.streamed(inp)
        graph = getattr(Stage.bind(journal), method).bind(aiodag.whole(items) if method == "reader" else items)
    async with compiled(graph) as dag:
        bulk = [["gate" if (stream, item) == (2, 9) else "bulk" for item in range(40)] for stream in range(3)]
        futures = [at(5, dag.execute, each) for each in bulk]
        await until(lambda: any("gate" in each for each in journal.entries))
        futures.append(dag.execute(["urgent"]))
        await let_go(journal)
        await asyncio.gather(*futures)
    assert after_the_gate(journal)[0].startswith("urgent")


async def test_a_script_may_import_the_variables_by_name(compiled, kits):
    priority, request_id = aiodag.priority, aiodag.request_id
    with aiodag.InputNode():
        graph = kits[0].apply.bind(lambda _: (priority.get(), request_id.get()), 0)
    async with compiled(graph) as dag:
        assert await at(3, dag.execute) == (3, None)


@pytest.mark.every_launcher
async def test_it_reaches_every_actor_and_the_graphs_of_flows_and_holders(compiled, kits):
    @aiodag.actor
    class Holder:
        def __init__(self, graph):
            self.graph = graph

        async def ask(self, _):
            return await self.graph.execute()

    with aiodag.InputNode():
        inner = kits[1].apply.bind(lambda _: aiodag.priority.get(), kits[0].echo.bind(0))
    holder = Holder.bind(inner)

    @aiodag.flow(held=one_stage(holder, "ask"))
    async def outer(held):
        return aiodag.priority.get(), await held.execute(0)

    async with compiled(outer) as dag:
        for priority in (-3, 0, 2**62):
            assert await at(priority, dag.execute) == (priority, priority)
        for wrong in ("high", 1.5, 2**64):
            with pytest.raises(aiodag.InvalidInputError, match="priority must be a whole number"):
                await at(wrong, dag.execute)


async def test_the_entrance_admits_by_priority_and_a_full_queue_refuses_its_least_urgent(compiled, journal):
    async with compiled(one_stage(Stage.bind(journal), "plain"), max_inflight=1, max_queued=3) as dag:
        futures = {"gate": dag.execute("gate")}
        for name, priority in [("a", 5), ("b", 1), ("c", 5), ("d", 5), ("e", 0), ("f", 1), ("g", 1)]:
            assert at(priority, lambda: dag.is_full) == (name in "dg")
            futures[name] = at(priority, dag.execute, name)
        await journal.sees("gate")
        journal.write("go")
        outcomes = dict(zip(futures, await asyncio.gather(*futures.values(), return_exceptions=True), strict=True))
    refused = {name: each for name, each in outcomes.items() if isinstance(each, aiodag.OverloadedError)}
    assert after_the_gate(journal) == ["e", "b", "f"]
    assert sorted(refused) == ["a", "c", "d", "g"] and not any(each.started for each in refused.values())


async def test_an_urgent_request_takes_the_place_of_one_that_is_admitted_and_has_not_started(compiled, journal):
    async with compiled(one_stage(Stage.bind(journal), "plain"), max_inflight=20, max_queued=0) as dag:
        bulk = [dag.execute("gate" if number == 0 else number) for number in range(20)]
        await journal.sees("gate")
        urgent = at(-1, dag.execute, "urgent")
        await let_go(journal)
        assert await urgent == "urgent" == after_the_gate(journal)[0]
        outcomes = await asyncio.gather(*bulk, return_exceptions=True)
        assert isinstance(outcomes[-1], aiodag.OverloadedError) and outcomes[1:-1] == list(range(1, 19))


async def test_a_sequence_goes_on_after_its_request_has_made_way(compiled, journal):
    graph = one_stage(Stage.bind(journal), "plain")
    async with compiled(graph, max_inflight=1, max_queued=1) as dag, dag.sequence() as sequence:
        running, waiting, urgent = dag.execute("gate"), sequence.execute("step"), at(-1, dag.execute, "urgent")
        with pytest.raises(aiodag.OverloadedError):
            await waiting
        journal.write("go")
        await asyncio.gather(running, urgent)
        assert await sequence.execute("step") == "step"


@pytest.mark.parametrize("is_first_running", [True, False])
async def test_a_sequence_with_several_requests_gives_up_its_last(compiled, journal, is_first_running):
    graph = one_stage(Stage.bind(journal), "plain")
    async with compiled(graph, max_inflight=1, max_queued=3) as dag, dag.sequence() as sequence:
        running = (sequence if is_first_running else dag).execute("gate")
        *steps, last = [sequence.execute(number) for number in range(3)]
        urgent = at(-1, dag.execute, "urgent")
        with pytest.raises(aiodag.OverloadedError):
            await last
        journal.write("go")
        assert await asyncio.gather(running, urgent, *steps) == ["gate", "urgent", 0, 1]
        assert await sequence.execute(2) == 2


async def test_producers_that_wait_for_room_get_it_by_priority(compiled, journal):
    async with compiled(one_stage(Stage.bind(journal), "plain"), max_inflight=1) as dag:
        dag.execute("gate")
        tasks = [
            at(priority, asyncio.create_task, dag.submit(name)) for name, priority in {"a": 0, "b": 0, "c": -1}.items()
        ]
        await journal.sees("gate")
        journal.write("go")
        await asyncio.gather(*await asyncio.gather(*tasks))
    assert after_the_gate(journal) == ["c", "a", "b"]


async def test_ordered_ignores_it(compiled, journal):
    async with compiled(one_stage(Stage.bind(journal), "plain"), ordered=True, max_inflight=3) as dag:
        futures = [at(-number, dag.execute, "gate" if number == 0 else number) for number in range(8)]
        journal.write("go")
        await asyncio.gather(*futures)
    assert after_the_gate(journal) == list(map(str, range(1, 8)))


@pytest.mark.parametrize("method", ["plain", "coroutine", "batch"])
@pytest.mark.parametrize("is_one_flow", [True, False])
async def test_a_flow_of_one_request_does_not_wait_behind_a_flow_of_a_thousand(compiled, journal, method, is_one_flow):
    async def each_text(step, texts: list[str]):
        return await asyncio.gather(*map(step.execute, texts))

    flow = aiodag.flow(each_text, step=one_stage(Stage.bind(journal), method))
    texts = ["gate" if number == 40 else str(number) for number in range(1000)]
    async with compiled(flow) as dag, compiled(flow) as other:
        bulk = dag.execute(texts)
        await until(lambda: any("gate" in each for each in journal.entries))
        query = (dag if is_one_flow else other).execute(["query"])
        await asyncio.sleep(0)
        await let_go(journal)
        assert await asyncio.gather(bulk, query) == [texts, ["query"]]
        await idle(dag)
    assert any("query" in each for each in after_the_gate(journal)[: 1 if method == "batch" else 2])


def test_the_queue_agrees_with_a_plain_list():
    """`line` holds the items in the order of their turns. A group's later ones wait among the `followers`."""

    def remove(entry):
        if entry in followers:
            followers.remove(entry)
            return
        line.remove(entry)
        if entry[1] and (following := [each for each in followers if each[:2] == entry[:2]]):
            followers.remove(following[0])
            line.append(following[0])

    rng, queue, line, followers = random.Random(0), FairQueue(), [], []
    for item in range(10_000):
        if (move := rng.random()) < (0.6 if len(line + followers) < 20 else 0.3) or not line:
            entry = (rng.choice([-1, 0, 0, 7]), rng.choice([0, 0, 1, 2]), item)
            (followers if entry[1] and any(each[:2] == entry[:2] for each in line) else line).append(entry)
            queue.add(item, *entry[:2])
        elif move < 0.85:
            remove(entry := min(line, key=lambda each: each[0]))
            assert (queue.best, queue.pop()) == (entry[0], entry[2])
        else:
            remove(entry := rng.choice(line + followers))
            queue.discard(entry[2])
            queue.discard(entry[2])
        assert queue.size == len(line + followers) and sorted(queue.items()) == sorted(e[2] for e in line + followers)
