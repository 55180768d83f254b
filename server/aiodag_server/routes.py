"""Builds a service's routes and their OpenAPI descriptions."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from aiodag_server.http import admin, problems, prometheus, sockets
from aiodag_server.http.fields import json_or_text
from aiodag_server.http.payloads import examples, formats
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import endpoint, json_reply, problem_reply
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.service import Service
from aiodag_server.protocols.inference.routes import Inference
from aiodag_server.protocols.openai.routes import OpenAI

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_PROBLEM: dict[str, Any] = {
    "description": "An RFC 9457 problem",
    "content": {problems.MEDIA_TYPE: {"schema": {"type": "object", "required": ["title", "status", "detail"]}}},
}


def make_router(service: Service) -> APIRouter:
    router = APIRouter(lifespan=lambda _: service.running(), route_class=service.guard.route_class(problem_reply))
    for name, served in service.graphs.items():
        router.add_api_route(
            f"/graphs/{name}",
            endpoint(served.handle, service.tracker, problem_reply, served.metrics),
            methods=["POST"],
            name=name,
            summary=f"Run {name}",
            description="Runs the graph, and answers with its result or its stream.",
            response_class=Response,
            openapi_extra=_Operation(served),
        )

    router.add_api_websocket_route("/graphs/{name}", sockets.endpoint(service))

    @router.get("/graphs", summary="List the graphs")
    async def list_graphs() -> Response:
        """Describes every graph, as `GET /graphs/{name}` does."""
        return json_reply({"graphs": await service.describe(list(service.graphs.values()))})

    # A POST gets here only with a name that is not served.
    @router.post("/graphs/{name}", include_in_schema=False)
    @router.get("/graphs/{name}", summary="One graph's schemas, plan and live metrics", responses={"default": _PROBLEM})
    async def describe_graph(name: str) -> Response:
        """Gives the graph's name, its schemas, its plan and its live metrics."""
        try:
            return json_reply((await service.describe([service.find(name)]))[0])
        except Problem as problem:
            return problem_reply(problem)

    @router.get("/graphs/{name}/timeline", summary="Record a timeline for Perfetto", responses={"default": _PROBLEM})
    async def record_timeline(name: str, request: Request, seconds: str = "2") -> Response:
        """Records what the actors do for `seconds`, which is 2 by default and 60 at most. Perfetto opens the reply."""
        # A recording is not tracked as a request, so it has no deadline, and a drain does not wait for it.
        try:
            if type(number := json_or_text(seconds)) not in (int, float):
                raise Problem(422, f"seconds: it must be a number, not {seconds[:40]!r}")
            if not (served := service.find(name)).dag.is_open:
                raise served.not_running()
            return json_reply(await served.dag.record(number))
        except Exception as error:
            return problem_reply(problems.problem_for(error, request.scope["path"]))

    add_probe = functools.partial(router.add_api_route, methods=["GET"], route_class_override=APIRoute)
    healthz, readyz = _probe(service.check_alive), _probe(service.check_ready)
    for path, probe, summary, description in (
        ("/healthz", healthz, "Liveness", "Answers 200, even while actors are down, until a graph is lost for good."),
        ("/readyz", readyz, "Readiness", "Answers 200 while every graph can take requests, and otherwise 503."),
    ):
        add_probe(path, probe, name=path[1:], summary=summary, description=description, responses={"default": _PROBLEM})
    # Benchmarks of OpenAI servers probe it.
    add_probe("/health", readyz, description="Answers as `/readyz` does.", include_in_schema=False)
    admin.add_route(router, service)
    prometheus.add_route(router, service)
    OpenAI(service).add_routes(router)
    Inference(service).add_routes(router)
    for route in [each for each in router.routes if isinstance(each, APIRoute) and "GET" in (each.methods or ())]:
        router.add_api_route(
            route.path, route.endpoint, methods=["HEAD"], include_in_schema=False, route_class_override=type(route)
        )
    return router


def _probe(check: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[Response]]:
    async def probe() -> Response:
        try:
            await check()
        except Problem as problem:
            return problem_reply(problem)
        return json_reply({"status": "ok"})

    return probe


class _Operation(dict[str, Any]):
    """FastAPI reads it when it writes the OpenAPI document. It then describes the version in service."""

    def __init__(self, served: ServedGraph) -> None:
        super().__init__(served.derive(_operation))
        self._served = served

    def items(self) -> Any:
        return self._served.derive(_operation).items()


def _operation(served: ServedGraph) -> dict[str, Any]:
    arguments = served.arguments
    body, query = arguments.body_schema(), arguments.query_schemas()
    bodies: dict[str, Any] = {formats.JSON: {"schema": body}, formats.MSGPACK: _BINARY}
    parameters = {name: {"name": name, "in": "query", "schema": each} for name, each in query.items()}
    if example := examples.request(body, query):
        bodies[formats.JSON]["example"] = example["body"]
        for name, value in example["query"].items():
            parameters[name]["example"] = value
    if arguments.raw_input is not None:
        bodies[formats.RAW] = _BINARY
    if form := arguments.form_schema():
        bodies[formats.FORM] = {"schema": form}
    result = served.result_schema()
    if served.dag.plan.streams:
        replies = {formats.EVENTS: {}, formats.LINES: {"schema": result}}
    else:
        replies = {formats.JSON: {"schema": result}}
        replies |= {formats.PNG: _BINARY} if "contentMediaType" in result else {}
    return {
        "parameters": list(parameters.values()),
        "requestBody": {"content": bodies},
        "responses": {
            "200": {"description": "The result", "content": {**replies, formats.MSGPACK: _BINARY}},
            "default": _PROBLEM,
        },
    }
