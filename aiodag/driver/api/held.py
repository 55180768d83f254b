"""Opens the graphs that an actor holds, in that actor's process. Their requests belong to the calls that make them."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiodag.compiler.plan import Plan
from aiodag.concurrency import all_or_none
from aiodag.driver.api.options import Options
from aiodag.driver.api.versions import Borrowed, MakeDag
from aiodag.driver.controllers.remote import Connection, RemoteController
from aiodag.driver.requests.request import Request
from aiodag.scheduling import inner_group
from aiodag.transport.reactor import Reactor
from aiodag.worker.engine.coroutine_ops import current_call


@contextlib.asynccontextmanager
async def open_held_graphs(
    make_dag: MakeDag, retries: int, plans: Mapping[str, Plan], sock: socket.socket, reactor: Reactor
) -> AsyncIterator[dict[str, Any]]:
    """Gives the open Dags by name. They are open from before the constructor until the actor has stopped."""
    connection, graphs = Connection(sock, reactor), {}
    try:
        await connection.open()
        for name, each in plans.items():
            borrowed = Borrowed(RemoteController(connection, name, has_stats=False))
            graphs[name] = make_dag(each, Options(retries=retries), _adopt_into_call, borrowed)
        await all_or_none(each.__aenter__() for each in graphs.values())
        yield graphs
    finally:
        await asyncio.gather(*(each.close(0) for each in graphs.values()))
        await connection.close()


def _adopt_into_call(request: Request) -> None:
    """Has the request cancelled with the call that makes it. A task that has outlived its call is left alone."""
    if (current := current_call.get()) is None:
        return
    op, run, activity = current
    if activity not in op.tracker.activities:
        return
    request.name, cancel = run.name or run.id, request.cancel
    request.group = inner_group(run.group, run.id, bool(run.inner_requests))
    run.inner_requests += 1

    def on_release(_: Request) -> None:
        run.inner_requests -= 1
        run.cancellers = tuple(each for each in run.cancellers if each is not cancel)

    run.cancellers += (cancel,)
    request.on_release += (on_release,)
