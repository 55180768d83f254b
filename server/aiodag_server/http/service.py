"""Opens and closes the graphs that one app serves, and answers requests to them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
import time
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

import aiodag
from aiodag_server.http.access import Guard
from aiodag_server.http.arguments import Arguments
from aiodag_server.http.context import RequestContext
from aiodag_server.http.inflight import InflightTracker
from aiodag_server.http.metrics import RequestMetrics
from aiodag_server.http.payloads import examples, schemas
from aiodag_server.http.payloads.formats import FRAMINGS
from aiodag_server.http.payloads.results import Items, ModelledStream, ResultModel
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import result_reply, stream_reply
from aiodag_server.settings import Settings


@dataclass(frozen=True)
class ServedGraph:
    name: str
    dag: aiodag.Dag
    arguments: Arguments
    tracker: InflightTracker
    metrics: RequestMetrics | None
    result_model: ResultModel | None

    async def handle(self, context: RequestContext) -> Response:
        """Serve one `POST /graphs/{name}`."""
        if self.tracker.draining or self.dag.is_full:
            self.check_admission()
        body = await context.read_body()
        if context.held_bytes:
            self._check_queue()  # It may have filled while a large body arrived.
        if context.is_large and self.arguments.is_slow_to_parse(context, body):
            arguments = await context.compute(self.arguments.parse, context, body)
        else:
            arguments = self.arguments.parse(context, body)
        outcome: Any = (self.stream if self.dag.plan.streams else self.execute)(context, *arguments)
        del body, arguments  # The graph has its own copy, and a request that waits should be in memory once.
        if self.dag.plan.streams:
            return await stream_reply(context, outcome, FRAMINGS[context.reply_format])
        return await result_reply(context, await context.wait(outcome), context.reply_format)

    def execute(self, context: RequestContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        """Every protocol starts its requests here or in `stream`."""
        if not self.dag.is_open:
            raise self.not_running()
        future = self.dag.execute(*args, **kwargs)
        if context.held_bytes:
            context.hold_while_running(self.dag, future)
        return future if self.result_model is None else self.result_model.apply_to(future, self.dag.plan.streams)

    def stream(self, context: RequestContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Items:
        if not self.dag.is_open:
            raise self.not_running()
        stream = self.dag.stream(*args, **kwargs)
        if context.held_bytes:
            context.hold_while_running(self.dag, stream)
        return stream if self.result_model is None else ModelledStream(stream, self.result_model)

    def admit(self, context: RequestContext) -> None:
        """A protocol calls this when it has found a request's graph. From then on the request is in its metrics."""
        context.count_in(self.metrics)
        self.check_admission()

    def check_admission(self) -> None:
        """Refuse a request if the server is stopping or the queue is full. That is cheap while its body is unread."""
        self.tracker.check_open()
        self._check_queue()

    def _check_queue(self) -> None:
        if not self.dag.is_full:
            return
        if not self.dag.is_open:
            raise self.not_running()
        options = self.dag.options
        raise Problem(429, f"the queue is full (max_inflight={options.max_inflight}, max_queued={options.max_queued})")

    def not_running(self) -> Problem:
        return Problem(503, f"{self.name} is not running: the server is starting or stopping")

    @property
    def keywords(self) -> set[str]:
        return {each.keyword for each in self.dag.plan.inputs if each.keyword is not None}

    def result_schema(self) -> dict[str, Any]:
        return schemas.json_schema(self.dag.plan.result_annotation, "serialization")

    def describe(self) -> dict[str, Any]:
        plan = self.dag.plan
        body, query = self.arguments.body_schema(), self.arguments.query_schemas()
        return {
            "name": self.name,
            "streams": plan.streams,
            "bare": plan.inputs.bare,
            "input_schema": body,
            "query_schemas": query,
            "example": examples.request(body, query),
            "full_example": examples.request(body, query, full=True),
            "output_schema": self.result_schema(),
            "plan": str(plan),
            "mermaid": plan.mermaid(),
            "diagram": plan.diagram(),
            "clock": time.monotonic(),
            "stopping": self.tracker.draining,
            "requests": self.metrics and self.metrics.describe(),
            "stats": dataclasses.asdict(self.dag.stats()),
        }


class Service:
    def __init__(self, graphs: Any, settings: Settings, aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` gives graphs further names, as OpenAI models."""
        self.aliases = aliases or {}
        if not isinstance(graphs, Mapping):
            graphs = {aiodag.plan(graphs).name: graphs}
        if not graphs:
            raise aiodag.GraphError("there is nothing to serve: the dict of graphs is empty")
        self.settings = settings
        self.guard = Guard(settings.api_key)
        self.tracker = InflightTracker(settings)
        self.graphs = {name: _served(name, each, self.tracker) for name, each in graphs.items()}

    def find(self, name: str) -> ServedGraph:
        if name not in self.graphs:
            raise Problem(404, f"there is no graph named {name!r}; these are served: {', '.join(self.graphs)}")
        return self.graphs[name]

    def check_alive(self) -> None:
        """Only a restart of the server brings back a graph that is lost, so that is what this asks for."""
        if not self.tracker.draining:
            self._fail_for("lost for good", [name for name, each in self.graphs.items() if each.dag.stats().lost])

    def check_ready(self) -> None:
        self.tracker.check_open()
        self._fail_for("not ready", [name for name, each in self.graphs.items() if not each.dag.stats().ready])

    def _fail_for(self, state: str, names: list[str]) -> None:
        if names:
            # Anyone may ask, and names are for those who have the key.
            raise Problem(503, f"{state}: {', '.join(names)}" if self.settings.api_key is None else state)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the graphs that are not open yet, and afterwards drain the service and close those."""
        # In their order, on which it depends which GPUs their actors get.
        own = dict.fromkeys(served.dag for served in self.graphs.values() if not served.dag.is_open)
        opening = [asyncio.ensure_future(dag) for dag in own]
        grace = 0.0
        self.tracker.accept_requests()
        try:
            await asyncio.gather(*opening)
            yield
            # The graphs stay open meanwhile, for a body that is still arriving and for a request of several runs.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.settings.drain_timeout) as limit:
                    await self.tracker.drain()
                grace = max(0.0, (limit.when() or 0.0) - asyncio.get_running_loop().time())
        finally:
            for task in opening:
                task.cancel()
            await asyncio.gather(*opening, return_exceptions=True)
            await asyncio.gather(*(dag.close(grace) for dag in own), return_exceptions=True)


def _served(name: Any, thing: Any, tracker: InflightTracker) -> ServedGraph:
    settings = tracker.settings
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise aiodag.GraphError(f"a served name is part of a URL, so it is letters, digits, _ . and -; not {name!r}")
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
    arguments, metrics = Arguments(dag.plan, tracker.decoder), RequestMetrics() if settings.metrics else None
    return ServedGraph(name, dag, arguments, tracker, metrics, ResultModel.of(dag.plan.result_annotation))
