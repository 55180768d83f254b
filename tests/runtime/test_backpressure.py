"""What waits for a busy actor or a slow reader holds up nothing else, and is not lost."""

import asyncio
import sys

import numpy
import pytest

import aiodag
from aiodag.compiler import planner
from aiodag.driver.requests import graph_requests
from tests.kit import Kit
from tests.support import until

IMAGE_BYTES = 5_000_000


@aiodag.actor
class Model:
    @aiodag.batch(max_size=32, max_wait=20)
    def sizes(self, images):
        return [len(images)] * len(images)


async def test_large_values_fill_their_batches(compiled, kits):
    with aiodag.InputNode():
        graph = Model.bind().sizes.bind(kits[0].apply.bind(numpy.zeros, IMAGE_BYTES, "u1"))
    async with compiled(graph) as dag:
        assert await asyncio.gather(*(dag.execute() for _ in range(64))) == [32] * 64


def maybe_block(_, journal):
    if journal:
        journal.write("blocked")
        journal.block_until("go")


async def test_a_slow_replica_holds_up_only_its_own_requests(compiled, kits, journal, monkeypatch):
    monkeypatch.setattr(planner, "_least_window", lambda *_: 0)  # As for a branch. A window would be full first.
    with aiodag.InputNode() as inp:
        image = kits[0].apply.bind(numpy.zeros, IMAGE_BYTES, "u1")
        graph = Kit.options(replicas=2).bind().apply.bind(maybe_block, image, inp)
    async with compiled(graph) as dag:
        slow = dag.execute(journal)
        await journal.sees("blocked")
        futures = [dag.execute(None) for _ in range(24)]
        # The slow replica's half of those is more than its credit, so some are held in the stage before it.
        await until(lambda: "its readers to take earlier results" in {each.waits_for for each in dag.stats().waiting})
        await until(lambda: sum(each.done() for each in futures) >= 12)
        for _ in range(20):
            await dag.execute(None)
        journal.write("go")
        await asyncio.gather(slow, *futures)


async def test_requests_that_wait_for_a_replica_say_so_and_keep_their_arguments(compiled, journal):
    with aiodag.InputNode() as inp:
        graph = Kit.options(replicas=2).bind().block.bind(journal, inp)
    async with compiled(graph) as dag:
        window = dag.plan.programs[0].least_window
        futures = [dag.execute(0) for _ in range(2 * window)]
        last, cancelled = dag.execute(mine := numpy.zeros(100_000)), dag.execute(0)
        mine += 1
        assert [each.waits_for for each in dag.stats().waiting if not each.node] == ["a replica with room"] * 2
        cancelled.cancel()
        assert (dag.stats().inflight, dag.stats().queued) == (2 * window + 1, 0)
        journal.write("go")
        assert (await asyncio.gather(*futures), (await last).max()) == ([0] * 2 * window, 0)


def many_then_fail():
    yield from range(120)
    raise ValueError("the last")


async def test_a_slow_reader_gets_every_item_before_the_error(compiled, kits):
    with aiodag.InputNode():
        graph = kits[1].echo.bind(kits[0].generate.bind(many_then_fail))
    async with compiled(graph) as dag:
        stream = dag.stream()
        items = [await anext(stream) for _ in range(40)]  # Now the first stage has the credit to reach its error.
        await until(lambda: dag.stats().nodes["a.generate"].errors)
        await asyncio.sleep(2.5 * graph_requests._LATE_ITEM_SECONDS)  # The reader's slowness is what is tested.
        with pytest.raises(ValueError, match="the last"):
            async for item in stream:
                items.append(item)
    assert items == list(range(120))


async def test_a_request_that_skips_a_busy_stage_does_not_wait_for_its_replicas(compiled, journal):
    def check(gate, name):
        journal.write(name)
        return gate or aiodag.SKIP

    with aiodag.InputNode() as inp:
        checked = Kit.bind().apply.bind(check, inp[0], inp[1])
        graph = Kit.options(replicas=2).bind().apply.bind(lambda gate: journal.block_until(gate), checked)
    async with compiled(graph) as dag:

        async def has_no_window():
            # The client asks about skips only when a window is full, and a blocked replica could not answer.
            await asyncio.gather(*(dag.execute(None, "early hit") for _ in range(250)))
            return sys.maxsize in {dag._client.table.router.windows.size(place, -1) for place in range(2)}

        await until(has_no_window)
        misses = [dag.execute("go" if number < 125 else "end", "miss") for number in range(250)]
        hit = dag.execute(None, "hit")
        await journal.sees("hit")
        later = dag.execute(None, "later hit")
        await journal.sees("later hit")  # So the first stage has sent the hit on.
        journal.write("go")  # A skipped call does wait for the call that is running.
        await hit
        assert not any(each.done() for each in misses[125:])
        journal.write("end")
        await asyncio.gather(later, *misses)
