"""Answers the requests to one graph."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from starlette.responses import Response

import aiodag
from aiodag import hosting
from aiodag_server.http.arguments import Arguments
from aiodag_server.http.context import RequestContext
from aiodag_server.http.inflight import InflightTracker
from aiodag_server.http.live import LiveBody, LiveReader
from aiodag_server.http.metrics import RequestMetrics
from aiodag_server.http.offloading import STOP_ITERATION, call_user_code
from aiodag_server.http.payloads import examples, schemas, weights
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.payloads.formats import FRAMINGS
from aiodag_server.http.payloads.results import Items, ModelledStream, ResultModel, modelled_result
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import result_reply, stream_reply

Derived = TypeVar("Derived")


def _no_longer_fits(error: TypeError) -> Problem:
    return Problem(422, f"the graph was updated while the request was read, and it no longer fits: {error}")


def _hold_images(context: RequestContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Decoded, they can take a thousand times the bytes of their body."""
    context.hold(sum([weights.size_of(each) for each in [*args, *kwargs.values()] if not isinstance(each, LiveReader)]))


class Interface:
    """It says how one version of a graph takes its inputs and gives its results."""

    def __init__(self, plan: aiodag.Plan, decoder: Decoder) -> None:
        self.plan = plan
        self.arguments = Arguments(plan, decoder)
        self.result_model = ResultModel.of(plan.result_annotation)
        self.streams: bool = plan.streams
        self.derived: dict[Any, Any] = {}
        """The protocols keep here what they have worked out from it."""


class ServedGraph:
    def __init__(self, name: str, dag: aiodag.Dag, tracker: InflightTracker) -> None:
        self.name = name
        self.dag = dag
        self.tracker = tracker
        self.metrics = RequestMetrics() if tracker.settings.metrics else None
        self.successor: ServedGraph | None = None
        """A reload has replaced the Dag. This takes the requests whose bodies were still arriving."""
        self._interface = Interface(dag.plan, tracker.decoder)

    def interface_of(self, plan: aiodag.Plan) -> Interface:
        return self._interface if plan is self._interface.plan else Interface(plan, self.tracker.decoder)

    @property
    def interface(self) -> Interface:
        """Gives the interface of the version in service."""
        if self.successor is not None:
            self.dag = self.successor.dag
            self.successor = self.successor.successor
            return self.interface
        self._interface = self.interface_of(self.dag.plan)
        return self._interface

    @property
    def arguments(self) -> Arguments:
        return self.interface.arguments

    def derive(self, make: Callable[[ServedGraph], Derived]) -> Derived:
        """Gives what `make` gives for this graph. It is called once for each version."""
        if make not in (derived := self.interface.derived):
            derived[make] = make(self)
        found: Derived = derived[make]
        return found

    async def handle(self, context: RequestContext) -> Response:
        """Serve one `POST /graphs/{name}`."""
        if self.tracker.draining or self.dag.is_full:
            self.check_admission(context)
        if context.plain_body is None and self.arguments.streams_raw_body:  # noqa: SIM102
            if (start := await context.peek_body()) and self.arguments.is_raw(context, start):
                return await self._handle_live_body(context)
        body = context.plain_body or await context.read_body()
        if context.held_bytes:
            self._check_queue(context)  # It may have filled while a large body arrived.
        interface = self._interface
        if interface.plan is not self.dag.plan or self.successor is not None:
            interface = self.interface
        context.is_large = context.is_large or interface.arguments.takes_images
        try:
            if context.is_large and interface.arguments.is_slow_to_parse(context, body):
                args, kwargs = await context.compute(interface.arguments.parse, context, body)
                while interface is not self.interface:  # An update has come meanwhile.
                    interface = self.interface
                    args, kwargs = await context.compute(interface.arguments.parse, context, body)
            else:
                args, kwargs = interface.arguments.parse(context, body)
            streams = interface.streams
            outcome: Any = self.stream(context, args, kwargs) if streams else self.execute(context, args, kwargs)
        except StopIteration as error:
            raise RuntimeError(STOP_ITERATION) from error
        del body, args, kwargs  # The graph has its own copy, and a request that waits should be in memory once.
        if streams:
            return await stream_reply(context, outcome, FRAMINGS[context.reply_format])
        return await result_reply(context, await context.wait(outcome), context.reply_format)

    async def _handle_live_body(self, context: RequestContext) -> Response:
        """The graph reads the body while it arrives."""
        arguments, streams, body = self.arguments, self.interface.streams, LiveBody(context)
        try:
            if not arguments.streams_raw_body:
                raise Problem(422, "the graph was updated while the request was read, and it no longer takes a stream")
            args, kwargs = call_user_code(arguments.around_live, context, ([], {}), arguments.raw_input, body)
            outcome: Any = self.stream(context, args, kwargs) if streams else self.execute(context, args, kwargs)
        except BaseException:
            body.stop()
            raise
        if streams:
            return await stream_reply(context, outcome, FRAMINGS[context.reply_format])
        return await result_reply(context, await context.wait(outcome), context.reply_format)

    def execute(self, context: RequestContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        """Every protocol starts its requests here or in `stream`. A shared helper would cost every request a call."""
        interface = self._interface
        if interface.plan is not self.dag.plan or self.successor is not None:
            interface = self.interface
        if not self.dag.is_open:
            raise self.not_running()
        if interface.arguments.takes_images:
            _hold_images(context, args, kwargs)
        token = None if context.priority is None else aiodag.priority.set(context.priority)
        try:
            future: Any = self.dag.execute(*args, **kwargs)
        except TypeError as error:
            raise _no_longer_fits(error) from None
        finally:
            if token is not None:
                aiodag.priority.reset(token)
        if context.held_bytes:
            context.hold_while_running(self.dag, future)
        if interface.result_model is None and not future.may_move:
            return future  # type: ignore[no-any-return]
        return modelled_result(future, functools.partial(self._model_of, interface))

    def stream(self, context: RequestContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Items:
        interface = self.interface
        if not self.dag.is_open:
            raise self.not_running()
        if interface.arguments.takes_images:
            _hold_images(context, args, kwargs)
        token = None if context.priority is None else aiodag.priority.set(context.priority)
        try:
            stream = self.dag.stream(*args, **kwargs)
        except TypeError as error:
            raise _no_longer_fits(error) from None
        finally:
            if token is not None:
                aiodag.priority.reset(token)
        if context.held_bytes:
            context.hold_while_running(self.dag, stream)
        if interface.result_model is None and not hosting.may_move(stream):
            return stream
        return ModelledStream(stream, functools.partial(self._model_of, interface))

    def _model_of(self, submitted_to: Interface, plan: aiodag.Plan) -> ResultModel | None:
        """A request that waited may have run on a later version."""
        if plan is submitted_to.plan:
            return submitted_to.result_model
        return (self.interface if plan is self.dag.plan else self.interface_of(plan)).result_model

    def admit(self, context: RequestContext) -> None:
        """A protocol calls this when it has found a request's graph. From then on the request is in its metrics."""
        context.metrics = self.metrics
        self.tracker.check_open()
        if not context.may_state_priority:
            self._check_queue(context)

    def check_admission(self, context: RequestContext) -> None:
        """Refuse a request if the server is stopping or the queue is full. That is cheap while its body is unread."""
        self.tracker.check_open()
        self._check_queue(context)

    def admit_at_priority(self, context: RequestContext, priority: Any) -> None:
        """A protocol calls this with the priority that the body states, before it converts the inputs."""
        context.take_priority(priority)
        context.is_large = context.is_large or self.arguments.takes_images
        self._check_queue(context)

    def is_full(self, context: RequestContext) -> bool:
        token = aiodag.priority.set(aiodag.priority.get() if context.priority is None else context.priority)
        is_full = self.dag.is_full
        aiodag.priority.reset(token)
        return is_full

    def _check_queue(self, context: RequestContext) -> None:
        if not self.is_full(context):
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

    def describe(self, stats: Any, metrics: RequestMetrics | None) -> dict[str, Any]:
        """The caller gives `stats` and `metrics`, because they are those of all front ends together."""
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
            "requests": metrics and metrics.describe(),
            "stats": dataclasses.asdict(stats),
        }
