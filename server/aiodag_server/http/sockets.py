"""Serves the WebSocket at `/graphs/{name}`. It carries one request: its inputs, its live items and its results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

import aiodag
from aiodag.client import wire
from aiodag_server.http import access
from aiodag_server.http.context import LARGE_BODY_BYTES, RequestContext
from aiodag_server.http.inflight import SMALL_BODY_BYTES
from aiodag_server.http.live import LiveReader
from aiodag_server.http.messages import is_from_python_client, read_first, read_item
from aiodag_server.http.metrics import is_usage
from aiodag_server.http.offloading import call_user_code, offload
from aiodag_server.http.payloads import formats, images, weights
from aiodag_server.http.problems import Disconnected, Problem
from aiodag_server.http.replies import problem_reply
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.service import Service
from aiodag_server.http.streaming import framed

EXTENSION = "aiodag.connection"
"""Under `aiodag serve`, the scope has the connection under this name. It reports a disconnect before ASGI does."""

_SEND_ERRORS = (WebSocketDisconnect, RuntimeError, OSError)
_JSON = dataclasses.replace(
    formats.FRAMINGS[formats.LINES],
    item=lambda item: formats.encode_json({"item": item}),
    end=formats.encode_json({"end": True}),
    error=lambda problem: formats.encode_json({"error": problem.body}),
)


def endpoint(service: Service) -> Callable[[WebSocket, str], Awaitable[None]]:
    async def run_over_socket(websocket: WebSocket, name: str) -> None:
        """Runs the graph once, and feeds its live input with the socket's messages."""
        try:
            if not service.guard.admits(websocket.scope):
                raise access.missing_key()
            access.check_origin(websocket.scope, service.settings.cors_origins)
            served = service.find(name)
        except Problem as problem:
            await access.refuse_socket(websocket.scope, websocket.send, problem_reply(problem))
            return
        with contextlib.suppress(*_SEND_ERRORS):  # The client has left.
            await websocket.accept(
                access.SUBPROTOCOL if access.SUBPROTOCOL in websocket.scope["subprotocols"] else None
            )
            await _SocketRequest(websocket, served).run()

    return run_over_socket


async def _compute(is_slow: bool, hold: Callable[[int], None], function: Callable[..., Any], *args: Any) -> Any:
    return await offload(images.within_budget, hold, function, *args) if is_slow else call_user_code(function, *args)


class _Messages(LiveReader):
    def __init__(self, context: RequestContext, websocket: WebSocket) -> None:
        super().__init__(context)
        if connection := websocket.scope.get("extensions", {}).get(EXTENSION):
            connection.on_gone, connection.may_grow = self.on_gone, self._may_grow

    def on_message(self, message: Message) -> None:
        if (text := message.get("text")) == "":
            self.end()
        else:
            data = message["bytes"] if text is None else text
            self._check_size(len(data) if text is None or text.isascii() else len(text.encode()))
            self.add(data)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._context.tracker.largest_body):
            raise Problem(413, f"a message is larger than the limit of {limit} bytes")

    def _may_grow(self, size: int) -> bool:
        """This much has arrived of a message that is not complete."""
        try:
            self._check_size(size)
            self._context.hold(size)
        except Problem as problem:
            self.end(problem)
            return False
        return True


class _SocketRequest:
    def __init__(self, websocket: WebSocket, served: ServedGraph) -> None:
        self._websocket = websocket
        self._served = served
        self._context = RequestContext(websocket.scope, websocket.receive, served.tracker, served.metrics)
        self._is_from_python_client = is_from_python_client(self._context)
        self._framing = formats.FRAMINGS[formats.MSGPACK] if self._is_from_python_client else _JSON

    async def run(self) -> None:
        context = self._context
        token = aiodag.request_id.set(context.request_id or aiodag.request_id.get())
        messages = _Messages(context, self._websocket)
        try:
            context.apply_headers()
            # A drain must also wait for the last message.
            await context.tracker.track(context, self._answer(messages))
        except Problem as problem:
            await self._close(self._error(problem))
        finally:
            messages.stop()
            context.count_reply(0)
            aiodag.request_id.reset(token)

    async def _answer(self, messages: _Messages) -> None:
        context = self._context
        try:
            await context.wait(self._serve(messages))
            ending = self._framing.end
            if context.metrics is not None:
                context.metrics.latency.add_since(context.since)
        except Exception as error:
            ending = self._error(error)
        context.drop_deadline()
        await messages.aclose()
        with contextlib.suppress(Problem):
            await context.wait(self._close(ending))

    def _error(self, error: Exception) -> bytes:
        problem = self._context.record_failure(error)
        if self._is_from_python_client:
            return wire.encode({"error": problem.body, "started": problem.started})
        return self._framing.error(problem)

    async def _close(self, ending: bytes) -> None:
        with contextlib.suppress(Disconnected):
            await self._send(ending, is_binary=self._is_from_python_client)
            await self._websocket.close()

    async def _serve(self, messages: _Messages) -> None:
        context, served = self._context, self._served
        try:  # A refusal waits for the first message, or the client could fail to send it and never read why.
            first = await messages.take()
        except StopAsyncIteration:
            raise Problem(
                400, "the first message must be a JSON object of the other inputs, even if that is {}"
            ) from None
        served.check_admission(context)
        arguments = None
        while arguments is not served.arguments:  # An update may come meanwhile.
            arguments = served.arguments
            is_slow = len(first) >= LARGE_BODY_BYTES or arguments.takes_images
            args, kwargs, live = await _compute(is_slow, context.hold, read_first, arguments, context, first, messages)
        del first
        if live is None:
            await messages.aclose()
        else:
            self._arguments, self._live = arguments, live
            messages.convert = functools.partial(self._item, messages)
        served.check_admission(context)
        async with contextlib.aclosing(served.stream(context, args, kwargs)) as items:
            del args, kwargs
            if self._is_from_python_client:  # It reads its iterable only from now on, so that it can retry a refusal.
                await self._send(wire.encode({"accepted": True, "streams": served.dag.plan.streams}), is_binary=True)
            is_timed = context.metrics is None or not served.dag.plan.streams
            async for item in items:
                if not (is_timed or is_usage(item)) and context.metrics is not None:
                    is_timed = True
                    context.metrics.first_item.add_since(context.since)
                await self._send_item(item)
                del item

    async def _item(self, messages: _Messages, data: str | bytes) -> Any:
        rest = self._live, data, messages.count - 1, self._is_from_python_client
        is_slow = len(data) >= LARGE_BODY_BYTES or self._live.name in self._arguments.image_inputs
        return await _compute(is_slow, messages.hold, read_item, self._arguments, *rest)

    async def _send_item(self, item: Any) -> None:
        if self._is_from_python_client:
            await self._send(await framed(self._framing, item), is_binary=True)
        elif isinstance(item, bytes | bytearray | memoryview):
            await self._send(bytes(item), is_binary=True)
        elif weights.is_image(item):
            await self._send(await offload(wire.as_png, item), is_binary=True)
        else:
            await self._send(await framed(self._framing, item), is_binary=False)

    async def _send(self, data: bytes, is_binary: bool) -> None:
        context = self._context
        if len(data) >= SMALL_BODY_BYTES or context.reply_bytes:
            context.count_reply(len(data) if len(data) >= SMALL_BODY_BYTES else 0)
        content = {"bytes": data} if is_binary else {"text": data.decode()}
        try:
            await context.send_in_time(self._websocket.send, {"type": "websocket.send", **content})
        except _SEND_ERRORS:
            raise Disconnected from None
