import pytest
from fastapi import FastAPI

import aiodag_server
from aiodag.client import Client
from tests.service.graphs import all_graphs
from tests.service.serving import serving


@pytest.fixture(scope="module", params=["create_app", "router behind middleware"])
async def server(request):
    settings = {"launcher": "local", "max_inflight": 2, "max_queued": 8, "max_body_bytes": 8 << 20}
    if request.param == "create_app":
        app = aiodag_server.create_app(all_graphs(), **settings)
    else:
        app = FastAPI()
        app.include_router(aiodag_server.router(all_graphs(), **settings))
        app.middleware("http")(lambda request, call_next: call_next(request))
    async with serving(app) as session_and_url:
        yield session_and_url


@pytest.fixture
def http(server):
    return server[0]


@pytest.fixture
async def client(server):
    async with Client(server[1]) as client:
        yield client
