"""Turns a future or a stream into an HTTP response. The status waits for the result or the first item."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter
from typing import Any

from starlette.responses import Response

import aiodag
from aiodag_server.http import problems
from aiodag_server.http.context import REQUEST_ID, RequestContext
from aiodag_server.http.inflight import SMALL_BODY_BYTES
from aiodag_server.http.metrics import is_usage
from aiodag_server.http.offloading import offload
from aiodag_server.http.payloads import encoding, formats
from aiodag_server.http.problems import Problem, problem_for
from aiodag_server.http.streaming import LargeReply, StreamReply, close_stream, framed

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


async def encoded(context: RequestContext, value: Any, media_type: str = formats.JSON) -> bytes:
    """A large value is encoded in steps, and counts against the replies' budget while it waits for that."""
    chosen = encoding.of(media_type)
    if not encoding.is_heavy(value, chosen.array_cost):
        return chosen.encode(value)
    context.reserve_reply(encoding.size_of(value))
    with context:
        return await offload(chosen.encode_in_steps, value)


async def result_reply(context: RequestContext, value: Any) -> Response:
    return Reply(200, formats.JSON, await encoded(context, value))


def problem_reply(problem: Problem) -> Response:
    reply = Reply(problem.status, problems.MEDIA_TYPE, formats.encode_json(problem.body))
    reply.raw_headers += problem.headers()
    return reply


async def answer(
    context: RequestContext,
    handle: Callable[[RequestContext], Awaitable[Response]],
    error_reply: Callable[[Problem], Response],
) -> Response:
    """What every protocol does around a request: its name, its deadline, its errors and its count."""
    token = aiodag.request_id.set(context.request_id) if REQUEST_ID in context.headers else None
    context.tracker.enter(context)
    reply: Any = None
    try:
        context.set_deadline()
        reply = await handle(context)
        if type(reply) is not StreamReply:
            if len(reply.body) >= SMALL_BODY_BYTES:
                context.reserve_reply(len(reply.body))
                reply = LargeReply(context, reply)
            context.count(None)
    except Exception as error:
        context.count(problem := problem_for(error, context.scope["path"]))
        reply = error_reply(problem)
        del problem  # Its traceback leads back here, and both would wait for the collector.
    finally:
        if context.reply_bytes and not isinstance(reply, LargeReply | StreamReply):
            context.count_reply(0)
        context.tracker.leave(context)
        if token is not None:
            aiodag.request_id.reset(token)
    if token is not None:
        reply.raw_headers.append((REQUEST_ID, (context.request_id or "").encode()))
    return reply  # type: ignore[no-any-return]


async def reply_to(context: RequestContext, outcome: Awaitable[Any] | AsyncIterator[Any]) -> Response:
    """Raises whatever fails before there is a first byte to send."""
    if not isinstance(outcome, asyncio.Future) and isinstance(outcome, AsyncIterator):
        return await stream_reply(context, outcome, formats.FRAMINGS[context.reply_format])
    with context:
        result = await outcome
    if (media_type := context.reply_format) in (formats.JSON, formats.MSGPACK):
        return Reply(200, media_type, await encoded(context, result, media_type))
    framing = formats.FRAMINGS[media_type]
    return Reply(200, media_type, await _first_item(context, framing, result) + framing.end)


async def _first_item(context: RequestContext, framing: formats.Framing, item: Any) -> bytes:
    context.reserve_reply(encoding.size_of(item))
    with context:
        return await framed(framing, item)


async def stream_reply(context: RequestContext, items: AsyncIterator[Any], framing: formats.Framing) -> Response:
    try:
        with context:
            first = await anext(items, _NO_ITEM)
        if context.metrics is not None and is_usage(first):
            framing = dataclasses.replace(framing, item=context.metrics.timing_first_item(framing.item, context.since))
        elif context.metrics is not None and first is not _NO_ITEM:
            context.metrics.first_item.add(perf_counter() - context.since)
        data = b"" if first is _NO_ITEM else await _first_item(context, framing, first)
        return StreamReply(context, framing, data, items)
    except BaseException:
        await close_stream(items)
        raise
