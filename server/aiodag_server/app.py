"""Offers three ways to serve graphs: a whole app, a router for your own app, and `respond` for your own route."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Awaitable
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request, Response
from opentelemetry import metrics, trace
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from aiodag import mistakes
from aiodag.client import wire
from aiodag_server.console import middleware as console_middleware
from aiodag_server.http import docs
from aiodag_server.http.access import ErrorReply, route_path
from aiodag_server.http.context import RequestContext
from aiodag_server.http.inflight import InflightTracker
from aiodag_server.http.payloads.formats import FRAMINGS
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import Reply, answer, problem_reply, result_reply, stream_reply
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.server.shortcuts import send_success, take_body
from aiodag_server.http.service import Service
from aiodag_server.http.streaming import close_stream
from aiodag_server.protocols.inference import routes as inference
from aiodag_server.protocols.openai import routes as openai
from aiodag_server.routes import make_router
from aiodag_server.settings import Settings

_tracker_of: weakref.WeakKeyDictionary[Any, InflightTracker] = weakref.WeakKeyDictionary()
"""`respond` keeps one tracker for each app, so that all of an app's replies share one budget."""
_settings = mistakes.naming_keywords(Settings)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_ERROR_REPLIES = {"v1": openai.error_reply, "v2": inference.error_reply}
_API_MODULES = ("opentelemetry.trace", "opentelemetry.metrics")
"""The providers that stand in while no SDK is set up come from these modules."""
_EXPOSED_HEADERS = (
    "retry-after",
    "x-request-id",
    wire.RETRY_HEADER,
    wire.STREAM_HEADER,
    "inference-header-content-length",
)


class App(FastAPI):
    def __init__(self, service: Service) -> None:
        super().__init__(title="aiodag", version=version("aiodag-serve"), docs_url=None, redoc_url=None)
        self.router.redirect_slashes = False
        docs.add_routes(self)
        self._service = service
        self._described: list[Any] = []
        self._restricts_access = service.settings.api_key is not None or bool(service.settings.cors_origins)
        self.include_router(make_router(service))
        self.add_exception_handler(HTTPException, self._http_problem)
        if service.settings.api_key is not None:
            # Added first, it is the innermost, so a CORS middleware of the user's can answer preflights.
            self.add_middleware(service.guard.middleware, _error_reply_for)
        self.add_middleware(console_middleware, self._has_route)
        self._own_middleware = list(self.user_middleware)

    def _has_route(self, scope: Scope) -> bool:
        return any(route.matches(dict(scope))[0] is Match.FULL for route in self.routes)

    async def _http_problem(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        scope, headers = request.scope, dict(error.headers or {})
        if error.status_code == 405:  # Starlette lists only the methods of the first route with this path.
            headers["Allow"] = ", ".join(each for each in _METHODS if self._has_route({**scope, "method": each}))
        elif error.status_code == 404 and not self._has_route(scope) and (location := self._other_spelling(scope)):
            return Response(status_code=307, headers={"location": location})
        reply = _error_reply_for(scope)(Problem(error.status_code, str(error.detail)))
        reply.headers.update(headers)
        return reply

    def _other_spelling(self, scope: Scope) -> str | None:
        """Return the path with a final slash removed or added, if that has a route.

        The result is relative, so it keeps a proxy's prefix and scheme.
        """
        path = scope["path"]
        other = path.rstrip("/") if path.endswith("/") else f"{path}/"
        if not other or all(each.matches({**scope, "path": other})[0] is Match.NONE for each in self.routes):
            return None
        name = quote(path.rstrip("/").rpartition("/")[2])
        location = "../" * (len(path) - len(other)) + name if path.endswith("/") else f"./{name}/"
        return location + (f"?{query.decode('latin-1')}" if (query := scope["query_string"]) else "")

    def build_middleware_stack(self) -> ASGIApp:
        stack = super().build_middleware_stack()
        if origins := self._service.settings.cors_origins:
            return CORSMiddleware(
                stack, origins, allow_methods=("GET", "POST"), allow_headers=("*",), expose_headers=_EXPOSED_HEADERS
            )
        return stack

    def openapi(self) -> dict[str, Any]:
        """An update may have changed the graphs' inputs since the last time."""
        if self._described != (described := [each.interface for each in self._service.graphs.values()]):
            self._described, self.openapi_schema = described, None
        return super().openapi()

    @functools.cached_property
    def _direct_routes(self) -> dict[str, ServedGraph]:
        """Requests to graphs skip the framework, which is most of their cost, unless something there must see them."""
        providers = (trace.get_tracer_provider(), metrics.get_meter_provider())
        has_sdk = not all(type(each).__module__.startswith(_API_MODULES) for each in providers)
        if has_sdk or self.user_middleware != self._own_middleware:
            return {}
        return {f"/graphs/{name}": served for name, served in self._service.graphs.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        served = self._direct_routes.get(scope["path"]) if scope.get("method") == "POST" else None
        if served is None or (self._restricts_access and self._needs_middleware(scope)):
            await super().__call__(scope, receive, send)
        else:
            context = RequestContext(scope, receive, served.tracker, served.metrics, take_body(receive))
            reply = await answer(context, served.handle, problem_reply)
            is_plain = type(reply) is Reply and reply.status_code == 200
            if not (is_plain and send_success(send, reply.raw_headers, reply.body)):
                await reply(scope, receive, send)

    def _needs_middleware(self, scope: Scope) -> bool:
        """The middleware must see a request that CORS applies to, and one that lacks the API key."""
        service = self._service
        if service.settings.cors_origins and any(name == b"origin" for name, _ in scope["headers"]):
            return True
        return not service.guard.admits(scope)


def _error_reply_for(scope: Scope) -> ErrorReply:
    if (path := route_path(scope)) == "/v2/rerank":
        return openai.error_reply
    return _ERROR_REPLIES.get(path[1:].partition("/")[0], problem_reply)


def create_app(graphs: Any, **settings: Any) -> FastAPI:
    """Gives a FastAPI app with all the routes of `aiodag serve`. Its graphs open and close with its lifespan.

    The console is at `/` and at `/console`. If you add a `GET /` route, yours takes the root. The app can be mounted
    under any prefix.

    Unless you add middleware or set up OpenTelemetry, `POST /graphs/{name}` skips FastAPI's router. That saves most of
    a small request's cost.

    Args:
        graphs: This is a dict by name. Each value is a graph, a flow, or an `aiodag.compile(...)` that is not open.
        **settings: These are listed under `Settings`.

    Raises:
        ValueError: A setting is out of its range.
        GraphError: A graph cannot work.
    """
    return App(Service(graphs, _settings(**settings)))


def router(graphs: Any, **settings: Any) -> APIRouter:
    """Gives the routes and the lifespan of `create_app`, for `app.include_router`. The console is left out.

    An API key guards only these routes. For CORS, add Starlette's `CORSMiddleware` to your app.

    Args:
        graphs: This is a dict by name, as for `create_app`.
        **settings: These are listed under `Settings`. `cors_origins` is refused.
    """
    if settings.get("cors_origins"):
        raise ValueError("a router cannot answer CORS preflights: add Starlette's CORSMiddleware to your app")
    return make_router(Service(graphs, _settings(**settings)))


async def respond(request: Request, outcome: Awaitable[Any] | AsyncIterator[Any]) -> Response:
    """Answers a route of your own with a graph's result or stream.

    The reply has the formats and the errors of `POST /graphs/{name}`, and a client that disconnects cancels its
    request. The result is sent whole, so fields that a return annotation leaves out are not removed.

    Args:
        request: This is the route's `fastapi.Request`.
        outcome: This is what `dag.execute(...)` or `dag.stream(...)` gives.
    """
    if (app := request.scope.get("app", respond)) not in _tracker_of:
        _tracker_of[app] = InflightTracker(getattr(getattr(app, "state", None), "aiodag_settings", Settings()))
    context = RequestContext(request.scope, request.receive, _tracker_of[app])
    reply = await answer(context, lambda _: _reply_with(context, outcome), problem_reply)
    if reply.status_code != 200:
        if isinstance(outcome, asyncio.Future):
            outcome.cancel()
        await close_stream(outcome)
    return reply


async def _reply_with(context: RequestContext, outcome: Awaitable[Any] | AsyncIterator[Any]) -> Response:
    if not isinstance(outcome, asyncio.Future) and isinstance(outcome, AsyncIterator):
        return await stream_reply(context, outcome, FRAMINGS[context.reply_format])
    return await result_reply(context, await context.wait(outcome), context.reply_format)
