"""Real servers for tests: uvicorn on this loop, and the `aiodag` command as a process."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import uvicorn
from fastapi import FastAPI

import aiodag_server
from tests.support import PATIENCE, blocking_until, until

AIODAG = str(Path(sys.executable).with_name("aiodag"))
WAYS = ["create_app", "router behind middleware"]
# A server whose actors import torch or load a model takes up to two minutes to start on busy cores.
START_PATIENCE = 300


def app_of(way, graphs, **settings):
    if way == "create_app":
        return aiodag_server.create_app(graphs, **settings)
    app = FastAPI()
    app.include_router(aiodag_server.router(graphs, **settings))
    app.middleware("http")(lambda request, call_next: call_next(request))
    return app


class Server(uvicorn.Server):
    capture_signals = contextlib.nullcontext


@contextlib.asynccontextmanager
async def serving(app, **config):
    """Gives an HTTP session with the server, and its URL."""
    server = Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5, **config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each second small write waits 40 ms.
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started or task.done())
            async with session_with(url) as session:
                yield session, url
        finally:
            server.should_exit = True
            await task


async def status(response):
    async with response as reply:
        return reply.status


async def stats(http, name):
    async with http.get(f"/graphs/{name}") as response:
        return (await response.json())["stats"]


async def status_becomes(request, expected):
    """`request` makes a new one each time that it is called."""

    async def reached():
        return await status(request()) == expected

    await until(reached)


def session_with(url, **options):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0, force_close=True), **options)


@contextlib.asynccontextmanager
async def connection(url, first_bytes=b""):
    """A reader and a writer, for what no HTTP client would send."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    try:
        writer.write(first_bytes)
        yield reader, writer
    finally:
        writer.transport.abort()


def post_head(path, length):
    return b"POST %b HTTP/1.1\r\nhost: test\r\ncontent-length: %d\r\n\r\n" % (path.encode(), length)


def request(path, body, *headers, version=b"1.1"):
    head = post_head(path, len(body)).replace(b"HTTP/1.1", b"HTTP/" + version)[:-2]
    return head + b"".join(each + b"\r\n" for each in headers) + b"\r\n" + body


def handshake(path):
    """The request that opens a WebSocket."""
    return (
        b"GET %b HTTP/1.1\r\nhost: test\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
        b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    ) % path.encode()


async def read_reply(reader):
    """The status and the JSON of the next reply on a connection."""
    async with asyncio.timeout(PATIENCE):
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
    return int(head.split()[1]), json.loads(body)


@contextlib.contextmanager
def serve_command(*arguments, log, command=(AIODAG,), **options):
    """Gives the process and its URL, once it is ready."""
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "serve", "--port=0", *arguments], stdout=output, stderr=output, **options) as child,
    ):
        try:
            blocking_until(lambda: "curl" in log.read_text() or child.poll() is not None, START_PATIENCE)
            assert child.poll() is None, log.read_text()
            yield child, re.search(r"at (https?://\S+)", log.read_text())[1]
        finally:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(PATIENCE)
            child.kill()


def run_command(*arguments, **options):
    return subprocess.run([AIODAG, *arguments], capture_output=True, text=True, timeout=START_PATIENCE, **options)
