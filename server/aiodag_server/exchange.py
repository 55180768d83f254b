"""One HTTP request while it is served: its headers, its body, its deadline and its client's presence."""

from __future__ import annotations

import asyncio
import math
import zlib

from starlette.types import Receive, Scope

from aiodag_server import formats
from aiodag_server.problems import Disconnected, Problem

_WATCH_AFTER_SECONDS = 0.01
"""Watching costs a task, which a request that is answered sooner does not need."""


class Exchange:
    """Inside `with exchange:`, a disconnect or the deadline cancels what is awaited and raises a Problem."""

    _timeout: float | None = None
    _deadline: float | None = None
    _watcher: asyncio.Task[None] | None = None
    _interruption: Problem | None = None

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.content_type = self.headers.get(b"content-type", b"")
        self.reply_format = formats.reply_format(self.headers.get(b"accept", b""), self.content_type)
        self._receive = receive
        self._loop = asyncio.get_running_loop()

    def set_deadline(self, longest: float | None) -> None:
        """Take the shorter of `longest` and the Request-Timeout header."""
        if (header := self.headers.get(b"request-timeout")) is not None:
            try:
                asked = float(header)
            except ValueError:
                asked = math.nan
            if not 0 < asked < math.inf:
                raise Problem(400, f"Request-Timeout must be a number of seconds above 0, not {header[:40]!r}")
            self.shorten_deadline(asked)
        if longest is not None:
            self.shorten_deadline(longest)

    def shorten_deadline(self, seconds: float) -> None:
        if self._timeout is None or seconds < self._timeout:
            self._timeout = seconds
            self._deadline = self._loop.time() + seconds

    async def read_body(self, limit: int, received: bytes | None = None) -> bytes:
        """`received` is the body, if something else has read it already. `limit` holds before and after inflating."""
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise Problem(415, f"a body with Content-Encoding {encoding.decode('latin-1')!r} cannot be read")
        body = await self._receive_body(limit) if received is None else received
        return body if encoding == b"identity" else await asyncio.to_thread(_inflate, body, limit)

    async def _receive_body(self, limit: int) -> bytes:
        chunks, size = [], 0
        announced = int(self.headers.get(b"content-length", 0))
        while size <= limit >= announced:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Disconnected
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if size <= limit and not message.get("more_body"):
                return b"".join(chunks)
        raise Problem(413, f"the body is larger than the limit of {limit} bytes")

    def __enter__(self) -> None:
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._task = task
        delay = _WATCH_AFTER_SECONDS
        if self._deadline is not None:
            delay = min(delay, self._deadline - self._loop.time())
        self._timer = self._loop.call_later(delay, self._start_watching)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        if self._watcher is not None:
            self._watcher.cancel()
            interruption, self._interruption, self._watcher = self._interruption, None, None
            if interruption is not None and not self._task.uncancel() and error_type is asyncio.CancelledError:
                raise interruption from None
        if error_type is asyncio.CancelledError and not self._task.cancelling():
            raise Problem(503, "the request was cancelled, because its graph is stopping") from None

    def _start_watching(self) -> None:
        self._watcher = self._loop.create_task(self._watch())

    async def _watch(self) -> None:
        try:
            async with asyncio.timeout_at(self._deadline):
                while (await self._receive())["type"] != "http.disconnect":
                    pass
            interruption: Problem = Disconnected()
        except TimeoutError:
            interruption = Problem(504, f"the request did not end within {self._timeout:g} s")
        # Middleware can swallow this task's cancellation.
        if self._watcher is asyncio.current_task():
            self._interruption = interruption
            self._task.cancel()


def _inflate(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either header.
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Problem(400, f"the body is not the gzip or deflate that its Content-Encoding says: {error}") from None
    if len(inflated) > limit:
        raise Problem(413, f"once inflated, the body is larger than the limit of {limit} bytes")
    if not inflater.eof or inflater.unused_data:
        raise Problem(400, "the compressed body is cut short, or goes on after its end")
    return inflated
