"""aiodag inside an app of the user's own, and a service's life."""

import asyncio
import dataclasses
import json
import math
from typing import Annotated

import numpy
import pytest
import torch
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response

import aiodag
import aiodag_server
from aiodag.client import Client
from tests.service.graphs import Worker, graph
from tests.service.serving import serving, status
from tests.support import idle


async def test_middleware_guards_the_graphs():
    app = aiodag_server.create_app({"echo": graph(Worker.bind().echo)}, launcher="inline")

    @app.middleware("http")
    async def guard(request, call_next):
        return await call_next(request) if "key" in request.headers else Response(status_code=401)

    async with serving(app) as (http, _):
        assert await status(http.post("/graphs/echo", json=1)) == 401
        assert await status(http.post("/graphs/echo", json=1, headers={"key": "1"})) == 200


async def test_a_routers_dependencies_guard_the_graphs_and_may_read_the_body():
    async def check(request: Request, authorization: Annotated[str, Header()] = ""):
        if not await request.body() or authorization != "Bearer right":
            raise HTTPException(401, "wrong key")

    app = FastAPI()
    routes = aiodag_server.router({"echo": graph(Worker.bind().echo)}, launcher="inline")
    app.include_router(routes, prefix="/api", dependencies=[Depends(check)])
    async with serving(app) as (_, url), Client(f"{url}/api", "right") as right, Client(f"{url}/api") as wrong:
        assert await right.execute("echo", 1) == 1
        with pytest.raises(PermissionError, match="wrong key"):
            await wrong.execute("echo", 1)


async def test_respond_answers_in_a_route_of_ones_own(journal):
    worker = Worker.bind()
    waits = aiodag.compile(graph(worker.wait), launcher="inline")
    cuts = aiodag.compile(graph(worker.cut), launcher="inline")
    app = FastAPI()
    app.middleware("http")(lambda request, call_next: call_next(request))

    @app.get("/wait")
    async def wait(request: Request):
        return await aiodag_server.respond(request, waits.execute(str(journal.path)))

    @app.get("/cut/{text}")
    async def cut(request: Request, text: str):
        return await aiodag_server.respond(request, cuts.stream(text))

    async with waits, cuts, serving(app) as (http, _):
        waiting = asyncio.create_task(status(http.get("/wait")))
        await journal.sees("started")
        waiting.cancel()
        await idle(waits)
        journal.write("go")
        async with http.get("/wait") as plain, http.get("/cut/abc") as streamed:
            assert await plain.json() == "went"
            assert await streamed.text() == 'data: "ab"\n\ndata: "c"\n\nevent: end\ndata: null\n\n'
        await waits.close()
        assert await status(http.get("/wait")) == 503


async def test_a_compiled_graph_keeps_its_options_and_gets_a_finite_queue():
    dag = aiodag.compile(graph(Worker.bind().echo), launcher="inline", max_inflight=3)
    async with serving(aiodag_server.create_app({"echo": dag}, launcher="local")):
        assert (dag.options.launcher, dag.options.max_inflight, dag.options.max_queued) == ("inline", 3, 1024)
        assert await dag.execute(1) == 1
    assert not dag.is_open


async def test_retries_and_the_call_timeout_go_to_graphs_that_have_none():
    options = {"plain": {}, "own": {"retries": 1, "call_timeout": 9}, "ordered": {"ordered": True}}
    dags = {name: aiodag.compile(graph(Worker.bind().echo), **each) for name, each in options.items()}
    aiodag_server.create_app(dags, retries=3, call_timeout=5)
    assert [(dag.options.retries, dag.options.call_timeout) for dag in dags.values()] == [(3, 5), (1, 9), (0, 5)]


async def test_a_flows_inputs_are_converted_and_the_servers_deadline_holds():
    @aiodag.flow
    async def describe(values: torch.Tensor, seconds: float = 0):
        await asyncio.sleep(seconds)
        return str(values.dtype), values + 1

    async with serving(aiodag_server.create_app(describe, timeout=1)) as (http, _):
        async with http.post("/graphs/describe", json=[[[0.5], [1]]]) as response:
            assert await response.json() == ["torch.float32", [[1.5], [2]]]
        late = http.post("/graphs/describe", json=[[1], 3600], headers={"request-timeout": "3600"})
        assert await status(late) == 504


async def test_a_lost_actor_is_a_502_and_fails_both_probes():
    app = aiodag_server.create_app({"fail": graph(Worker.options(max_restarts=0).bind().fail)}, launcher="local")
    async with serving(app) as (http, url), Client(url) as client:
        with pytest.raises(aiodag.ActorDiedError):
            await client.execute("fail", "die")
        assert [await status(http.get(path)) for path in ("/healthz", "/readyz")] == [503, 503]


async def test_large_items_are_written_in_pieces_so_that_a_slow_reader_is_no_stall():
    app = aiodag_server.create_app({"items": graph(Worker.bind().items, "items")}, launcher="inline")
    items, writes = ["small", "x" * 100_000] * 20, []

    def noting_writes(app):
        async def call(scope, receive, send):
            await app(scope, receive, lambda message: writes.append(len(message.get("body", b""))) or send(message))

        return call

    app.add_middleware(noting_writes)
    lines = {"accept": "application/x-ndjson"}
    async with serving(app) as (http, _), http.post("/graphs/items", json={"items": items}, headers=lines) as response:
        assert list(map(json.loads, (await response.text()).splitlines())) == items
    assert max(writes) == 64 << 10


async def test_an_item_may_have_a_shape_that_is_not_an_arrays():
    @dataclasses.dataclass
    class Box:
        shape: tuple

    @aiodag.flow
    async def boxes(shape: list):
        yield Box(tuple(shape))

    async with serving(aiodag_server.create_app({"boxes": boxes})) as (http, _):
        for shape in ([0.5, 2.5], ["round", "flat"], [None]):
            async with http.post(
                "/graphs/boxes", json={"shape": shape}, headers={"accept": "application/jsonl"}
            ) as reply:
                assert json.loads(await reply.read()) == {"shape": shape}


async def test_a_limit_may_be_any_kind_of_number_and_a_result_may_hold_itself():
    @aiodag.flow
    async def echo(value, holds_itself: bool = False):
        value += [value] * holds_itself
        return value

    sizes = {"max_body_bytes": 1e3, "max_queued_bytes": math.inf, "max_nesting": numpy.int64(5), "max_containers": 1e6}
    async with serving(aiodag_server.create_app({"echo": echo}, timeout=numpy.float32(50), **sizes)) as (http, _):
        for body, expected in (({"value": [1]}, 200), ({"value": [1] * 999}, 413), ({"value": [[[[[1]]]]]}, 400)):
            assert await status(http.post("/graphs/echo", json=body)) == expected
        assert await status(http.post("/graphs/echo", json={"value": [1], "holds_itself": True})) == 500
