"""Turns a future or a stream into an HTTP response. The status waits for the result or the first item."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aiodag_server import formats, problems
from aiodag_server.exchange import Exchange
from aiodag_server.problems import Disconnected, Problem, problem_for

_NO_ITEM = object()


class StreamAborted(Exception):
    """Raised to the web server, which then breaks the connection: the only way to mark unframed bytes as cut."""


class Reply(Response):
    """A Response without the header handling that these have no use for."""

    background = None

    def __init__(self, status: int, media_type: str, body: bytes) -> None:
        self.status_code = status
        self.body = body
        self.raw_headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))]


def json_reply(value: Any, status: int = 200) -> Response:
    return Reply(status, formats.JSON, formats.encode_json(value))


def problem_reply(problem: Problem) -> Response:
    reply = Reply(problem.status, problems.MEDIA_TYPE, formats.encode_json(problem.body))
    reply.raw_headers += problem.headers()
    return reply


async def reply_to(exchange: Exchange, outcome: Awaitable[Any] | AsyncIterator[Any]) -> Response:
    """Raises whatever fails before there is a first byte to send."""
    if isinstance(outcome, AsyncIterator):
        return await stream_reply(exchange, outcome, formats.FRAMINGS[exchange.reply_format])
    with exchange:
        result = await outcome
    if encode := formats.VALUE_ENCODERS.get(exchange.reply_format):
        return Reply(200, exchange.reply_format, encode(result))
    framing = formats.FRAMINGS[exchange.reply_format]
    return Reply(200, exchange.reply_format, framing.item(result) + framing.end)


async def stream_reply(exchange: Exchange, items: AsyncIterator[Any], framing: formats.Framing) -> Response:
    try:
        with exchange:
            first = await anext(items, _NO_ITEM)
        return StreamReply(exchange, framing, b"" if first is _NO_ITEM else framing.item(first), items)
    except BaseException:
        await close_stream(items)
        raise


async def close_stream(items: Any) -> None:
    if hasattr(items, "aclose"):
        await items.aclose()


class StreamReply(Response):
    background = None
    _has_begun = False

    def __init__(self, exchange: Exchange, framing: formats.Framing, first: bytes, rest: AsyncIterator[Any]) -> None:
        self.status_code = 200
        self.raw_headers = list(framing.headers)
        self._exchange = exchange
        self._framing = framing
        self._first = first
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        framing = self._framing
        try:
            await self._send_items(send)
            ending = framing.end
        except Disconnected:
            return
        except Exception as error:
            problem = problem_for(error, scope["path"])
            if not self._has_begun:
                raise StreamAborted(problem) from None
            ending = framing.error(problem)
            if framing.aborts:
                await send(_part(ending))
                # Starlette's BaseHTTPMiddleware would end the response cleanly before it passed the exception on.
                # A message that ASGI does not have makes it fail first, and servers refuse it with an error.
                with contextlib.suppress(Exception):
                    await send({"type": "http.response.abort"})
                raise StreamAborted(problem) from None
        await send({"type": "http.response.body", "body": ending})
        if self.background is not None:
            await self.background()

    async def _send_items(self, send: Send) -> None:
        exchange, encode = self._exchange, self._framing.item
        start = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        exchange.traffic.enter(exchange)
        try:
            with exchange:
                await exchange.send_in_time(send, start)
                self._has_begun = True
                await exchange.send_in_time(send, _part(self._first))
                async for item in self._rest:
                    await exchange.send_in_time(send, _part(encode(item)))
        finally:
            exchange.traffic.leave(exchange)
            await close_stream(self._rest)


def _part(data: bytes) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": True}
