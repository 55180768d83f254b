"""A plain request takes a short way through the code, so that a reader can follow it from the socket to the reply."""

import asyncio
import contextlib
import json
import sys

import pytest

import aiodag
from aiodag import native
from aiodag_server.app import App
from aiodag_server.http.server.connections import Server
from aiodag_server.http.server.listening import reserve_port
from aiodag_server.http.service import Service
from aiodag_server.settings import Settings
from tests.service.serving import connection, post_head, read_reply

REQUESTS = 200
WAITING = ("Reactor._has_input", "Reactor._fall_asleep", "Reactor._on_readable", "Link.has_hung_up")
"""Which of these run depends on whether the reply finds the loop polling or asleep. Busy cores make it sleep."""


@aiodag.actor
class Adder:
    def add(self, x: int, y: int, label: str = "") -> dict:
        return {"sum": x + y, "terms": [x, y], "label": label}


@pytest.fixture(scope="module")
async def url():
    """Runs the server of `aiodag serve` with default settings. It runs on this thread, where a profiler sees it."""
    with aiodag.InputNode() as inp:
        graph = Adder.bind().add.bind(inp.x, inp.y, inp.label)
    settings = Settings(launcher="local")
    service = Service({"add": graph}, settings)
    server = Server(App(service), settings.body_timeout, keep_alive=75)
    with reserve_port("127.0.0.1", 0, settings.stall_timeout) as listener:
        async with service.running():
            serving = asyncio.create_task(server.serve_on(listener, tls=None))
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                await serving


@contextlib.contextmanager
def functions_entered():
    """Gives a dict that collects the module of each code object of both packages, in the order of first entry."""
    modules = {}

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.partition(".")[0] in ("aiodag", "aiodag_server"):
            modules[frame.f_code] = module

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        yield modules
    finally:
        sys.setprofile(previous)


async def functions_of_a_request(url, inputs):
    """Sends many requests on one connection, and gives the names of the functions that the shortest one entered.

    The others also saw work that is not a request's own: the first filled caches, and timers fired during some.
    """
    body = json.dumps(inputs).encode()
    request = post_head("/graphs/add", len(body))[:-2] + b"content-type: application/json\r\n\r\n" + body
    seen = []
    async with connection(url) as (reader, writer):
        for _ in range(REQUESTS):
            with functions_entered() as modules:
                writer.write(request)
                status, result = await read_reply(reader)
            assert (status, result["sum"]) == (200, 3)
            seen.append(
                [f"{module}:{code.co_qualname}" for code, module in modules.items() if code.co_qualname not in WAITING]
            )
    return min(seen, key=len)


@pytest.mark.parametrize("label", ["", "longer than the limit on nesting " * 10], ids=["tiny", "small"])
async def test_a_plain_request_enters_few_functions(url, label):
    in_all = await functions_of_a_request(url, {"x": 1, "y": 2, "label": label})
    in_server = [name for name in in_all if name.startswith("aiodag_server")]
    assert in_server[0].endswith(".data_received"), "the count must begin at the socket"
    assert len(in_server) <= 24, "\n".join(in_server)
    assert len(in_all) <= (66 if native.uncompiled else 16), "\n".join(in_all)  # A profiler sees only interpreted ones.
