"""One HTTP request while it is served: its headers, its body, its deadline and its client's presence."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal, TypeVar

from starlette.types import Receive, Scope, Send

from aiodag_server.http.inflight import SMALL_BODY_BYTES, WATCH_AFTER_SECONDS, InflightTracker
from aiodag_server.http.metrics import RequestMetrics
from aiodag_server.http.offloading import offload
from aiodag_server.http.payloads import compression, formats
from aiodag_server.http.problems import Disconnected, Problem

REQUEST_ID = b"x-request-id"
_LONGEST_ID = 200
_LARGE_BODY_BYTES = 128 << 10

Result = TypeVar("Result")


class RequestContext:
    """Inside `with context:`, a disconnect or the deadline cancels what is awaited and raises a Problem."""

    held_bytes = 0
    reply_bytes = 0
    running = 0
    """Its requests that actors still hold. They are counted only for a large body."""
    is_large = False
    """Whether its body is too large to be decoded and checked on the loop."""
    metrics: RequestMetrics | None = None
    """That of its graph, once that is known."""
    _task: asyncio.Task[Any]
    _timeout: float | None = None
    _deadline: float | None = None
    _watcher: asyncio.Task[None] | None = None
    _interruption: Problem | None = None
    _awaited: Literal["body", "reader"] | None = None
    _awaited_since: float | None = None
    """Noted by the first sweep that finds it waiting, which spares the others a look at the clock."""

    def __init__(self, scope: Scope, receive: Receive, tracker: InflightTracker, received: bytes | None = None) -> None:
        """`received` is the body, if something else has read it already."""
        self.since = perf_counter()
        self.scope = scope
        self.tracker = tracker
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        if len(self.headers) < len(scope["headers"]):
            self._join_repeated_lists()
        self.content_type = self.headers.get(b"content-type", b"")
        self.reply_format = formats.reply_format(self.headers.get(b"accept", b""), self.content_type)
        self.loop = asyncio.get_running_loop()
        self._receive = receive
        self._received = received

    def _join_repeated_lists(self) -> None:
        for name in self.headers.keys() & (b"accept", b"content-encoding"):
            self.headers[name] = b",".join(value for each, value in self.scope["headers"] if each == name)

    @property
    def request_id(self) -> str | None:
        return self.headers.get(REQUEST_ID, b"")[:_LONGEST_ID].decode("ascii", "backslashreplace") or None

    def count(self, problem: Problem | None) -> None:
        """Once, as it ends."""
        if self.metrics is None:
            return
        if problem is None:
            self.metrics.latency.add(perf_counter() - self.since)
        else:
            self.metrics.add_failure(problem)

    def set_deadline(self) -> None:
        """Take the shorter of the service's timeout and the Request-Timeout header."""
        if (header := self.headers.get(b"request-timeout")) is not None:
            try:
                asked = float(header)
            except ValueError:
                asked = math.nan
            if not 0 < asked < math.inf:
                raise Problem(400, f"Request-Timeout must be a number of seconds above 0, not {header[:40]!r}")
            self.shorten_deadline(asked)
        if (longest := self.tracker.settings.timeout) is not None:
            self.shorten_deadline(longest)

    def shorten_deadline(self, seconds: float) -> None:
        if self._timeout is None or seconds < self._timeout:
            self._timeout = seconds
            self._deadline = self.loop.time() + seconds

    def drop_deadline(self) -> None:
        self._deadline = None

    async def read_body(self) -> bytes:
        """The limits hold before and after inflating."""
        is_compressed = b"content-encoding" in self.headers and compression.is_used(self.headers[b"content-encoding"])
        if (body := self._received) is None:
            body = await self._receive_body()
        else:
            self._hold(len(body))
        if is_compressed:
            body = await compression.inflate(body, lambda size: self._hold(size, "once inflated, "))
        self.is_large = len(body) >= _LARGE_BODY_BYTES
        return body

    async def compute(self, function: Callable[..., Result], *args: Any) -> Result:
        """For work that grows with the body. Not inside `with context:`."""
        if not self.is_large:
            return function(*args)
        with self:
            return await offload(function, *args)

    async def _receive_body(self) -> bytes:
        tracker = self.tracker
        if (announced := int(self.headers.get(b"content-length", 0))) > tracker.largest_body:
            raise self._too_large()
        if announced >= SMALL_BODY_BYTES:
            # Only bytes that arrive are counted, or a few idle connections could fill the budget.
            tracker.check_room(self, announced)
        chunks, size = [], 0
        self._task = asyncio.current_task(self.loop)  # type: ignore[assignment]
        self._awaited = "body"
        try:
            while (message := await self._receive())["type"] != "http.disconnect":
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                if size >= SMALL_BODY_BYTES or size > tracker.largest_body:
                    self._hold(size)
                if not message.get("more_body"):
                    if not size and b"upgrade" in self.headers and (announced or b"transfer-encoding" in self.headers):
                        # Plain uvicorn drops such a body, and a graph whose inputs have defaults would run without it.
                        raise Problem(400, "a request with an Upgrade header loses its body: send it as plain HTTP/1.1")
                    return b"".join(chunks)
            raise Disconnected
        except asyncio.CancelledError:
            if self._interruption is not None and not self._task.uncancel():
                raise self._interruption from None
            raise
        finally:
            self._awaited = self._interruption = None

    def _hold(self, size: int, when: str = "") -> None:
        if size > self.tracker.largest_body:
            raise self._too_large(when)
        self.tracker.hold(self, size)

    def _too_large(self, when: str = "") -> Problem:
        return Problem(413, f"{when}the body is larger than the limit of {self.tracker.largest_body} bytes")

    def reserve_reply(self, size: int) -> None:
        """Count a large reply until its client has taken it. One that is alone may be larger than the budget."""
        if size >= SMALL_BODY_BYTES:
            others, budget = self.tracker.reply_bytes - self.reply_bytes, self.tracker.settings.max_queued_bytes
            if others and others + size > budget:
                detail = f"the replies that wait for their clients have reached the limit of {budget} bytes"
                raise Problem(429, detail, started=True)
            self.count_reply(size)

    def count_reply(self, size: int) -> None:
        self.tracker.reply_bytes += size - self.reply_bytes
        self.reply_bytes = size

    @property
    def waits_for_reader(self) -> bool:
        return self._awaited == "reader"

    async def send_in_time(self, send: Send, message: dict[str, Any]) -> None:
        """For use inside `with context:`, which raises a Problem if the reader stalls."""
        self._awaited, self._awaited_since = "reader", None
        try:
            await send(message)
        finally:
            self._awaited = None

    def check_client(self, now: float) -> None:
        if self._awaited is None:
            return
        settings = self.tracker.settings
        if self._awaited_since is None:
            self._awaited_since = now
        elif self._awaited == "body" and now - self._awaited_since >= settings.body_timeout:
            self._interrupt(Problem(408, f"the body did not arrive within {settings.body_timeout:g} s"))
        elif self._awaited == "reader" and now - self._awaited_since >= settings.stall_timeout:
            self._interrupt(Problem(408, f"the stream was not read for {settings.stall_timeout:g} s", started=True))
        elif self.reply_bytes and self.tracker.reply_bytes - self.reply_bytes > settings.max_queued_bytes:
            # Only a stream's later items can take the replies past their budget.
            limit = settings.max_queued_bytes
            detail = f"the stream was not being read, and unread replies are past their limit of {limit} bytes"
            self._interrupt(Problem(429, detail, started=True))

    def __enter__(self) -> None:
        self._task = asyncio.current_task(self.loop)  # type: ignore[assignment]
        if self._deadline is not None and self._deadline < self.loop.time() + 2 * WATCH_AFTER_SECONDS:
            self.start_watching()
        else:
            self.tracker.watch_soon(self)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.tracker.unwatched.pop(self, None)
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None
        if (interruption := self._interruption) is not None:
            self._interruption = None
            if not self._task.uncancel() and error_type is asyncio.CancelledError:
                raise interruption from None
        if error_type is asyncio.CancelledError and not self._task.cancelling():
            raise Problem(503, "the request was cancelled, because its graph is stopping", started=True) from None

    def start_watching(self) -> None:
        self._watcher = self.loop.create_task(self._watch())

    async def _watch(self) -> None:
        try:
            async with asyncio.timeout_at(self._deadline):
                while (await self._receive())["type"] != "http.disconnect":
                    pass
            interruption: Problem = Disconnected()
        except TimeoutError:
            interruption = Problem(504, f"the request did not end within {self._timeout:g} s", started=True)
        # Middleware can swallow this task's cancellation.
        if self._watcher is asyncio.current_task():
            self._interrupt(interruption)

    def _interrupt(self, problem: Problem) -> None:
        if self._interruption is None:
            self._interruption = problem
            self._task.cancel()
