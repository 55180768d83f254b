"""What the runtime holds for a reader or a writer that lags is bounded in bytes."""

import asyncio
import io

import numpy
import pytest

import aiodag
from aiodag.transport.buffers import Pool
from aiodag.worker.host.output import _Labelled
from tests.kit import Kit
from tests.support import until

MB = 1 << 20


@pytest.mark.parametrize("make", [bytes, lambda size: {"array": numpy.zeros(size, "u1")}], ids=["bytes", "array"])
@pytest.mark.parametrize("producer", ["flow", "actor"])
async def test_a_stream_runs_eight_megabytes_ahead_of_its_reader(journal, make, producer):
    def items():
        for number in range(20):
            journal.write(number)
            yield make(2 * MB)

    @aiodag.flow
    async def flow():
        for item in items():
            yield item

    kit = Kit.bind()
    with aiodag.InputNode():
        graph = kit.generate.bind(items)
    async with aiodag.compile(flow if producer == "flow" else graph, launcher="local") as dag:
        stream = dag.stream()
        await until(lambda: len(journal.entries) >= 4)
        for _ in range(20):  # Each gives the producer a chance to go on.
            await (asyncio.sleep(0) if producer == "flow" else dag.call(kit.pid))
        assert len(journal.entries) == 4
        assert len([None async for _ in stream]) == 20


def test_the_pool_keeps_at_most_128_megabytes():
    pool = Pool()
    buffers = [pool.take(32 * MB) for _ in range(10)]
    buffers.clear()
    assert sum(map(len, pool._free)) == 128 * MB


def test_a_printed_line_that_never_ends_is_still_written():
    labelled = _Labelled(file := io.StringIO(), "stdout", "actor", "plain")
    for _ in range(100_000):
        labelled.write(".")
    assert file.getvalue().startswith("[actor] ...")
    assert file.getvalue().count(".") > 100_000 - 65_536


async def test_a_cancelled_request_is_released_only_once_its_call_has_returned(journal):
    with aiodag.InputNode() as inp:
        graph = Kit.bind().block.bind(journal, inp)
    released = []
    async with aiodag.compile(graph, launcher="local", max_inflight=1) as dag:
        running, queued = dag.execute(1), dag.stream(2)
        await journal.sees("blocked 1")
        running.cancel()
        await queued.aclose()
        dag.on_release(running, lambda: released.append("running"))
        dag.on_release(queued, lambda: released.append("queued"))
        await asyncio.sleep(0)
        assert released == ["queued"]
        journal.write("go")
        await until(lambda: released == ["queued", "running"])
