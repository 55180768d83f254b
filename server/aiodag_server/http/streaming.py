"""Sends the replies that take more than one write: streams and large results. Both go as fast as the client reads."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import aiodag
from aiodag_server.http.context import RequestContext
from aiodag_server.http.offloading import offload
from aiodag_server.http.payloads import encoding, formats, weights
from aiodag_server.http.problems import Disconnected, Headers, Problem

KEEP_ALIVE_SECONDS = 15.0
"""Proxies cut a connection that is silent for a minute or so."""
_SMALL_BYTES = 1024
_SMALL_WEIGHT = 1024
"""Items that weigh no more than this in all take about 64 KB at most, and need not be weighed one by one."""
_PIECE_BYTES = 64 << 10
"""Each piece that a client takes counts as progress."""
WINDOW_ITEMS, WINDOW_BYTES = 64, 8 << 20
"""The runtime lets a stream's producer get this far ahead of its slowest reader."""


class StreamAborted(Exception):
    """This is raised to the web server, which then breaks the connection.

    There is no other way to tell a client that unframed bytes were cut short.
    """


async def close_stream(items: Any) -> None:
    if hasattr(items, "aclose"):
        await items.aclose()


def _are_light(items: Sequence[Any]) -> bool:
    try:
        return weights.weight_of(items, _SMALL_WEIGHT, 1) <= _SMALL_WEIGHT
    except Exception:  # The item at fault raises again in its turn, after those before it have been encoded.
        return False


def _is_heavy(framing: formats.Framing, item: Any) -> bool:
    chosen = encoding.BY_MEDIA_TYPE.get(framing.item_format)
    return chosen is not None and encoding.is_heavy(item, chosen.array_cost)


async def framed(framing: formats.Framing, item: Any) -> bytes:
    if not _is_heavy(framing, item):
        return framing.item(item)
    chosen = encoding.BY_MEDIA_TYPE[framing.item_format]
    # An encoder passes a Raw on as it is.
    return await offload(lambda: framing.item(msgspec.Raw(chosen.encode_in_steps(item))))


class _PacedReply(Response):
    background = None

    def __init__(self, context: RequestContext, status: int, headers: Headers) -> None:
        self.status_code = status
        self.raw_headers = headers
        self._context = context

    async def _start(self, send: Send) -> None:
        start = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        await self._context.send_in_time(send, start)

    async def _write_in_pieces(self, send: Send, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            await self._context.send_in_time(send, _part(data[start : start + _PIECE_BYTES]))
            await asyncio.sleep(0)

    async def _end(self, send: Send, data: bytes) -> None:
        await send({"type": "http.response.body", "body": data})
        if self.background is not None:
            await self.background()

    def __del__(self) -> None:
        self._context.count_reply(0)  # Middleware may drop a reply without sending it.


class LargeReply(_PacedReply):
    def __init__(self, context: RequestContext, reply: Response) -> None:
        super().__init__(context, reply.status_code, reply.raw_headers)
        self.body = reply.body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = self._context
        context.drop_deadline()  # The request has ended in time.
        try:
            await context.tracker.track(context, context.wait(self._send_body(send)))
        except Disconnected:
            return
        except Problem as problem:
            await _abort(send, problem)
        finally:
            context.count_reply(0)
        await self._end(send, b"")

    async def _send_body(self, send: Send) -> None:
        await self._start(send)
        await self._write_in_pieces(send, bytes(self.body))


class StreamReply(_PacedReply):
    _has_begun = False
    _is_mid_item = False
    _keep_alive: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def __init__(
        self, context: RequestContext, framing: formats.Framing, first: bytes, rest: AsyncIterator[Any]
    ) -> None:
        super().__init__(context, 200, list(framing.headers))
        self._framing = framing
        self._first = first
        self._rest = rest
        self._written_at = context.loop.time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = aiodag.request_id.set(self._context.request_id or aiodag.request_id.get())
        try:
            await self._send(send)
        finally:
            aiodag.request_id.reset(token)

    async def _send(self, send: Send) -> None:
        context, framing = self._context, self._framing
        try:
            await self._send_and_close(send)
            if context.metrics is not None:
                context.metrics.latency.add_since(context.since)
            ending = framing.end
        except Exception as error:
            problem = context.record_failure(error)
            if isinstance(problem, Disconnected):
                return
            if not self._has_begun:
                raise StreamAborted(problem) from None
            if self._is_mid_item:  # Whatever followed would pass for the rest of the item.
                await _abort(send, problem)
            ending = framing.error(problem)
            if framing.aborts:
                await send(_part(ending))
                await _abort(send, problem)
        await self._end(send, ending)

    async def _send_and_close(self, send: Send) -> None:
        context = self._context
        try:
            await context.tracker.track(context, context.wait(self._send_items(send)))
        finally:
            if self._keep_alive is not None:
                self._keep_alive.cancel()
                self._keep_alive = None
            context.count_reply(0)
            await close_stream(self._rest)

    async def _send_items(self, send: Send) -> None:
        await self._start(send)
        self._has_begun = True
        await self._write(send, self._first)
        self._first = b""
        if self._framing.comment:
            self._keep_alive = self._context.loop.call_later(KEEP_ALIVE_SECONDS, self._keep_open, send)
        stream = self._rest if isinstance(self._rest, aiodag.Stream) else None
        async for item in self._rest:
            first = await framed(self._framing, item)
            del item
            others = stream.read_ready() if stream and len(first) < _SMALL_BYTES else ()
            await self._send_together(send, first, others)

    async def _send_together(self, send: Send, first: bytes, others: Sequence[Any]) -> None:
        """Small items share a write."""
        parts, framing = [first], self._framing
        try:
            if _are_light(others):
                for item in others:  # `map` would take an item's StopIteration for its own end.
                    parts.append(framing.item(item))
                return
            for item in others:
                if len(parts[-1]) >= _SMALL_BYTES:
                    joined, parts = b"".join(parts), []
                    await self._write(send, joined)
                parts.append(await framed(framing, item) if _is_heavy(framing, item) else framing.item(item))
        finally:
            if parts:  # Even if the next item cannot be encoded.
                await self._write(send, b"".join(parts))

    async def _write(self, send: Send, data: bytes) -> None:
        context = self._context
        if len(data) < _SMALL_BYTES:
            await context.send_in_time(send, _part(data))
        else:
            # While this waits for the client, the items behind it pile up. They are taken to be of its size.
            context.count_reply(len(data) + min(WINDOW_ITEMS * len(data), WINDOW_BYTES))
            if len(data) <= _PIECE_BYTES:
                await context.send_in_time(send, _part(data))
            else:
                self._is_mid_item = True
                await self._write_in_pieces(send, data)
                self._is_mid_item = False
            context.count_reply(0)
        self._written_at = context.loop.time()

    def _keep_open(self, send: Send) -> None:
        loop = self._context.loop
        if self._is_mid_item or self._context.waits_for_reader:
            self._written_at = loop.time()
        if (due := self._written_at + KEEP_ALIVE_SECONDS) > loop.time() + 0.01:
            self._keep_alive = loop.call_at(due, self._keep_open, send)
        else:
            self._keep_alive = loop.create_task(self._send_comment(send))

    async def _send_comment(self, send: Send) -> None:
        if not self._is_mid_item:
            with contextlib.suppress(OSError):  # The client has gone, which the stream's own task will find.
                await send(_part(self._framing.comment))
        self._written_at = self._context.loop.time()
        self._keep_open(send)


async def _abort(send: Send, problem: Problem) -> None:
    # Starlette's BaseHTTPMiddleware would end the response cleanly before it passed the exception on.
    # A message that ASGI does not have makes it fail first, and servers refuse it with an error.
    with contextlib.suppress(Exception):
        await send({"type": "http.response.abort"})
    raise StreamAborted(problem) from None


def _part(data: bytes) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": True}
