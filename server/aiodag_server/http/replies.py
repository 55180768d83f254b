"""Turns a future or a stream into an HTTP response. The status waits for the result or the first item."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

import aiodag
from aiodag.client import wire
from aiodag_server.http import problems
from aiodag_server.http.access import ErrorReply
from aiodag_server.http.context import REQUEST_ID, REQUEST_PRIORITY, REQUEST_TIMEOUT, RequestContext
from aiodag_server.http.inflight import SMALL_BODY_BYTES, InflightTracker
from aiodag_server.http.metrics import RequestMetrics, is_usage
from aiodag_server.http.offloading import offload
from aiodag_server.http.payloads import encoding, formats, weights
from aiodag_server.http.payloads.results import ModelledStream
from aiodag_server.http.problems import Problem
from aiodag_server.http.streaming import LargeReply, StreamReply, close_stream, framed

Handler = Callable[[RequestContext], Awaitable[Response]]

_NO_ITEM = object()
_NEVER_FILES = frozenset((dict, list, str, int, float))


class Reply(Response):
    """This Response skips Starlette's handling of headers, which the server's replies do not need."""

    background = None

    def __init__(self, status: int, media_type: str, body: bytes) -> None:
        self.status_code = status
        self.body = body
        self.raw_headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))]


def json_reply(value: Any, status: int = 200) -> Response:
    return Reply(status, formats.JSON, formats.encode_json(value))


def _file_type(context: RequestContext, value: Any, media_type: str) -> str | None:
    """Return the type under which a result is sent as a file, or None if it is to be encoded."""
    wanted, names_a_format = formats.accepted_file(accept := context.headers.get(b"accept", b""))
    if not weights.is_image(value):
        return wanted if isinstance(value, bytes | bytearray | memoryview) else None
    if wanted is not None and not formats.admits_png(accept):
        raise Problem(406, f"{wanted} was asked for, but an image is sent as {formats.PNG}", started=True)
    return (
        formats.PNG
        if wanted or media_type == formats.RAW or (media_type == formats.JSON and not names_a_format)
        else None
    )


async def result_reply(context: RequestContext, value: Any, media_type: str = formats.JSON) -> Response:
    """A large value is encoded in steps, and counts against the replies' budget while it waits for that."""
    if type(value) not in _NEVER_FILES and (file_type := _file_type(context, value, media_type)):
        context.reserve_reply(weights.size_of(value))
        body = await context.wait(offload(wire.as_png, value)) if weights.is_image(value) else bytes(value)
        reply = Reply(200, file_type, body)
        reply.raw_headers.append(formats.NO_SNIFFING)
        return reply
    if (chosen := encoding.BY_MEDIA_TYPE.get(media_type)) is None:  # The client asked for a stream's format.
        framing = formats.FRAMINGS[media_type]
        body = await _first_item(context, framing, value) + framing.end
    elif weights.weight_of(value, encoding.LIGHT, chosen.array_cost) <= encoding.LIGHT:
        body = chosen.encode(value)
    else:
        context.reserve_reply(weights.size_of(value))
        body = await context.wait(offload(chosen.encode_in_steps, value))
    return Reply(200, media_type, body)


def problem_reply(problem: Problem) -> Response:
    reply = Reply(problem.status, problems.MEDIA_TYPE, formats.encode_json(problem.body))
    reply.raw_headers += problem.headers()
    return reply


def endpoint(
    handle: Handler, tracker: InflightTracker, error_reply: ErrorReply, metrics: RequestMetrics | None = None
) -> Callable[[Request], Awaitable[Response]]:
    """Make a FastAPI endpoint that answers each request with `handle`."""

    async def run(request: Request) -> Response:
        # A dependency, such as a signature check, may have read the body already.
        context = RequestContext(request.scope, request.receive, tracker, metrics, getattr(request, "_body", None))
        return await answer(context, handle, error_reply)

    return run


async def answer(context: RequestContext, handle: Handler, error_reply: ErrorReply) -> Response:
    """Run `handle` with what every protocol needs around it: the request's id, timeout, error reply and metrics."""
    token = aiodag.request_id.set(context.request_id) if REQUEST_ID in context.headers else None
    reply: Any = None
    try:
        if REQUEST_TIMEOUT in context.headers or REQUEST_PRIORITY in context.headers:
            context.apply_headers()
        reply = await context.tracker.track(context, handle(context))
        if type(reply) is not StreamReply:  # A stream is counted when it ends.
            if len(reply.body) >= SMALL_BODY_BYTES:
                context.reserve_reply(len(reply.body))
                reply = LargeReply(context, reply)
            if context.metrics is not None:
                context.metrics.latency.add_since(context.since)
    except Exception as error:
        reply = error_reply(context.record_failure(error))
    finally:
        if context.reply_bytes and not isinstance(reply, LargeReply | StreamReply):
            context.count_reply(0)
        if token is not None:
            aiodag.request_id.reset(token)
    if token is not None:
        reply.raw_headers.append((REQUEST_ID, (context.request_id or "").encode()))
    return reply  # type: ignore[no-any-return]


async def _first_item(context: RequestContext, framing: formats.Framing, item: Any) -> bytes:
    context.reserve_reply(weights.size_of(item))
    return await context.wait(framed(framing, item))


async def stream_reply(context: RequestContext, items: AsyncIterator[Any], framing: formats.Framing) -> Response:
    """Wait for the first item, so that a failure before it is raised here and can still set the status."""
    try:
        first = await context.wait(anext(items, _NO_ITEM))
        if isinstance(items, ModelledStream):
            items = items.after_first_item()
        if isinstance(first, bytes | bytearray | memoryview) and (
            file_type := _file_type(context, first, formats.JSON)
        ):
            framing = formats.file_framing(file_type)
        if context.metrics is not None and is_usage(first):
            framing = dataclasses.replace(framing, item=context.metrics.timing_first_item(framing.item, context.since))
        elif context.metrics is not None and first is not _NO_ITEM:
            context.metrics.first_item.add_since(context.since)
        data = b"" if first is _NO_ITEM else await _first_item(context, framing, first)
        return StreamReply(context, framing, data, items)
    except BaseException:
        await close_stream(items)
        raise
