"""Answers the requests to one graph."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from starlette.responses import Response

import aiodag
from aiodag_server.http.arguments import Arguments
from aiodag_server.http.context import RequestContext
from aiodag_server.http.inflight import InflightTracker
from aiodag_server.http.metrics import RequestMetrics
from aiodag_server.http.offloading import STOP_ITERATION
from aiodag_server.http.payloads import examples, schemas
from aiodag_server.http.payloads.formats import FRAMINGS
from aiodag_server.http.payloads.results import Items, ModelledStream, ResultModel
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import result_reply, stream_reply


class ServedGraph:
    def __init__(self, name: str, dag: aiodag.Dag, tracker: InflightTracker) -> None:
        self.name = name
        self.dag = dag
        self.tracker = tracker
        self.arguments = Arguments(dag.plan, tracker.decoder)
        self.metrics = RequestMetrics() if tracker.settings.metrics else None
        self.result_model = ResultModel.of(dag.plan.result_annotation)
        self._streams: bool = dag.plan.streams

    async def handle(self, context: RequestContext) -> Response:
        """Serve one `POST /graphs/{name}`."""
        if self.tracker.draining or self.dag.is_full:
            self.check_admission()
        body = context.plain_body or await context.read_body()
        if context.held_bytes:
            self._check_queue()  # It may have filled while a large body arrived.
        try:
            if context.is_large and self.arguments.is_slow_to_parse(context, body):
                args, kwargs = await context.compute(self.arguments.parse, context, body)
            else:
                args, kwargs = self.arguments.parse(context, body)
            outcome: Any = self.stream(context, args, kwargs) if self._streams else self.execute(context, args, kwargs)
        except StopIteration as error:
            raise RuntimeError(STOP_ITERATION) from error
        del body, args, kwargs  # The graph has its own copy, and a request that waits should be in memory once.
        if self._streams:
            return await stream_reply(context, outcome, FRAMINGS[context.reply_format])
        return await result_reply(context, await context.wait(outcome), context.reply_format)

    def execute(self, context: RequestContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        """Every protocol starts its requests here or in `stream`."""
        if not self.dag.is_open:
            raise self.not_running()
        future = self.dag.execute(*args, **kwargs)
        if context.held_bytes:
            context.hold_while_running(self.dag, future)
        return future if self.result_model is None else self.result_model.apply_to(future, self._streams)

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
