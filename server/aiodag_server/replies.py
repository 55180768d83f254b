"""Turns a future or a stream into an HTTP response. The status waits for the result or the first item."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter
from typing import Any

from starlette.responses import Response

import aiodag
from aiodag_server import encoding, formats, problems
from aiodag_server.exchange import REQUEST_ID, Exchange
from aiodag_server.offloading import offload
from aiodag_server.problems import Problem, problem_for
from aiodag_server.streaming import LargeReply, StreamReply, close_stream, framed
from aiodag_server.tally import is_usage
from aiodag_server.traffic import SMALL_BODY_BYTES

_NO_ITEM = object()


class Reply(Response):
    """A Response without the header handling that these have no use for."""

    background = None

    def __init__(self, status: int, media_type: str, body: bytes) -> None:
        self.status_code = status
        self.body = body
        self.raw_headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))]


def json_reply(value: Any, status: int = 200) -> Response:
    return Reply(status, formats.JSON, formats.encode_json(value))


async def encoded(exchange: Exchange, value: Any, media_type: str = formats.JSON) -> bytes:
    """A large value is encoded in steps, and counts against the replies' budget while it waits for that."""
    chosen = encoding.of(media_type)
    if not encoding.is_heavy(value, chosen.array_cost):
        return chosen.encode(value)
    exchange.reserve_reply(encoding.size_of(value))
    with exchange:
        return await offload(chosen.encode_in_steps, value)


async def result_reply(exchange: Exchange, value: Any) -> Response:
    return Reply(200, formats.JSON, await encoded(exchange, value))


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
    reply: Any = None
    try:
        exchange.set_deadline()
        reply = await handle(exchange)
        if type(reply) is not StreamReply:
            if len(reply.body) >= SMALL_BODY_BYTES:
                exchange.reserve_reply(len(reply.body))
                reply = LargeReply(exchange, reply)
            exchange.count(None)
    except Exception as error:
        exchange.count(problem := problem_for(error, exchange.scope["path"]))
        reply = error_reply(problem)
        del problem  # Its traceback leads back here, and both would wait for the collector.
    finally:
        if exchange.reply_bytes and not isinstance(reply, LargeReply | StreamReply):
            exchange.count_reply(0)
        exchange.traffic.leave(exchange)
        if token is not None:
            aiodag.request_id.reset(token)
    if token is not None:
        reply.raw_headers.append((REQUEST_ID, (exchange.request_id or "").encode()))
    return reply  # type: ignore[no-any-return]


async def reply_to(exchange: Exchange, outcome: Awaitable[Any] | AsyncIterator[Any]) -> Response:
    """Raises whatever fails before there is a first byte to send."""
    if not isinstance(outcome, asyncio.Future) and isinstance(outcome, AsyncIterator):
        return await stream_reply(exchange, outcome, formats.FRAMINGS[exchange.reply_format])
    with exchange:
        result = await outcome
    if (media_type := exchange.reply_format) in (formats.JSON, formats.MSGPACK):
        return Reply(200, media_type, await encoded(exchange, result, media_type))
    framing = formats.FRAMINGS[media_type]
    return Reply(200, media_type, await _first_item(exchange, framing, result) + framing.end)


async def _first_item(exchange: Exchange, framing: formats.Framing, item: Any) -> bytes:
    exchange.reserve_reply(encoding.size_of(item))
    with exchange:
        return await framed(framing, item)


async def stream_reply(exchange: Exchange, items: AsyncIterator[Any], framing: formats.Framing) -> Response:
    try:
        with exchange:
            first = await anext(items, _NO_ITEM)
        if exchange.tally is not None and is_usage(first):
            framing = dataclasses.replace(framing, item=exchange.tally.timing_first_item(framing.item, exchange.since))
        elif exchange.tally is not None and first is not _NO_ITEM:
            exchange.tally.first_item.add(perf_counter() - exchange.since)
        data = b"" if first is _NO_ITEM else await _first_item(exchange, framing, first)
        return StreamReply(exchange, framing, data, items)
    except BaseException:
        await close_stream(items)
        raise
