"""A plain request skips ASGI's messages. Its client cannot tell, and nothing that watches them misses it."""

import asyncio
import logging
import re

import aiodag
import aiodag_server
from aiodag_server.http.server import shortcuts
from tests.service.serving import connection, read_reply, request, serving
from tests.support import PATIENCE


@aiodag.actor
class Echo:
    def echo(self, value: int) -> int:
        return value


def echo_app(**settings):
    with aiodag.InputNode() as inp:
        return aiodag_server.create_app({"echo": Echo.bind().echo.bind(inp)}, launcher="inline", **settings)


def watched(app, seen):
    async def wrapper(scope, receive, send):
        async def watched_receive():
            seen.append((message := await receive())["type"])
            return message

        async def watched_send(message):
            seen.append(message["type"])
            await send(message)

        await (app(scope, watched_receive, watched_send) if scope["type"] == "http" else app(scope, receive, send))

    return wrapper


PIPELINE = [
    request("/graphs/echo", *each)
    for each in ([b"1"], [b"2", b"x-request-id: caf\xe9"], [b"[]"], [b"3", b"connection: close"])
]


async def replies_of(app, access_log=False):
    async with serving(app, access_log=access_log) as (_, url), connection(url, b"".join(PIPELINE)) as (reader, _):
        return re.sub(rb"date: [^\r]+", b"date: now", await asyncio.wait_for(reader.read(), PATIENCE))


async def test_the_replies_are_those_that_asgi_gives(monkeypatch):
    seen, outcomes = [], []

    def send_success(*arguments):
        outcomes.append(shortcuts.send_success(*arguments))
        return outcomes[-1]

    monkeypatch.setattr("aiodag_server.app.send_success", send_success)
    direct = await replies_of(echo_app())
    assert outcomes == [True, True, False], "the last must close its connection"
    assert re.findall(rb"HTTP/1.1 (\d+)", direct) == [b"200", b"200", b"422", b"200"]
    assert direct == await replies_of(watched(echo_app(), seen))
    assert seen == ["http.request", "http.response.start", "http.response.body"] * len(PIPELINE)


async def test_a_body_that_a_middleware_has_taken_does_not_pass_for_an_empty_one():
    app = echo_app(body_timeout=0.05)

    async def wrapper(scope, receive, send):
        if scope["type"] == "http":
            await receive()
        await app(scope, receive, send)

    async with (
        serving(wrapper, access_log=False) as (_, url),
        connection(url, request("/graphs/echo", b"1")) as (reader, _),
    ):
        assert (await read_reply(reader))[0] == 408


async def test_a_server_that_is_told_to_close_each_connection_does():
    async with (
        serving(echo_app(), access_log=False, headers=[("Connection", "close")]) as (_, url),
        connection(url, request("/graphs/echo", b"1") * 2) as (reader, _),
    ):
        assert (await asyncio.wait_for(reader.read(), PATIENCE)).count(b"HTTP/1.1 200") == 1


async def test_an_access_log_has_every_request(caplog, monkeypatch):
    logger = logging.getLogger("uvicorn.access")
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "uvicorn.access"):
        await replies_of(echo_app(), access_log=True)
    assert [each.args[-1] for each in caplog.records if each.name == "uvicorn.access"] == [200, 200, 422, 200]
