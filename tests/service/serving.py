"""Real servers for tests: uvicorn on this loop, and the `aiodag` command as a process."""

import asyncio
import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import uvicorn

from tests.support import PATIENCE, blocking_until, until

AIODAG = str(Path(sys.executable).with_name("aiodag"))


class Server(uvicorn.Server):
    capture_signals = contextlib.nullcontext


@contextlib.asynccontextmanager
async def serving(app):
    """Gives an HTTP session with the server, and its URL."""
    server = Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started or task.done())
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            async with aiohttp.ClientSession(url, connector=connector) as session:
                yield session, url
        finally:
            server.should_exit = True
            await task


@contextlib.contextmanager
def serve_command(*arguments, log, command=(AIODAG,), patience=PATIENCE, **options):
    """Gives the process and its URL, once it is ready."""
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "serve", "--port=0", *arguments], stdout=output, stderr=output, **options) as child,
    ):
        try:
            blocking_until(lambda: "curl" in log.read_text() or child.poll() is not None, patience)
            assert child.poll() is None, log.read_text()
            yield child, re.search(r"at (http://\S+)", log.read_text())[1]
        finally:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(PATIENCE)
            child.kill()


def run_command(*arguments, **options):
    return subprocess.run([AIODAG, *arguments], capture_output=True, text=True, timeout=2 * PATIENCE, **options)
