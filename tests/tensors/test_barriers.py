"""Named barriers, and the barrier among the collectives."""

import asyncio
import gc
import os
import signal

import pytest

import aiodag
from aiodag.collectives.coordinator import Arrival
from tests.kit import Kit
from tests.support import idle

DECLARED = [Kit.bind(), Kit.bind()]


async def meet_the_declared():
    await aiodag.barrier(DECLARED)


def together(actors, function, *args):
    with aiodag.InputNode() as inp:
        calls = [each.apply_async.bind(function, inp[rank], *args) for rank, each in enumerate(actors)]
    return aiodag.MultiOutputNode(calls)


async def count_arrivals(party, journal, rounds):
    """How many had come to each round when this actor passed it."""
    counts = []
    for number in range(rounds):
        journal.write(entry := f"{party[0]} {number}")
        await aiodag.barrier(party)
        counts.append(journal.entries.count(entry))
    return counts


@pytest.mark.parametrize(
    "parties",
    [[["w0", "w1", "w2", "w3"]] * 4, [["w0", "w2"], ["w1", "w3"]] * 2, [["w0"], *[["w1", "w2", "w3"]] * 3]],
    ids=["all", "disjoint subsets", "one alone"],
)
@pytest.mark.every_launcher
async def test_nobody_passes_early(team, compiled, journal, parties):
    async with compiled(together(team, count_arrivals, journal, 30)) as dag:
        assert await dag.execute(*parties) == [[len(party)] * 30 for party in parties]


async def test_calls_pair_up_within_their_own_request(team, compiled, journal):
    async def meet(label):
        if label.startswith("late"):
            await journal.sees("go")
        await asyncio.gather(*(aiodag.barrier(["w0", "w1"]) for _ in range(3)))
        journal.write(label)

    async with compiled(together(team[:2], meet)) as dag:
        crossed = [dag.execute("early 1", "late 1"), dag.execute("late 2", "early 2")]
        await dag.execute("both", "both")
        assert journal.entries == ["both", "both"]
        journal.write("go")
        await asyncio.gather(*crossed)


async def test_calls_under_dag_call_pair_among_themselves_and_a_cancelled_one_withdraws(team, compiled, journal):
    async def meet(party, timeout=None):
        journal.write("came")
        await aiodag.barrier(party, timeout)
        return "passed"

    a, b = party = team[:2]
    async with compiled(together(team[:2], meet)) as dag:
        cancelled = asyncio.create_task(dag.call(a.apply_async, meet, party))
        await journal.sees("came")
        cancelled.cancel()
        await asyncio.wait([cancelled])
        with pytest.raises(aiodag.CollectiveError, match="w1 came; w0 did not"):
            await dag.call(b.apply_async, meet, party, 0.05)
        assert await asyncio.gather(*(dag.call(each.apply_async, meet, party) for each in party)) == [["passed"]] * 2


async def test_an_actor_that_gives_up_by_itself_withdraws(team, compiled, journal):
    async def meet(is_impatient):
        if is_impatient:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(aiodag.barrier(["w0", "w1"]), 0.01)
            return
        await journal.sees("go")
        await aiodag.barrier(["w0", "w1"], timeout=0.05)

    with aiodag.InputNode():
        team[0].note.bind(journal, "go", team[0].apply_async.bind(meet, True))
        graph = team[1].apply_async.bind(meet, False)
    async with compiled(graph) as dag:
        with pytest.raises(aiodag.CollectiveError, match="w0 did not"):
            await dag.execute()


async def test_a_wrong_list_fails_at_once_or_says_who_waited_for_what(team, compiled, journal):
    async def meet(arguments):
        await aiodag.barrier(*arguments)

    async def disagree(arguments):
        if arguments[1] is None:
            waiting = asyncio.create_task(aiodag.barrier(*arguments))
            await asyncio.sleep(0)
            journal.write("waits")
            return await waiting
        while journal.entries.count("waits") < 2:
            await asyncio.sleep(0.005)
        return await aiodag.barrier(*arguments)

    everyone = ["w0", "w1", "w2"]
    async with compiled(together(team[:3], meet)) as dag, compiled(together(team[:3], disagree)) as other:
        for arguments, message in [
            ([["w0", "nobody"]], "'nobody', which is not one of this graph's actors: w0, w1, w2"),
            ([[team[0], team[3]]], "'w3', which is not one"),
            ([["w1", "w2"]], "w0 called a barrier of w1, w2, without itself"),
            (["w0"], "takes a list"),
            ([everyone, -1], "timeout must be"),
        ]:
            with pytest.raises(aiodag.CollectiveError, match=message):
                await dag.execute(arguments, [everyone], [everyone])
        with pytest.raises(aiodag.CollectiveError, match="w0, w1 came; w2 did not; w2 waited at the barrier of w1, w2"):
            await other.execute([everyone, 0.3], [everyone, None], [["w1", "w2"], None])
        assert await dag.execute(*[[everyone]] * 3) == [None] * 3
    with pytest.raises(aiodag.CollectiveError, match="only in an async method"):
        await aiodag.barrier(everyone)


async def test_ten_thousand_barriers_leave_no_state(team, compiled):
    async def meet(count):
        await asyncio.gather(*(aiodag.barrier(["w0", "w1"], timeout=600) for _ in range(count)))

    def objects():
        gc.collect()
        return len(gc.get_objects())

    async with compiled(together(team[:2], meet)) as dag:
        await dag.execute(1, 1)
        before = [*await dag.call(team[0].apply, objects), objects()]
        for _ in range(100):
            await dag.execute(100, 100)
        await idle(dag)
        after = [*await dag.call(team[0].apply, objects), objects()]
        assert not [each for each in gc.get_objects() if type(each) is Arrival]
    assert max(late - early for early, late in zip(before, after, strict=True)) < 1000


async def test_the_collective_barrier_passes_any_value_once_all_have_arrived(kits, compiled, journal):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        passed = aiodag.collective.barrier.bind([a.echo.bind(inp), b.hang.bind(journal, None), c.note.bind(journal, 1)])
        graph = aiodag.MultiOutputNode([*passed, a.note.bind(journal, "passed", passed[0])])
    async with compiled(graph) as dag:
        future = dag.execute({"any": "thing"})
        await asyncio.gather(journal.sees("waiting None"), journal.sees("1"))
        await dag.call(a.pid)
        journal.write("go")
        assert await future == [{"any": "thing"}, None, 1, "passed"]
    assert journal.entries[-2:] == ["go", "passed"]


async def test_actors_that_a_module_declares_can_be_named_and_a_replicated_one_cannot():
    many = Kit.options(name="many", replicas=2).bind()
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode([each.apply_async.bind(meet_the_declared) for each in DECLARED])
        many.echo.bind(inp)
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await dag.execute(1) == [None, None]
        with pytest.raises(aiodag.CollectiveError, match="'many', which has replicas"):
            await dag.call(DECLARED[0].apply_async, aiodag.barrier, ["Kit", "many"])
        waiting = asyncio.create_task(dag.call(DECLARED[0].apply_async, meet_the_declared))
        await dag.execute(1)
        await dag.call(DECLARED[0].pid)
        os.kill(dag.stats().actors["Kit_2"].pid, signal.SIGKILL)
        with pytest.raises(aiodag.CollectiveError, match="Kit_2 died"):
            await waiting
