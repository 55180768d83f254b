"""Opens and closes the graphs that one app serves."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiodag
from aiodag import hosting, mistakes
from aiodag_server.http import front_ends
from aiodag_server.http.access import Guard
from aiodag_server.http.front_ends import ServiceMetrics
from aiodag_server.http.inflight import InflightTracker
from aiodag_server.http.problems import Problem
from aiodag_server.http.served import ServedGraph
from aiodag_server.settings import Settings


class Service:
    def __init__(self, graphs: Any, settings: Settings, aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` gives graphs further names, as OpenAI models."""
        self.aliases = aliases or {}
        self.settings = settings
        self.guard = Guard(settings.api_key, settings.admin_key)
        self.tracker = InflightTracker(settings)
        self.graphs = {name: self.make_served(name, each) for name, each in self.checked(graphs).items()}

    @staticmethod
    def checked(graphs: Any) -> Mapping[str, Any]:
        if not isinstance(graphs, Mapping):
            graphs = {aiodag.plan(graphs).name: graphs}
        if not graphs:
            raise aiodag.GraphError("there is nothing to serve: the dict of graphs is empty")
        return graphs  # type: ignore[no-any-return]

    def make_served(self, name: Any, thing: Any) -> ServedGraph:
        settings = self.settings
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
            raise aiodag.GraphError(
                f"a served name is part of a URL, so it is letters, digits, _ . and -; not {name!r}"
            )
        dag = thing if isinstance(thing, aiodag.Dag) else aiodag.compile(thing, max_inflight=settings.max_inflight)
        if not dag.is_open:
            options = dag.options
            dag.options = dataclasses.replace(
                options,
                launcher=settings.launcher if options.launcher == "auto" else options.launcher,
                max_queued=settings.max_queued if options.max_queued is None else options.max_queued,
                retries=options.retries if options.retries or options.ordered else settings.retries,
                call_timeout=settings.call_timeout if options.call_timeout is None else options.call_timeout,
            )
        return ServedGraph(name, dag, self.tracker)

    def find(self, name: str) -> ServedGraph:
        if name not in self.graphs:
            close = mistakes.guess(name, self.graphs)
            raise Problem(404, f"there is no graph named {name!r}{close}; these are served: {', '.join(self.graphs)}")
        return self.graphs[name]

    async def stats(self) -> dict[str, hosting.Stats]:
        return {name: await hosting.current_stats(each.dag) for name, each in self.graphs.items()}

    async def gather_metrics(self, with_families: bool = False) -> ServiceMetrics:
        """Give the metrics of the whole service. Prometheus families are listed only if it has several front ends."""
        own = {name: each.metrics for name, each in self.graphs.items() if each.metrics is not None}
        if front_ends.others is None or not own:
            return ServiceMetrics(own, [])
        whole = await front_ends.others.gather(with_families)
        return whole._replace(requests={name: whole.requests.get(name, each) for name, each in own.items()})

    async def describe(self, graphs: list[ServedGraph]) -> list[dict[str, Any]]:
        requests = (await self.gather_metrics()).requests
        return [each.describe(await hosting.current_stats(each.dag), requests.get(each.name)) for each in graphs]

    async def check_alive(self) -> None:
        """Fail if a graph is lost, because only a restart of the server brings it back."""
        if not self.tracker.draining:
            self._fail_for("lost for good", [name for name, each in (await self.stats()).items() if each.lost])

    async def check_ready(self) -> None:
        self.tracker.check_open()
        self._fail_for("not ready", [name for name, each in (await self.stats()).items() if not each.ready])

    def _fail_for(self, state: str, names: list[str]) -> None:
        if names:
            # Anyone may ask, and names are for those who have the key.
            raise Problem(503, f"{state}: {', '.join(names)}" if self.settings.api_key is None else state)

    def _inherit_metrics(self) -> None:
        for name, served in self.graphs.items():
            served.metrics = served.metrics and front_ends.inherited_metrics.pop(name, served.metrics)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the graphs that are not open yet, and afterwards drain the service and close those."""
        # The graphs open in their order, because that decides which GPUs their actors get.
        own = dict.fromkeys(served.dag for served in self.graphs.values() if not served.dag.is_open)
        opening = [asyncio.ensure_future(dag) for dag in own]
        borrowed = {served.dag for served in self.graphs.values()} - own.keys()
        grace = 0.0
        self.tracker.accept_requests()
        self._inherit_metrics()
        front_ends.services.add(self)
        self.tracker.loop = asyncio.get_running_loop()
        try:
            await asyncio.gather(*opening)
            own, opening = {}, []  # A reload must be able to free these Dags.
            yield
            # The graphs stay open meanwhile, for a body that is still arriving and for a request of several runs.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.settings.drain_timeout) as limit:
                    await self.tracker.drain()
                grace = max(0.0, (limit.when() or 0.0) - asyncio.get_running_loop().time())
        finally:
            self.tracker.loop = None
            for task in opening:
                task.cancel()
            await asyncio.gather(*opening, return_exceptions=True)
            closing = {served.dag for served in self.graphs.values()} - borrowed  # A reload may have replaced some.
            await asyncio.gather(*(dag.close(grace) for dag in closing), return_exceptions=True)
