"""`node.spread()`."""

import asyncio
import os
import signal
import time

import pytest

import aiodag
from aiodag.transport.streams import CAPACITY
from tests.kit import Kit
from tests.support import idle, until


@aiodag.actor
class Crops:
    def meet(self, item, journal, count):
        """It returns only once this many replicas are inside it at the same time."""
        journal.write(os.getpid())
        while len(set(journal.entries)) < count:
            time.sleep(0.002)
        return item, os.getpid()

    async def later_first(self, item, scale=1):
        await asyncio.sleep(0.002 * (-item % 5))
        return aiodag.SKIP if item == 3 else item * scale

    @aiodag.batch(max_size=4, max_wait=0.05)
    def sizes(self, items):
        return [(item, len(items), os.getpid()) for item in items]

    def twice(self, item):
        yield from (item, item)

    def gated(self, item, journal):
        journal.write(f"{item} on {os.getpid()}")
        journal.block_until("go")
        return item

    def configure(self, setting):
        self.setting = setting

    def configured(self, item):
        return getattr(self, "setting", None)

    def first_is_slow(self, item, journal, shared=b""):
        journal.write(item)
        if item == 0:
            journal.block_until("go")
        return item

    def checked(self, item):
        if item == 5:
            raise ValueError("five")
        return item


def spread(source, method, *args):
    with aiodag.InputNode() as inp:
        return method.bind(source.count.bind(inp), *args).spread()


@pytest.mark.parametrize("launcher", ["local", "ray"], indirect=True)
async def test_one_requests_items_are_on_all_replicas_at_once_and_come_back_in_order(compiled, kits, journal):
    async with compiled(spread(kits[0], Crops.options(replicas=3).bind().meet, journal, 3)) as dag:
        results = await dag.execute(16)
        assert [item for item, _ in results] == list(range(16))
        assert {pid for _, pid in results} == set(dag.stats().actors["Crops"].pids)
        await until(lambda: dag.stats().nodes["Crops.meet"].calls == dag.stats().actors["Crops"].calls == 16)
        assert "[def, per item, spread]" in str(dag.plan)


@pytest.mark.parametrize("launcher", ["local", "inline"], indirect=True)
async def test_it_combines_with_skips_pairs_generators_live_input_and_other_results(compiled, kits):
    crops, (a, b, _) = Crops.options(replicas=2).bind(), kits
    with aiodag.InputNode() as inp:
        items = aiodag.streamed(inp.items)
        scaled = crops.later_first.bind(items, a.echo.bind(inp.scale)).spread()
        paired = b.gather.bind(items, aiodag.either(scaled, "skipped"))
        graph = aiodag.MultiOutputNode([aiodag.whole(paired[0]), aiodag.whole(crops.twice.bind(scaled).spread())])
    async with compiled(graph) as dag:
        pairs, doubled = await dag.execute(items=range(200), scale=10)
        assert pairs == [(item, "skipped" if item == 3 else 10 * item) for item in range(200)]
        assert doubled == [10 * item for item in range(200) if item != 3 for _ in range(2)]


@pytest.mark.usefixtures("in_processes")
async def test_each_replica_batches_its_share(compiled, kits):
    async with compiled(spread(kits[0], Crops.options(replicas=2).bind().sizes)) as dag:
        items, sizes, pids = zip(*await dag.execute(16), strict=True)
        assert items == tuple(range(16)) and max(sizes) > 1 and len(set(pids)) == 2


async def test_it_follows_the_calls_that_were_bound_before_it_on_its_actor(compiled, kits, journal):
    crops = Crops.bind()
    with aiodag.InputNode() as inp:
        crops.configure.bind(Crops.bind().gated.bind(inp.setting, journal))
        graph = crops.configured.bind(aiodag.streamed(inp.items)).spread()
    async with compiled(graph) as dag:
        future = dag.execute(setting="a", items=[1, 2])
        await until(lambda: journal.entries)
        await dag.call(crops.configured, 0)
        journal.write("go")
        assert await future == ["a", "a"]


@pytest.mark.parametrize(("shared_bytes", "ahead"), [(0, CAPACITY), (2 << 20, 4)])
async def test_other_replicas_go_past_a_slow_item_as_far_as_memory_allows(compiled, journal, shared_bytes, ahead):
    crops = Crops.options(replicas=2).bind()
    with aiodag.InputNode() as inp:
        graph = crops.first_is_slow.bind(aiodag.streamed(inp.items), journal, inp.shared).spread()
    async with compiled(graph) as dag:
        future = dag.execute(items=range(70), shared=bytes(shared_bytes))
        await until(lambda: len(journal.entries) == ahead - 1)  # One waits behind the slow item.
        journal.write("go")
        assert await future == list(range(70))
    assert journal.entries.index("go") == ahead - 1


async def test_an_error_follows_the_items_before_it(compiled, kits):
    async with compiled(spread(kits[0], Crops.options(replicas=2).bind().checked)) as dag:
        got = []
        with pytest.raises(ValueError, match="five") as caught:
            async for item in dag.stream(10**9):
                got.append(item)
        assert got == [0, 1, 2, 3, 4] and caught.value.__notes__ == ["raised in Crops.checked"]
        await idle(dag)


async def test_a_stalled_reader_stops_the_source_and_leaving_closes_it(compiled, kits, journal):
    with aiodag.InputNode() as inp:
        graph = kits[1].echo.bind(kits[0].endless.bind(inp)).spread()
    async with compiled(graph) as dag:
        stream = dag.stream(journal)
        assert await anext(stream) == 0
        await until(lambda: len(journal.entries) > 2 * CAPACITY)
        for _ in range(50):
            await dag.call(kits[0].pid)
        assert len(journal.entries) <= 4 * CAPACITY
        await stream.aclose()
        await journal.sees("closed")


async def test_a_cancelled_request_keeps_its_place_until_its_items_have_left_the_replicas(compiled, kits, journal):
    async with compiled(spread(kits[0], Crops.options(replicas=2).bind().gated, journal)) as dag:
        future = dag.execute(100)
        await until(lambda: len(journal.entries) == 2)
        future.cancel()
        await dag.call(kits[0].pid)
        assert dag.stats().inflight == 1
        journal.write("go")
        await idle(dag)
        assert len(journal.entries) == 3


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.usefixtures("in_processes")
async def test_a_replicas_death_costs_only_its_items(compiled, kits, journal, retries):
    async with compiled(spread(kits[0], Crops.options(replicas=2).bind().gated, journal), retries=retries) as dag:
        future = dag.execute(12)
        await until(lambda: len(journal.entries) == 2)
        os.kill(int(journal.entries[0].split()[-1]), signal.SIGKILL)
        journal.write("go")
        if retries:
            assert await future == list(range(12))
            assert len(journal.entries) == 1 + 12 + 1
        else:
            with pytest.raises(aiodag.ActorDiedError, match=r"Crops\[\d\] died"):
                await future
        assert await dag.execute(3) == [0, 1, 2]


@pytest.mark.usefixtures("in_processes")
async def test_an_open_stream_follows_scaling_and_outlasts_an_update(compiled):
    crops, queue = Crops.bind(), asyncio.Queue()

    def build():
        with aiodag.InputNode() as inp:
            return crops.sizes.bind(aiodag.streamed(inp)).spread()

    async def items():
        while (item := await queue.get()) is not None:
            yield item

    async def pids_of(count):
        for item in range(count):
            queue.put_nowait(item)
        results = [await anext(stream) for _ in range(count)]
        assert [item for item, *_ in results] == list(range(count))
        return {pid for *_, pid in results}

    async with compiled(build()) as dag:
        stream = dag.stream(items())
        for replicas in (1, 3, 0):
            await dag.scale(crops, replicas)
            assert len(await pids_of(24)) == max(replicas, 1)
        updating = asyncio.create_task(dag.update(build()))
        await until(lambda: dag.stats().version == 2)
        await pids_of(4)
        queue.put_nowait(None)
        assert await anext(stream, "ended") == "ended"
        await updating


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (lambda a, inp: a.echo.bind(inp).spread(), {}, "nothing to spread"),
        (lambda a, inp: a.add.bind(a.count.bind(inp), aiodag.State()).spread(), {}, "takes a State"),
        (lambda a, inp: a.echo.bind(a.count.bind(inp)).spread(), {"ordered": True}, "ordered=True"),
        (lambda a, inp: aiodag.either(a.count.bind(inp), 0).spread(), {}, "not on either"),
        (
            lambda a, inp: a.echo.bind(
                a.count.bind(inp).with_type_hint(aiodag.TorchTensorType(transport="gloo"))
            ).spread(),
            {},
            "joins two fixed processes, but Kit.echo is spread",
        ),
    ],
)
def test_what_cannot_be_spread_is_refused(build, options, words):
    with aiodag.InputNode() as inp:
        graph = build(Kit.bind(), inp)
    with pytest.raises(aiodag.GraphError, match=words):
        aiodag.compile(graph, **options)
