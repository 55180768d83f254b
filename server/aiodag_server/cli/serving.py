"""Runs a service under uvicorn: probes answer while the actors start, and the actors stop after the requests."""

import asyncio
import contextlib
import json
import logging
import shlex
import signal
import socket
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import uvicorn
import uvloop

from aiodag_server.app import App
from aiodag_server.cli.targets import UsageError
from aiodag_server.replies import StreamAborted
from aiodag_server.service import ServedGraph, Service

_PROGRESS_SECONDS = 10
_SAMPLES = {"string": "Once upon a time", "integer": 1, "number": 1.0, "boolean": True, "array": [], "object": {}}


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _IndentingFormatter(logging.Formatter):
    """An exception's message may hold a user's text, which must not pass for a line of the log."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [
            "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
            for line in super().format(record).split("\n")
        ]
        return "\n    ".join(lines)


def reserve_port(host: str, port: int) -> socket.socket:
    """Before anything slow, so that a taken port is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {host} port {port}: {error.strerror}. Try --port or --host") from None


def run(service: Service, listener: socket.socket) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_IndentingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    # Its cause has been logged already.
    handler.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], StreamAborted)))
    logging.basicConfig(handlers=[handler])
    uvloop.run(_serve(service, listener))


async def _serve(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    config = uvicorn.Config(
        App(service),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    ready, stopping = asyncio.Event(), asyncio.Event()
    graphs = asyncio.create_task(_keep_open(service, url, ready, stopping))

    def on_signal() -> None:
        if stopping.is_set() or not ready.is_set():
            graphs.cancel()
        else:
            _say("Finishing admitted requests; a second signal stops at once")
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    graphs.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    with contextlib.suppress(asyncio.CancelledError):
        await graphs


async def _keep_open(service: Service, url: str, ready: asyncio.Event, stopping: asyncio.Event) -> None:
    names = dict.fromkeys(name for each in service.graphs.values() for name in each.dag.plan.actors.values())
    _say(f"Starting {', '.join(names) or 'the service'}")
    started = time.monotonic()
    progress = asyncio.create_task(_show_progress(started))
    try:
        async with service.running():
            progress.cancel()
            ready.set()
            _say(f"Ready after {time.monotonic() - started:.1f} s at {url} (the API is at {url}/docs). Try:")
            print(textwrap.indent("\n".join(_curl(each, url) for each in service.graphs.values()), "  "), flush=True)
            await stopping.wait()
    finally:
        progress.cancel()


async def _show_progress(started: float) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        _say(f"Still starting after {time.monotonic() - started:.0f} s")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _curl(served: ServedGraph, url: str) -> str:
    body = json.dumps(_sample(served.arguments.body_schema()))
    return f"curl {'-N ' if served.dag.plan.streams else ''}{url}/graphs/{served.name} -d {shlex.quote(body)}"


def _sample(schema: dict[str, Any]) -> Any:
    schema = schema.get("anyOf", [schema])[0]
    if "required" in schema:
        shown = schema["required"] or [name for name in schema["properties"] if name == "prompt"]
        return {name: _sample(schema["properties"][name]) for name in shown}
    if schema.get("minItems") and "items" in schema:
        return [_sample(schema["items"])]
    if "prefixItems" in schema:
        return [_sample(each) for each in schema["prefixItems"]]
    if "enum" in schema:
        return schema["enum"][0]
    return "aGk=" if "contentEncoding" in schema else _SAMPLES.get(schema.get("type", "integer"))
