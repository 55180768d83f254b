import pytest

from aiodag.client import Client
from tests.service.graphs import all_graphs
from tests.service.serving import WAYS, app_of, serving


@pytest.fixture(scope="module", params=WAYS)
async def server(request):
    settings = {"launcher": "local", "max_inflight": 2, "max_queued": 8, "max_body_bytes": 8 << 20}
    async with serving(app_of(request.param, all_graphs(), **settings)) as session_and_url:
        yield session_and_url


@pytest.fixture
def http(server):
    return server[0]


@pytest.fixture
async def client(server):
    async with Client(server[1], retry_budget=0) as client:
        yield client
