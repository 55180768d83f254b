import asyncio

import numpy
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer

import aiodag
from aiodag.client import Client, wire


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


async def test_problems_become_the_same_error_classes(client, journal):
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
    calls = [asyncio.create_task(client.execute("wait", str(journal.path))) for _ in range(11)]
    with pytest.raises(aiodag.OverloadedError):
        await next(iter((await asyncio.wait(calls, return_when="FIRST_COMPLETED"))[0]))
    journal.write("go")
    await asyncio.wait(calls)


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
