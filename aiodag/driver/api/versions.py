"""A version is one open graph or flow. A Dag has several while an update is under way."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from aiodag.compiler import spreading
from aiodag.compiler.plan import FlowPlan, GraphPlan, Plan
from aiodag.concurrency import all_or_none
from aiodag.driver.api.options import Options
from aiodag.driver.controllers.base import Controller
from aiodag.driver.controllers.local import LocalController
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.flows import FlowClient
from aiodag.driver.requests.graph_client import GraphClient
from aiodag.driver.requests.limits import Others, SharedLimits
from aiodag.driver.requests.request import Request
from aiodag.errors import ClosedError

logger = logging.getLogger("aiodag")

_CLEAN_UP_SECONDS = 2.0
"""Cancelled flows may take this long to end before their graphs stop."""
_NOTICE_SECONDS = 10.0


@dataclass(frozen=True)
class Borrowed:
    """A Dag with this starts no actors. It is a graph inside a flow or an actor, or it is in a front end."""

    controller: Controller
    prefix: str | None = None
    """It is set if the controller is that of a flow."""
    version: int = 1
    others: Others | None = None


OnSubmit = Callable[[Request], None]
MakeDag = Callable[[Plan, Options, OnSubmit, Borrowed], Any]
"""This is the class Dag. A flow's body and an actor are given their graphs as Dags."""


class Version:
    client: BaseClient

    def __init__(self, plan: Plan, number: int, controller: Controller, prefix: str | None = None) -> None:
        """Only a graph inside a flow has a `prefix`. It borrows the flow's controller."""
        self.plan = plan
        self.number = number
        self.controller = controller
        self.prefix = prefix or ""
        self.graphs: dict[str, Any] = {}
        """A flow keeps the Dags of its graphs here."""
        self._resources = contextlib.AsyncExitStack()
        self._closing: asyncio.Task[None] | None = None
        self._is_inner = prefix is not None
        self.own_controller = controller if isinstance(controller, LocalController) and not self._is_inner else None
        """It is None if the version borrows its actors, from a flow or from another process."""
        if not self._is_inner:
            self._resources.push_async_callback(controller.release)

    async def open(self, options: Options, on_submit: OnSubmit | None, make_dag: MakeDag) -> None:
        """`close` must follow, even if this fails."""
        plan, controller = self.plan, self.controller
        limits = {"max_inflight": options.max_inflight, "max_queued": options.max_queued}
        if not self._is_inner:
            await controller.start()
        if isinstance(plan, FlowPlan):
            graphs = self.graphs
            self.client = flow = FlowClient(plan, graphs, controller.endpoint.request_ids, on_submit, **limits)
            inner = Options(options.launcher, retries=options.retries, call_timeout=options.call_timeout)
            for name, each in plan.graphs.items():
                graphs[name] = make_dag(each, inner, flow.adopt, Borrowed(controller, f"{self.prefix}{name}/"))
            self._resources.push_async_callback(lambda: all_or_none(each.close(0) for each in graphs.values()))
            self._resources.push_async_callback(flow.wait_for_tasks)
            self._resources.push_async_callback(flow.wait_until_empty, _CLEAN_UP_SECONDS)
            await all_or_none(each.__aenter__() for each in graphs.values())
        else:
            assert isinstance(plan, GraphPlan)
            self.client = graph = await self._deploy(self.prefix, plan, on_submit, retries=options.retries, **limits)
            for number, each in plan.spread.items():
                prefix = self.prefix + spreading.prefix_of(number)
                graph.context.spread_clients[number] = await self._deploy(prefix, each, None, retries=options.retries)

    async def _deploy(self, prefix: str, plan: GraphPlan, on_submit: OnSubmit | None, **limits: Any) -> GraphClient:
        deployment = await self.controller.deploy(prefix, plan)
        client = GraphClient(deployment, self.controller.endpoint, on_submit, **limits)
        self._resources.push_async_callback(client.close)
        await deployment.open()
        return client

    def clients(self) -> Iterator[BaseClient]:
        """Yields its own client first, and then those of its spread calls and of a flow's graphs."""
        yield self.client
        if isinstance(self.client, GraphClient):
            yield from self.client.context.spread_clients.values()
        for graph in self.graphs.values():
            yield from graph._versions.current.clients()

    async def drain(self, closer: asyncio.Task[Any] | None) -> None:
        """Refuses new requests, and waits for the others."""
        await self.client.drain(closer)
        for graph in self.graphs.values():
            await graph._drain(closer)
        if not self._is_inner:
            await self.controller.drain()

    async def finish(self, deadline: float | None) -> None:
        """Waits for the requests and sequences that have started. What is left at the deadline fails."""
        notice = self.client.loop.call_later(_NOTICE_SECONDS, self._say_what_is_left)
        try:
            async with asyncio.timeout_at(deadline):
                for client in self.clients():
                    await client.wait_until_finished(with_sequences=client is self.client)
                await self.controller.drain()
        except TimeoutError:
            cause = "the graph was updated, and the old version's time to finish has run out"
            for client in self.clients():
                client.table.fail_all(lambda: ClosedError(cause))
                client.table.end_sequences(cause)
                client.perform()
        finally:
            notice.cancel()

    def _say_what_is_left(self) -> None:
        table = self.client.table
        left = f"{len(table.admitted)} requests and {len(table.open_sequences)} open sequences in this process"
        logger.warning("the graph's old version, %d, is still finishing %s. It stops once they end", self.number, left)

    def close(self) -> asyncio.Task[None]:
        """The closing runs in a task, so that no cancellation leaves an actor running."""
        self._closing = self._closing or asyncio.create_task(self._resources.aclose(), name="aiodag closing a graph")
        return self._closing


class Versions:
    """These are the versions of one Dag, from its opening to its close. They share its limits."""

    def __init__(self, first: Version, options: Options, others: Others | None) -> None:
        self.current = first
        self.staged: Version | None = None
        self.retiring: dict[Version, asyncio.Task[None]] = {}
        self.changing = asyncio.Lock()
        """An update holds it until it has switched or given up."""
        self.updates: set[asyncio.Task[Any]] = set()
        self._background: set[asyncio.Task[Any]] = set()
        self._limits = SharedLimits(options.max_inflight or sys.maxsize, others)
        self.share_limits_if_needed()

    @property
    def serving(self) -> list[Version]:
        return [*self.retiring, self.current]

    def share_limits(self, version: Version) -> None:
        version.client.table.share_limits(self._limits)

    def share_limits_if_needed(self) -> None:
        """A table that is alone keeps its limits itself, which is quicker than sharing them."""
        table = self.current.client.table
        is_shared = self.retiring or table.is_paused or self._limits.others is not None
        table.share_limits(self._limits if is_shared else None)
        self.current.client.perform()

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs the work in a task, which `close` waits for."""
        self._background.add(task := asyncio.create_task(work, name="aiodag updating a graph"))
        task.add_done_callback(self._background.discard)
        return task

    def retire(self, old: Version, deadline: float | None) -> asyncio.Task[None]:
        task = self.retiring[old] = self.in_background(self._retire(old, deadline))
        return task

    async def _retire(self, old: Version, deadline: float | None) -> None:
        try:
            await old.finish(deadline)
            if old.own_controller:
                await old.own_controller.refresh()
        finally:
            old.client.abort(cancel=False)
            old.client.table.share_limits(None)
            await asyncio.wait([old.close()])
            del self.retiring[old]
            self.share_limits_if_needed()

    async def drain(self, closer: asyncio.Task[Any] | None) -> None:
        for version in self.serving:
            version.client.table.close()
        drained: set[Version] = set()
        while left := [each for each in self.serving if each not in drained]:  # An update may add one meanwhile.
            await left[0].drain(closer)
            drained.add(left[0])

    def abort(self, *, cancel: bool) -> None:
        for task in self.updates:
            task.cancel()
        for version in self.serving:
            version.client.abort(cancel=cancel)

    async def close(self) -> None:
        """`abort` comes first."""
        while self.updates or self._background or self.staged:
            closing = [each.close() for each in (*self.retiring, *filter(None, [self.staged]))]
            if not self.updates:
                self.staged = None
            await asyncio.wait([*self.updates, *self._background, *closing])
        await self.current.close()
