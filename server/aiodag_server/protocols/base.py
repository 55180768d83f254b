"""What the protocols' routes have in common."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response

from aiodag_server import formats
from aiodag_server.access import ErrorReply
from aiodag_server.exchange import Exchange
from aiodag_server.problems import Problem
from aiodag_server.replies import answer
from aiodag_server.traffic import Traffic

Body = TypeVar("Body")
Handler = Callable[[Exchange], Awaitable[Response]]


def endpoint(handle: Handler, traffic: Traffic, error_reply: ErrorReply) -> Callable[[Request], Awaitable[Response]]:
    """Gives `handle` the request as an exchange with its deadline, and answers its errors."""

    async def run(request: Request) -> Response:
        # A dependency, such as a signature check, may have read the body already.
        exchange = Exchange(request.scope, request.receive, traffic, getattr(request, "_body", None))
        return await answer(exchange, handle, error_reply)

    return run


def status_of(problem: Problem) -> int:
    """Neither protocol has a 422."""
    return 400 if problem.status == 422 else problem.status


def converted(value: Any, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$.")
        if not path and "missing required field" in message:
            message, path = "it is required", message.split("`")[1]
        raise Problem(400, f"{path.rstrip('`') or 'body'}: {message}"[:1000]) from None


def json_object(exchange: Exchange, body: bytes) -> dict[str, Any]:
    """Without its nulls, which clients send for what is unset."""
    value = exchange.traffic.decoder.decode(body, formats.JSON)
    if not isinstance(value, dict):
        raise Problem(400, f"the body must be a JSON object, not {type(value).__name__}")
    return {key: each for key, each in value.items() if each is not None}
