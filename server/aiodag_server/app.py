"""The three ways in: a whole app, a router for your own app, and `respond` for your own route."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from aiodag_server.exchange import Exchange
from aiodag_server.problems import Problem, problem_for
from aiodag_server.protocols import inference, openai
from aiodag_server.replies import close_stream, problem_reply, reply_to
from aiodag_server.routes import make_router
from aiodag_server.service import Service
from aiodag_server.settings import Settings


class App(FastAPI):
    def __init__(self, service: Service) -> None:
        super().__init__(title="aiodag", version=version("aiodag-serve"))
        self._service = service
        self.include_router(make_router(service))
        self.add_exception_handler(HTTPException, _http_problem)

    def build_middleware_stack(self) -> ASGIApp:
        """Requests to graphs skip the framework, which is most of their cost, unless middleware must see them."""
        framework = super().build_middleware_stack()
        if self.user_middleware:
            return framework
        direct = {f"/graphs/{name}": served for name, served in self._service.graphs.items()}

        async def route(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("method") == "POST" and (served := direct.get(scope["path"])):
                await (await served.answer(scope, receive))(scope, receive, send)
            else:
                await framework(scope, receive, send)

        return route


async def _http_problem(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    shapes = {"/v1/": openai.error_reply, "/v2/": inference.error_reply}
    reply = shapes.get(request.scope["path"][:4], problem_reply)(Problem(error.status_code, str(error.detail)))
    reply.headers.update(error.headers or {})
    return reply


def create_app(graphs: Any, **settings: Any) -> FastAPI:
    """Serve a dict of graphs, flows or compiled ones by name. They open and close with the app's lifespan.

    The settings are `launcher`, `max_inflight`, `max_queued`, `max_body_bytes`, `timeout` and `drain_timeout`.
    """
    return App(Service(graphs, Settings(**settings)))


def router(graphs: Any, **settings: Any) -> APIRouter:
    """The routes and the lifespan of `create_app`, for `app.include_router`."""
    return make_router(Service(graphs, Settings(**settings)))


async def respond(request: Request, outcome: Awaitable[Any] | AsyncIterator[Any]) -> Response:
    """Answer with `dag.execute(...)` or `dag.stream(...)`, with the formats, problems and cancellation of /graphs."""
    exchange = Exchange(request.scope, request.receive)
    try:
        exchange.set_deadline(None)
        return await reply_to(exchange, outcome)
    except Exception as error:
        if isinstance(outcome, asyncio.Future):
            outcome.cancel()
        await close_stream(outcome)
        return problem_reply(problem_for(error, request.scope["path"]))
