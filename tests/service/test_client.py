import asyncio
import contextlib
import email.utils
import time

import numpy
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer

import aiodag
from aiodag.client import Client, wire
from tests.service.serving import stats
from tests.support import until


async def test_arguments_are_passed_as_to_a_compiled_graph(client):
    assert await client.execute("repeat", text="a", times=3) == "aaa"
    assert await client.execute("positional", "a", 2) == "aa"
    assert await client.execute("echo", {"name": [1]}) == {"name": [1]}
    assert await client.execute("cut", data=b"abc") == [b"ab", b"c"]
    assert [item async for item in client.stream("echo", [1])] == [[1]]


async def test_arrays_and_tensors_go_both_ways(client):
    tensors = [torch.randn(3, 4).T, torch.ones(2, dtype=torch.bfloat16), torch.tensor(True), torch.empty(0, 2)]
    arrays = [numpy.random.default_rng(0).random((600, 500)), numpy.array(["a", "bc"]), numpy.zeros((0, 3), "i1")]
    streamed = [item async for item in client.stream("items", items=tensors + arrays)]
    for result in (await client.execute("echo", tensors + arrays), streamed):
        torch.testing.assert_close(result[:4], tensors, rtol=0, atol=0)
        for got, sent in zip(result[4:], arrays, strict=True):
            numpy.testing.assert_array_equal(got, sent, strict=True)
            assert got.flags.writeable


async def test_problems_become_the_same_error_classes(client):
    with pytest.raises(aiodag.InvalidInputError, match="times"):
        await client.execute("repeat", text="a", times="x")
    with pytest.raises(aiodag.GraphError, match="absent"):
        await client.execute("absent")
    with pytest.raises(aiodag.InvalidInputError, match="object"):
        await client.execute("echo", object())
    stream = client.stream("items", items=[1], fail=True)
    assert await anext(stream) == 1
    with pytest.raises(aiodag.NodeError):
        await anext(stream)


async def test_a_burst_is_refused_without_a_budget_and_gets_through_with_one(server, client, journal):
    async def is_full():
        return (await stats(server[0], "wait"))["queued"] == 8

    async with Client(server[1], retry_budget=60) as patient:
        calls = [asyncio.create_task(patient.execute("wait", str(journal.path))) for _ in range(15)]
        await until(is_full)
        with pytest.raises(aiodag.OverloadedError) as refusal:
            await client.execute("wait", str(journal.path))
        assert not refusal.value.started
        journal.write("go")
        assert await asyncio.gather(*calls) == ["went"] * 15
    assert journal.entries.count("started") == 15


@contextlib.asynccontextmanager
async def refusing(status, headers, times, **options):
    """Gives a client of a server that refuses so many times, and the list of when it was asked."""
    asked = []

    async def answer(request):
        body = await request.read()
        asked.append(time.time())
        if len(asked) <= times:
            return web.json_response({"detail": "no"}, status=status, headers=headers)
        return web.Response(body=wire.encode(len(wire.decode(body)[0][0])))

    app = web.Application(client_max_size=4 << 20)
    app.router.add_post("/graphs/any", answer)
    async with TestServer(app) as server, Client(str(server.make_url("")), **options) as client:
        yield client, asked


@pytest.mark.parametrize(
    ("status", "headers", "error", "started"),
    [
        (429, {"x-should-retry": "false"}, aiodag.OverloadedError, True),
        (503, {"x-should-retry": "false"}, aiodag.ClosedError, True),
        (503, {"retry-after": "3600"}, aiodag.ClosedError, False),
        (429, {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}, aiodag.OverloadedError, False),
        (500, {"retry-after": "0"}, aiodag.NodeError, True),
        (502, {}, aiodag.ActorDiedError, True),
        (504, {}, TimeoutError, None),
        (408, {}, TimeoutError, None),
        (401, {}, PermissionError, None),
    ],
)
async def test_what_may_have_run_or_cannot_succeed_in_time_is_sent_once(status, headers, error, started):
    async with refusing(status, headers, 1) as (client, asked):
        with pytest.raises(error) as raised:
            await client.execute("any", "")
    assert (len(asked), getattr(raised.value, "started", None)) == (1, started)


@pytest.mark.parametrize(("retry_after", "least"), [("0.2", 0.2), ("soon", 0.05), ("nan", 0.05), ("-1", 0.05)])
async def test_a_refusal_is_sent_again_whole_after_the_time_that_it_names(retry_after, least):
    async with refusing(503, {"retry-after": retry_after}, 1, retry_budget=60) as (client, asked):
        assert [each async for each in client.stream("any", bytes(2 << 20))] == [2 << 20]
    assert asked[1] - asked[0] >= least


async def test_retry_after_may_be_a_date():
    due = int(time.time()) + 1
    headers = {"retry-after": email.utils.formatdate(due, usegmt=True)}
    async with refusing(429, headers, 1, retry_budget=60) as (client, asked):
        await client.execute("any", "")
    assert asked[1] >= due - 0.01


async def test_retries_end_with_the_budget():
    async with refusing(429, {}, 1000, retry_budget=0.5) as (client, asked):
        with pytest.raises(aiodag.OverloadedError):
            await client.execute("any", "")
    assert len(asked) <= 4  # The pauses are at least 0.05, 0.1, 0.2 and 0.4 s.


async def test_leaving_a_stream_cancels_it_on_the_server(client, journal):
    async for _ in client.stream("endless", journal=str(journal.path)):
        break
    await journal.sees("closed")


@pytest.mark.parametrize("abruptly", [True, False])
async def test_a_stream_that_is_cut_short_raises(abruptly):
    received = asyncio.Event()

    async def cut_short(request):
        response = web.StreamResponse(headers={wire.STREAM_HEADER: "true"})
        await response.prepare(request)
        await response.write(wire.encode({"item": 1}))
        await received.wait()
        if abruptly:
            request.transport.abort()
        return response

    app = web.Application()
    app.router.add_post("/graphs/cut", cut_short)
    async with TestServer(app) as server, Client(str(server.make_url(""))) as client:
        stream = client.stream("cut")
        assert await anext(stream) == 1
        received.set()
        with pytest.raises(aiodag.ClosedError, match="cut short"):
            await anext(stream)
