"""`aiodag serve`, with what stock clients and proxies send, and with clients that are slow or too many."""

import asyncio
import contextlib
import gzip
import inspect
import json
import re
import resource
import socket
import time
from urllib.parse import urljoin, urlsplit

import psutil
import pytest

import aiodag
from aiodag_server import create_app
from aiodag_server.cli import serve
from aiodag_server.http import streaming
from aiodag_server.http.payloads import formats
from aiodag_server.http.server.listening import reserve_port
from tests.service.graphs import graph, served
from tests.service.serving import (
    connection,
    handshake,
    read_reply,
    request,
    serve_command,
    serving,
    session_with,
    status,
)
from tests.service.serving import status_becomes as becomes
from tests.support import PATIENCE, ROOT, Journal, until

MB = 1 << 20
RAW = {"content-type": formats.RAW}


@aiodag.actor
class Holder:
    def block(self, data: bytes, journal: str = ""):
        Journal(journal).write("started")
        Journal(journal).block_until("go")

    async def transcribe(self, data: bytes, journal: str = ""):
        yield "first"
        await Journal(journal).sees("go")
        yield "second"

    def blobs(self, sizes: list[int]):
        yield from map(bytes, sizes)


holder = Holder.bind()
graphs = {name: served[name] for name in ("echo", "repeat", "cut", "endless")} | {
    "block": graph(Holder.bind().block, "data", "journal"),
    "transcribe": graph(holder.transcribe, "data", "journal"),
    "blobs": graph(holder.blobs),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    log = tmp_path_factory.mktemp("connections") / "log"
    flags = ("--launcher=local", f"--max-queued-bytes={20 * MB}")
    with serve_command(f"{__name__}:graphs", *flags, log=log, cwd=ROOT) as (_, url):
        yield url


@pytest.fixture
async def http(url):
    async with session_with(url) as session:
        yield session


async def test_an_offer_to_upgrade_is_declined_and_the_request_served(url):
    offer = (b"connection: Upgrade, HTTP2-Settings", b"upgrade: h2c", b"http2-settings: AAMAAABkAAQAAP__")
    whole = request("/graphs/echo", b'"mine"', *offer)
    chunked = whole.replace(b"content-length: 6", b"transfer-encoding: chunked").replace(
        b'"mine"', b'6\r\n"mine"\r\n0\r\n\r\n'
    )
    async with connection(url, whole + chunked + whole[:-6]) as (reader, writer):
        assert [await read_reply(reader), await read_reply(reader)] == [(200, "mine")] * 2
        writer.write(b'"late"')
        assert await read_reply(reader) == (200, "late")
    async with connection(url, b"CONNECT localhost:1 HTTP/1.1\r\n\r\n") as (reader, _):
        assert (await read_reply(reader))[0] == 501


async def test_head_works_wherever_get_does_and_a_405_lists_every_method(http):
    for path in ("/", "/healthz", "/readyz", "/graphs", "/graphs/echo", "/metrics", "/v1/models", "/v2", "/docs"):
        async with http.head(path) as response:
            assert (response.status, await response.read()) == (200, b""), path
    async with http.put("/graphs/echo") as response:
        assert (response.status, response.headers["allow"]) == (405, "GET, HEAD, POST")


async def test_an_http_10_client_gets_no_chunks_and_a_reset_if_its_stream_fails(url):
    raw = (b"content-type: application/octet-stream", b"accept: application/octet-stream")
    async with connection(url, request("/graphs/cut", b"abcde", *raw, version=b"1.0")) as (reader, _):
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert (b"chunked" in head, body) == (False, b"abcde")
    async with connection(url, request("/graphs/cut?fail=true", b"abcde", *raw, version=b"1.0")) as (reader, _):
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_pipelining_is_bounded_and_does_not_hide_a_disconnect(url, journal):
    async with connection(url, b"".join(request("/graphs/echo", b"%d" % n) for n in range(200))) as (reader, _):
        assert [await read_reply(reader) for _ in range(129)] == [(200, n) for n in range(129)]
        assert await reader.read() == b""
    endless = request("/graphs/endless", json.dumps({"journal": str(journal.path), "pause": 0.01}).encode())
    async with connection(url, endless + request("/graphs/echo", b"1")) as (reader, _):
        await reader.readuntil(b"first")
    await journal.sees("closed")


async def test_a_websocket_that_is_asked_for_before_the_last_reply_has_ended_opens_after_it(url):
    sent = request("/graphs/echo", b"1") + request("/graphs/echo", b"2") + handshake("/graphs/echo")
    async with connection(url, sent) as (reader, writer):
        assert [await read_reply(reader) for _ in range(2)] == [(200, 1), (200, 2)]
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101")
        writer.write(b"\x81\x81\0\0\0\x003")  # The text `3`, with a mask of 0.
        await reader.readuntil(b'{"item":3}')


@pytest.mark.parametrize(
    "closing",
    [
        request("/graphs/echo", b"1", b"connection: close"),
        request("/graphs/echo", b"1", version=b"1.0"),
        request("/graphs/echo", b"1", b"connection: keep-alive", version=b"1.0"),
    ],
    ids=["asked to close", "HTTP/1.0", "HTTP/1.0 asked to stay"],
)
async def test_a_websocket_that_is_asked_for_behind_a_reply_that_closes_is_not_opened(url, closing):
    async with connection(url, closing + handshake("/graphs/echo")) as (reader, _):
        assert await read_reply(reader) == (200, 1)
        assert await asyncio.wait_for(reader.read(), PATIENCE) == b""


async def test_content_codings(http):
    body = gzip.compress(b'"two ') + gzip.compress(b'members"')
    for coding in ("gzip", "x-gzip", "identity, GZIP"):
        async with http.post(
            "/graphs/echo", data=body, headers={"content-encoding": coding, "content-type": ""}
        ) as reply:
            assert await reply.json() == "two members"
    async with http.post("/graphs/echo", json=1, headers={"content-encoding": "br"}) as reply:
        assert (reply.status, reply.headers["accept-encoding"]) == (415, "gzip, deflate")


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        (b"application/msgpack;q=0.1, */*", formats.JSON),
        (b"application/msgpack, */*", formats.MSGPACK),
        (b"application/json;Q=0.2, application/msgpack; q=0.5; level=1", formats.MSGPACK),
        (b"application/msgpack;q=0", formats.JSON),
        (b"text/html, image/gif, *; q=.2, */*; q=.2", formats.JSON),
    ],
)
def test_accept_is_weighed(accept, expected):
    assert formats.reply_format(accept, b"") == expected


async def test_the_docs_and_redirects_keep_a_proxys_prefix_and_need_no_other_host(http):
    for page in ("/docs", "/redoc"):
        async with http.get(page) as response:
            links = re.findall(r"""(?:src=|href=|url: |spec-url=)["']([^"']+)""", await response.text())
        assert len(links) >= 3
        for link in links:
            resolved = urljoin(f"https://proxy/team{page}", link)
            assert resolved.startswith("https://proxy/team/")
            assert await status(http.get(resolved.removeprefix("https://proxy/team"))) == 200
    async with http.get("/docs/openapi.json") as response:
        (server,) = (await response.json())["servers"]
    assert urljoin("https://proxy/team/docs/openapi.json", server["url"]) == "https://proxy/team/"
    async with http.post("/graphs/echo/?a=1", allow_redirects=False) as response:
        location = urljoin("https://proxy/team/graphs/echo/", response.headers["location"])
    assert (response.status, location) == (307, "https://proxy/team/graphs/echo?a=1")


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6")
def test_the_ipv6_wildcard_takes_ipv4_too(monkeypatch):
    """It is bound but never listens, so that nothing beyond this machine could connect."""
    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)
    with reserve_port("::", 0, 60) as listener:
        assert listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) == 0


@pytest.mark.slow
async def test_a_flood_of_connections_is_refused_and_leaves_descriptors_for_the_runtime(tmp_path):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    options = {"log": tmp_path / "log", "cwd": ROOT, "preexec_fn": few_descriptors}
    with serve_command("tests.service.graphs:repeat", "--launcher=local", **options) as (child, url):
        server = psutil.Process(child.pid)
        async with contextlib.AsyncExitStack() as stack:
            reader, writer = await stack.enter_async_context(connection(url))
            crowd = [await stack.enter_async_context(connection(url)) for _ in range(250)]
            assert "too many connections" in (await read_reply(crowd[-1][0]))[1]["detail"]
            (actor,) = [each for each in server.children(recursive=True) if each.name() == "Worker"]
            actor.kill()
            await until(lambda: not actor.is_running())
            # Together, because a crowded server soon closes an idle connection. The first may meet the death.
            writer.write(2 * request("/graphs/repeat", b'{"text": "x", "times": 300000}'))
            assert [await read_reply(reader) for _ in range(2)][1] == (200, "x" * 300_000)
        await until(lambda: server.num_fds() < 100)
        async with session_with(url) as http:
            assert await status(http.get("/readyz")) == 200


@pytest.mark.parametrize("name", ["block", "transcribe"])
async def test_a_body_counts_until_the_actors_have_let_go(url, http, journal, name):
    def probe():
        return http.post(
            "/graphs/cut?size=100000000",
            data=gzip.compress(bytes(12 * MB), 1),
            headers=RAW | {"content-encoding": "gzip", "accept": formats.RAW},
        )

    sent = request(f"/graphs/{name}?journal={journal.path}", bytes(12 * MB), b"content-type: application/octet-stream")
    async with connection(url, sent) as (reader, writer):
        if name == "block":
            await journal.sees("started")
            writer.transport.abort()

            async def is_cancelled():
                async with http.get("/graphs/block") as response:
                    return (await response.json())["requests"]["outcomes"]["disconnected"]

            await until(is_cancelled)
        else:
            await reader.readuntil(b"first")
        assert await status(probe()) == 429
        journal.write("go")
        await becomes(probe, 200)


@pytest.mark.parametrize(("path", "body"), [("repeat", {"text": "x", "times": 8 * MB}), ("blobs", [8 * MB])])
async def test_unread_replies_share_a_budget(url, http, path, body):
    sent = request(f"/graphs/{path}", json.dumps(body).encode(), b"accept: application/octet-stream")
    async with contextlib.AsyncExitStack() as stack:
        statuses = []
        for _ in range(4):
            reader, _ = await stack.enter_async_context(connection(url, sent))
            statuses.append(int((await reader.readline()).split()[1]))
        assert (statuses[0], statuses[2:]) == (200, [429, 429])
        assert await status(http.post("/graphs/echo", json="small")) == 200
    # One reply alone may be larger than the budget, so this succeeds only once nothing is counted.
    await becomes(lambda: http.post("/graphs/repeat", json={"text": "x", "times": 21 * MB}), 200)


async def test_streams_whose_later_items_pile_up_are_cut_once_they_pass_the_budget(url, http):
    async def outcomes():
        async with http.get("/graphs/blobs") as response:
            return (await response.json())["requests"]["outcomes"]

    before = await outcomes()
    sent = request("/graphs/blobs", json.dumps([1, 8 * MB]).encode(), b"accept: application/octet-stream")
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(4):
            await stack.enter_async_context(connection(url, sent))

        async def some_are_cut():
            return (await outcomes())["overloaded"] >= before["overloaded"] + 2

        await until(some_are_cut)


@pytest.mark.slow
async def test_a_reader_that_makes_progress_is_not_stalled_and_an_idle_connection_closes_when_told(tmp_path):
    def read_slowly(port):
        with socket.socket() as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
            sock.connect(("127.0.0.1", port))
            sock.settimeout(PATIENCE)
            sock.sendall(request("/graphs/blobs", b"[%d, 1]" % (12 * MB), b"accept: application/octet-stream"))
            received = bytearray()
            while piece := sock.recv(64 << 10):  # It ends when the idle connection is closed.
                received += piece
                time.sleep(0.02)  # This is the slow reader: the one item takes it about twice the stall timeout.
            return received

    flags = ("--launcher=local", "--stall-timeout=2", "--keep-alive-timeout=0.1")
    with serve_command(f"{__name__}:graphs", *flags, log=tmp_path / "log", cwd=ROOT) as (_, url):
        received = await asyncio.to_thread(read_slowly, urlsplit(url).port)
    assert (received.count(0), received[-5:]) == (12 * MB + 1, b"0\r\n\r\n")


def test_idle_connections_outlast_a_load_balancers_by_default():
    assert inspect.signature(serve).parameters["keep_alive_timeout"].default > 60


@pytest.mark.parametrize("path", ["/graphs/transcribe", "/v2/models/transcribe/generate_stream"])
async def test_a_silent_event_stream_sends_comments(monkeypatch, journal, path):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.05)
    body = {"data" if "v2" not in path else "text_input": "", "journal": str(journal.path)}
    app = create_app({"transcribe": graphs["transcribe"]}, launcher="inline")
    async with serving(app) as (http, _), http.post(path, json=body) as response:
        assert b"first" in await response.content.readuntil(b"\n\n")
        assert [await response.content.readuntil(b"\n\n") for _ in range(2)] == [b": keep-alive\n\n"] * 2
        journal.write("go")
        assert b"second" in await response.read()
