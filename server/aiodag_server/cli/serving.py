"""Runs a service under uvicorn: probes answer while the actors start, and the actors stop after the requests."""

import asyncio
import contextlib
import gc
import json
import os
import shlex
import signal
import socket
import ssl
import sys
import textwrap
import time

import uvloop

from aiodag_server.app import App
from aiodag_server.cli.output import say, set_up_logging
from aiodag_server.http.payloads import examples
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.server.connections import Server
from aiodag_server.http.server.listening import exposure_warning
from aiodag_server.http.service import Service
from aiodag_server.http.streaming import StreamAborted

_PROGRESS_SECONDS = 10
_YOUNG_OBJECTS = 10_000
_ABORT_SECONDS = 1.0
"""A second signal leaves this long for an orderly stop. Actors do not outlive this process."""


def run_service(service: Service, listener: socket.socket, tls: ssl.SSLContext | None, keep_alive: float) -> None:
    set_up_logging(ignored=StreamAborted)  # Its cause has been logged already.
    uvloop.run(_serve(service, listener, tls, keep_alive))


async def _serve(service: Service, listener: socket.socket, tls: ssl.SSLContext | None, keep_alive: float) -> None:
    host, port = listener.getsockname()[:2]
    if warning := exposure_warning(host, has_key=service.settings.api_key is not None):
        say(warning, "WARNING")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    loop = asyncio.get_running_loop()
    server = Server(App(service), service.settings.body_timeout, keep_alive)
    ready, stopping = asyncio.Event(), asyncio.Event()
    graphs = asyncio.create_task(_keep_open(service, server, url, ready, stopping))
    exit_status = 0

    def on_signal(number: int) -> None:
        nonlocal exit_status
        if stopping.is_set():
            exit_status = 128 + number
            server.force_exit = True
            graphs.cancel()
            loop.call_later(_ABORT_SECONDS, os._exit, exit_status)
        elif ready.is_set():
            say("Finishing admitted requests; a second signal stops at once")
        else:
            graphs.cancel()
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    graphs.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve_on(listener, tls)
    with contextlib.suppress(asyncio.CancelledError):
        await graphs
    if exit_status:
        sys.exit(exit_status)


async def _keep_open(service: Service, server: Server, url: str, ready: asyncio.Event, stopping: asyncio.Event) -> None:
    names = dict.fromkeys(name for each in service.graphs.values() for name in each.dag.plan.actors.values())
    say(f"Starting {', '.join(names) or 'the service'}")
    started = time.monotonic()
    progress = asyncio.create_task(_show_progress(started))
    try:
        async with service.running():
            progress.cancel()
            # What has been loaded stays, and nearly all that a request makes is freed by counting.
            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            ready.set()
            say(f"Ready after {time.monotonic() - started:.1f} s at {url} (the console; the API is at /docs). Try:")
            say(textwrap.indent("\n".join(_curl(each, url) for each in service.graphs.values()), "  "))
            await stopping.wait()
            deadline = asyncio.get_running_loop().time() + service.settings.drain_timeout
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await server.flush()
    finally:
        progress.cancel()


async def _show_progress(started: float) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        say(f"Still starting after {time.monotonic() - started:.0f} s")


def _curl(served: ServedGraph, url: str) -> str:
    example = examples.request(served.arguments.body_schema(), served.arguments.query_schemas())
    body, query = (json.dumps(example["body"]), examples.query_string(example)) if example else ("@body.json", "")
    target = shlex.quote(f"{url}/graphs/{served.name}{query}")
    key = "" if served.tracker.settings.api_key is None else ' -H "Authorization: Bearer $AIODAG_API_KEY"'
    return f"curl {'-N ' if served.dag.plan.streams else ''}{target}{key} -d {shlex.quote(body)}"
