"""Runs `aiodag serve` from its start to its stop: its signals, its reloads, and what it says on the way."""

import asyncio
import contextlib
import functools
import json
import os
import shlex
import signal
import socket
import sys
import textwrap
import time
from collections.abc import Awaitable
from typing import Any

import uvloop

from aiodag_server.http.fields import takes_audio
from aiodag_server.http.payloads import examples
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.server.listening import exposure_warning
from aiodag_server.http.streaming import StreamAborted
from aiodag_server.running.listeners import Serving, SiteServer
from aiodag_server.running.output import say, set_up_logging
from aiodag_server.running.reloading import Reloader, Starting, show_progress, stage_again
from aiodag_server.running.roles import Role
from aiodag_server.running.sites import Site, make_site
from aiodag_server.running.supervisor import Supervisor
from aiodag_server.running.targets import Loaded, Target

_ABORT_SECONDS = 1.0
"""A second signal leaves this long for an orderly stop. Actors and front ends do not outlive this process."""


def run_command(target: Target, serving: Serving, listener: socket.socket, workers: int, reloads: bool) -> None:
    signal.signal(signal.SIGHUP, lambda *_: None)  # The import that is about to begin will see the change.
    # No variable here may hold what was loaded, or the first version would never be freed.
    serve = _serve(target, target.load(), serving, listener, workers, reloads)
    target.warn_of_unused_flags()
    set_up_logging(ignored=StreamAborted)  # Its cause has been logged already.
    uvloop.run(serve)


async def _serve(
    target: Target, loaded: Loaded, serving: Serving, listener: socket.socket, workers: int, reloads: bool
) -> None:
    host, port = listener.getsockname()[:2]
    if warning := exposure_warning(host, has_key=serving.settings.api_key is not None):
        say(warning, "WARNING")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"{'https' if serving.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    runner: Supervisor | SiteServer
    if workers > 1:
        runner = Supervisor(target, loaded, serving, listener, workers)
        reloader = Reloader(target, runner.reload, reloads)
    else:
        runner = SiteServer(make_site(loaded, serving.settings, Role()), serving, listener)
        reloader = Reloader(target, functools.partial(_reload_alone, target, runner), reloads)
        runner.listen()
    del loaded
    loop, ready, stopping = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    running = asyncio.create_task(_keep_open(runner, reloader, url, ready, stopping))
    exit_status = 0

    def on_signal(number: int) -> None:
        nonlocal exit_status
        if stopping.is_set():
            exit_status = 128 + number
            if isinstance(runner, SiteServer):
                runner.server.force_exit = True
            running.cancel()
            loop.call_later(_ABORT_SECONDS, os._exit, exit_status)
        elif ready.is_set():
            say("Finishing admitted requests; a second signal stops at once")
        else:
            running.cancel()
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    loop.add_signal_handler(signal.SIGHUP, reloader.request)
    with contextlib.suppress(asyncio.CancelledError):
        await running
    if exit_status:
        sys.exit(exit_status)


async def _reload_alone(target: Target, server: SiteServer, starting: Starting) -> Awaitable[Any]:
    return server.switch(await stage_again(target, server.site, starting))


async def _keep_open(
    runner: Supervisor | SiteServer, reloader: Reloader, url: str, ready: asyncio.Event, stopping: asyncio.Event
) -> None:
    names = dict.fromkeys(name for dag in runner.site.dags for name in dag.plan.all_actors.values())
    say(f"Starting {', '.join(names) or 'the service'}")
    started = time.monotonic()
    progress = asyncio.create_task(show_progress(started))
    try:
        async with runner.running():
            progress.cancel()
            ready.set()
            reloading = asyncio.create_task(reloader.run())
            try:
                await asyncio.sleep(0)  # The files are watched before anyone is told to go ahead.
                _say_ready(runner.site, url, time.monotonic() - started)
                await stopping.wait()
            finally:
                reloading.cancel()
                await asyncio.wait([reloading])
    finally:
        progress.cancel()


def _say_ready(site: Site, url: str, seconds: float) -> None:
    if site.graphs:
        say(f"Ready after {seconds:.1f} s at {url} (the console; the API is at /docs). Try:")
        say(textwrap.indent("\n".join(_curl(each, url) for each in site.graphs), "  "))
    else:
        say(f"Ready after {seconds:.1f} s at {url} (your app). Try:")
        say(f"  curl {url}/")


def _curl(served: ServedGraph, url: str) -> str:
    example = examples.request(served.arguments.body_schema(), served.arguments.query_schemas())
    body, query = (json.dumps(example["body"]), examples.query_string(example)) if example else ("@body.json", "")
    target = shlex.quote(f"{url}/graphs/{served.name}{query}")
    key = "" if served.tracker.settings.api_key is None else ' -H "Authorization: Bearer $AIODAG_API_KEY"'
    files = [
        name for name, schema in served.arguments.schemas.items() if takes_audio(schema) and name in served.keywords
    ]
    data = f"-F {files[0]}=@speech.wav" if files else f"-d {shlex.quote(body)}"
    return f"curl {'-N ' if served.dag.plan.streams else ''}{target}{key} {data}"
