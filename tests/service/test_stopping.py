"""`aiodag serve` when it is told to stop, when it is killed, and when one of its actors is."""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest

import aiodag
from aiodag.client import Client
from tests.service.serving import (
    connection,
    post_head,
    serve_command,
    session_with,
    stats,
    status,
    status_becomes,
)
from tests.support import PATIENCE, ROOT, is_running, until


@pytest.fixture
def command(tmp_path, journal):
    """Gives the process, its URL, an HTTP session and a client that does not retry."""

    @contextlib.asynccontextmanager
    async def start(*flags, environment=None):
        (tmp_path / "temporary").mkdir()
        own = {"JOURNAL": str(journal.path), "TMPDIR": str(tmp_path / "temporary"), "AIODAG_LAUNCHER": "local"}
        options = {"cwd": ROOT, "env": os.environ | (environment or {}) | own, "start_new_session": True}
        with serve_command("tests.service.stages:served", *flags, log=tmp_path / "log", **options) as (child, url):
            async with session_with(url) as http, Client(url, retry_budget=0) as client:
                yield child, url, http, client

    return start


async def exit_status(child):
    await until(lambda: child.poll() is not None)
    return child.returncode


@pytest.mark.every_launcher
async def test_sigterm_fails_readiness_then_finishes_what_was_admitted_then_stops_the_actors(
    command, journal, launcher, request, tmp_path
):
    environment = request.getfixturevalue("ray_cluster") if launcher == "ray" else {}
    async with command(f"--launcher={launcher}", environment=environment) as (child, _, http, client):
        plain, stream = asyncio.create_task(client.execute("pipeline", "it")), client.stream("stream")
        await journal.sees("started")
        assert await anext(stream) == "before"
        child.send_signal(signal.SIGTERM)
        await status_becomes(lambda: http.get("/readyz"), 503)
        probes = ("/healthz", "/v2/health/live", "/v2/health/ready", "/v2/models/stream/ready")
        assert [await status(http.get(path)) for path in probes] == [200, 200, 503, 503]
        for path in ("/graphs/repeat", "/v2/models/repeat/infer", "/v1/completions"):
            async with http.post(path, json={"text": "new"}) as response:
                assert (response.status, response.headers["retry-after"]) == (503, "1")
        journal.write("go")
        assert (await plain, [item async for item in stream]) == ("it went", ["after"])
        assert await exit_status(child) == 0
    assert "SIGTERM received" not in (tmp_path / "log").read_text()  # Ray's handler, which kills a few seconds later.
    assert journal.entries.count("passed it went") == 2
    assert journal.entries[-3:] == ["stopped"] * 3


@pytest.mark.slow
async def test_ctrl_c_waits_for_a_body_that_is_arriving_and_a_reply_that_is_being_read(command, journal):
    body = b'{"text": "x", "times": 30000000}'
    async with (
        command() as (child, url, http, _),
        connection(url, post_head("/graphs/repeat", len(body)) + body[:5]) as (reader, writer),
    ):
        await stats(http, "repeat")  # By its answer, the server has seen the earlier request begin.
        os.killpg(child.pid, signal.SIGINT)
        await status_becomes(lambda: http.get("/readyz"), 503)
        writer.write(body[5:])
        head = await reader.readuntil(b"\r\n\r\n")
        assert await status(http.get("/healthz")) == 200
        assert (head[:12], await reader.readexactly(30_000_002)) == (b"HTTP/1.1 200", b'"%b"' % (b"x" * 30_000_000))
        assert await exit_status(child) == 0
        assert journal.entries.count("stopped") == 3


@pytest.mark.slow
async def test_what_outlasts_the_drain_gets_an_error_that_is_not_retried(command, journal):
    async with command("--drain-timeout=0.1") as (child, _, _, client):
        plain, stream = asyncio.create_task(client.execute("pipeline", "it")), client.stream("stream")
        await journal.sees("started")
        await anext(stream)
        child.terminate()
        for outcome in (plain, anext(stream)):
            with pytest.raises(aiodag.ClosedError, match="had begun") as raised:
                await outcome
            assert raised.value.started
        assert await exit_status(child) == 0


@pytest.mark.slow
@pytest.mark.parametrize("last", [signal.SIGTERM, signal.SIGKILL], ids=["a second signal", "SIGKILL"])
async def test_an_abrupt_end_during_a_blocked_call_leaves_nothing(command, journal, tmp_path, last):
    shared_memory = set(os.listdir("/dev/shm"))
    async with command(f"--drain-timeout={10 * PATIENCE}") as (child, _, http, client):
        blocked = asyncio.create_task(client.execute("block", bytes(4 << 20)))
        await journal.sees("blocked")
        descendants = psutil.Process(child.pid).children(recursive=True)
        assert len(descendants) >= 3
        if last == signal.SIGTERM:
            child.terminate()
            await status_becomes(lambda: http.get("/readyz"), 503)
        child.send_signal(last)
        async with asyncio.timeout(PATIENCE / 2):  # The call would give up by itself after PATIENCE.
            assert await exit_status(child) == (128 + last if last == signal.SIGTERM else -last)
            await until(lambda: not any(is_running(each.pid) for each in descendants))
        with pytest.raises(aiodag.ClosedError) as raised:
            await blocked
        assert raised.value.started
    await until(lambda: set(os.listdir("/dev/shm")) <= shared_memory)
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.slow
async def test_an_actor_that_dies_while_the_server_is_idle_fails_readiness_until_it_is_back(command, journal):
    async with command() as (_, _, http, client):
        killed = (await stats(http, "pipeline"))["actors"]["b"]["pid"]
        journal.write("hold starts")
        os.kill(killed, signal.SIGKILL)
        await status_becomes(lambda: http.get("/readyz"), 503)
        assert await status(http.get("/healthz")) == 200
        assert await client.execute("repeat", text="a") == "aa"
        journal.write("go")
        await status_becomes(lambda: http.get("/readyz"), 200)
        assert (await stats(http, "pipeline"))["actors"]["b"]["pid"] != killed
        assert await client.execute("pipeline", "it") == "it went"
