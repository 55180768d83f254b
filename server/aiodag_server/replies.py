"""Turns a future or a stream into an HTTP response. The status waits for the result or the first item."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from time import perf_counter
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import aiodag
from aiodag_server import formats, problems
from aiodag_server.exchange import REQUEST_ID, Exchange
from aiodag_server.problems import Disconnected, Problem, problem_for

_NO_ITEM = object()
_SMALL_BYTES = 1024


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


async def answer(
    exchange: Exchange, handle: Callable[[Exchange], Awaitable[Response]], error_reply: Callable[[Problem], Response]
) -> Response:
    """What every protocol does around a request: its name, its deadline, its errors and its count."""
    token = aiodag.request_id.set(exchange.request_id) if REQUEST_ID in exchange.headers else None
    exchange.traffic.enter(exchange)
    try:
        exchange.set_deadline()
        reply = await handle(exchange)
        if type(reply) is not StreamReply:
            exchange.count(None)
    except Exception as error:
        exchange.count(problem := problem_for(error, exchange.scope["path"]))
        reply = error_reply(problem)
        del problem  # Its traceback leads back here, and both would wait for the collector.
    finally:
        exchange.traffic.leave(exchange)
        if token is not None:
            aiodag.request_id.reset(token)
    if token is not None:
        reply.raw_headers.append((REQUEST_ID, (exchange.request_id or "").encode()))
    return reply


async def reply_to(exchange: Exchange, outcome: Awaitable[Any] | AsyncIterator[Any]) -> Response:
    """Raises whatever fails before there is a first byte to send."""
    if not isinstance(outcome, asyncio.Future) and isinstance(outcome, AsyncIterator):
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
        if exchange.tally is not None and first is not _NO_ITEM:
            exchange.tally.first_item.add(perf_counter() - exchange.since)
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
        token = aiodag.request_id.set(self._exchange.request_id or aiodag.request_id.get())
        try:
            await self._send(scope, send)
        finally:
            aiodag.request_id.reset(token)

    async def _send(self, scope: Scope, send: Send) -> None:
        framing = self._framing
        try:
            await self._send_items(send)
            self._exchange.count(None)
            ending = framing.end
        except Exception as error:
            self._exchange.count(problem := problem_for(error, scope["path"]))
            if isinstance(problem, Disconnected):
                return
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
        exchange = self._exchange
        stream = self._rest if isinstance(self._rest, aiodag.Stream) else None
        start = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        exchange.traffic.enter(exchange)
        try:
            with exchange:
                await exchange.send_in_time(send, start)
                self._has_begun = True
                await exchange.send_in_time(send, _part(self._first))
                async for item in self._rest:
                    first = self._framing.item(item)
                    others = stream.read_ready() if stream and len(first) < _SMALL_BYTES else ()
                    await self._send_together(send, first, others)
        finally:
            exchange.traffic.leave(exchange)
            await close_stream(self._rest)

    async def _send_together(self, send: Send, first: bytes, others: Iterable[Any]) -> None:
        """A write ends at a large item, because a long one would look like a stalled reader."""
        parts, encode = [first], self._framing.item
        try:
            for item in others:
                if len(parts[-1]) >= _SMALL_BYTES:
                    joined, parts = b"".join(parts), []
                    await self._exchange.send_in_time(send, _part(joined))
                parts.append(encode(item))
        finally:
            if parts:  # Even if the next item cannot be encoded.
                await self._exchange.send_in_time(send, _part(b"".join(parts)))


def _part(data: bytes) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": True}
