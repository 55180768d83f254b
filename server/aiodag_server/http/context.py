"""Holds the state of one HTTP request while it is served: its headers, its body, its deadline and its bytes."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, Literal, TypeVar

from starlette.types import Message, Receive, Scope, Send

import aiodag
from aiodag.client import wire
from aiodag.hosting import MOST_PRIORITY
from aiodag_server.http.inflight import SMALL_BODY_BYTES, WATCH_AFTER_SECONDS, InflightTracker
from aiodag_server.http.metrics import RequestMetrics
from aiodag_server.http.offloading import call_user_code, offload
from aiodag_server.http.payloads import compression, formats, images
from aiodag_server.http.problems import Disconnected, Problem, problem_for

REQUEST_ID = b"x-request-id"
REQUEST_TIMEOUT = b"request-timeout"
REQUEST_PRIORITY = wire.PRIORITY_HEADER.encode()
_MOST_READ_FOR_PRIORITY = 1 << 20
"""While the queue is full, a body of up to this size is still read, in case it states a more urgent priority."""
_LONGEST_ID = 200
LARGE_BODY_BYTES = 128 << 10

Result = TypeVar("Result")


def priority_in(header: bytes) -> int:
    if not re.fullmatch(rb"[+-]?[0-9]{1,19}", header.strip()) or abs(int(header)) > MOST_PRIORITY:
        raise Problem(400, f"Request-Priority must be a whole number between -2**63 and 2**63, not {header[:40]!r}")
    return int(header)


class RequestContext:
    """A handler passes whatever may take long to `wait`, so that a disconnect or the deadline can interrupt it."""

    held_bytes = 0
    """The request counts for this many bytes in the budget for bodies."""
    reply_bytes = 0
    """The request counts for this many bytes in the budget for replies."""
    is_large = False
    """This is true if the body is too large to be decoded and checked on the loop, or may hold images."""
    priority: int | None = None
    """The client has asked for this priority, in a header or in the body."""
    _check_silence: Callable[[float], None] | None = None
    _running = 0
    """Actors still hold this many of the request's graph runs. The runs are counted only for a large body."""
    _timeout: float | None = None
    _deadline: float | None = None
    _task: asyncio.Task[Any] | None = None
    """This task is inside `wait`, and an interruption cancels it."""
    _watcher: asyncio.Task[None] | None = None
    _interruption: Problem | None = None
    _awaited: Literal["body", "reader"] | None = None
    """The request is waiting for its client to send the body, or to read the reply."""
    _awaited_since: float | None = None
    """The first sweep that finds the request waiting sets this, so a short wait never reads the clock."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        tracker: InflightTracker,
        metrics: RequestMetrics | None = None,
        received: bytes | None = None,
    ) -> None:
        """`metrics` are those of the graph, if it is known yet. `received` is the body, if it has been read already."""
        self.since = perf_counter()
        self.scope = scope
        self.tracker = tracker
        self.metrics = metrics
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        if len(self.headers) < len(scope["headers"]):
            self._join_repeated_lists()
        self.content_type = self.headers.get(b"content-type", b"")
        self.reply_format = formats.reply_format(self.headers.get(b"accept", b""), self.content_type)
        self.loop = tracker.loop or asyncio.get_running_loop()
        self._receive = receive
        self._received: Message | None = None if received is None else {"type": "http.request", "body": received}
        is_plain = received is not None and len(received) <= tracker.largest_unchecked_body
        self.plain_body = received if is_plain and b"content-encoding" not in self.headers else None
        """This is the body, if it is here already and `read_body` would have nothing to check or to inflate."""
        if tracker.settings.timeout is not None:
            self.shorten_deadline(tracker.settings.timeout)

    def _join_repeated_lists(self) -> None:
        for name in self.headers.keys() & (b"accept", b"content-encoding"):
            self.headers[name] = b",".join(value for each, value in self.scope["headers"] if each == name)

    @property
    def request_id(self) -> str | None:
        return self.headers.get(REQUEST_ID, b"")[:_LONGEST_ID].decode("ascii", "backslashreplace") or None

    def record_failure(self, error: Exception) -> Problem:
        """Count the request as failed, and return the problem that its client is told."""
        problem = problem_for(error, self.scope["path"])
        if self.metrics is not None:
            self.metrics.add_failure(problem)
        return problem

    def apply_headers(self) -> None:
        if REQUEST_PRIORITY in self.headers:
            self.priority = priority_in(self.headers[REQUEST_PRIORITY])
        if REQUEST_TIMEOUT in self.headers:
            self._apply_timeout_header()

    @property
    def may_state_priority(self) -> bool:
        """Say whether its body is worth reading for a priority, although the queue is full."""
        announced = self.headers.get(b"content-length")
        return self.priority is None and announced is not None and int(announced) <= _MOST_READ_FOR_PRIORITY

    def take_priority(self, value: Any) -> None:
        """Use the body's priority unless the header gave one. A value that is no whole number is not a priority."""
        if type(value) is int and self.priority is None:
            self.priority = max(-MOST_PRIORITY, min(value, MOST_PRIORITY))

    def _apply_timeout_header(self) -> None:
        """The Request-Timeout header can shorten the service's timeout, but cannot lengthen it."""
        header = self.headers[REQUEST_TIMEOUT]
        try:
            asked = float(header)
        except ValueError:
            asked = math.nan
        if not 0 < asked < math.inf:
            raise Problem(400, f"Request-Timeout must be a number of seconds above 0, not {header[:40]!r}")
        self.shorten_deadline(asked)

    def shorten_deadline(self, seconds: float) -> None:
        if self._timeout is None or seconds < self._timeout:
            self._timeout = seconds
            self._deadline = self.loop.time() + seconds

    def drop_deadline(self) -> None:
        self._deadline = None

    async def peek_body(self) -> bytes | None:
        """Return the start of the body, which stays to be read. Return None if the rest cannot be taken in pieces."""
        if self._received is not None or compression.is_used(self.headers.get(b"content-encoding", b"")):
            return None
        self.check_size(int(self.headers.get(b"content-length", 0)))
        while self._received is None or (self._received.get("more_body") and not self._received.get("body")):
            self._received = await self.wait(self._receive(), is_body=True)
        return bytes(self._received["body"]) if self._received.get("more_body") else None

    def leave_reading_to(
        self, wait_for_disconnect: Receive, check_silence: Callable[[float], None]
    ) -> tuple[Receive, Message | None]:
        """A live input reads the connection from now on. Return what it reads with, and the message that was peeked."""
        taken = self._receive, self._received
        self._receive, self._received, self._check_silence = wait_for_disconnect, None, check_silence
        return taken

    async def read_body(self) -> bytes:
        """Return the whole body, inflated. The limits on its size hold both before and after inflating."""
        headers, unchecked = self.headers, self.tracker.largest_unchecked_body
        is_compressed = b"content-encoding" in headers and compression.is_used(headers[b"content-encoding"])
        if (announced := int(headers.get(b"content-length", 0))) > unchecked:
            # Only bytes that arrive are counted, or a few idle connections could fill the budget.
            self.check_size(announced)
            self.tracker.check_room(announced)
        chunks, size, has_more = [], 0, True
        while has_more:
            message = self._received or await self.wait(self._receive(), is_body=True)
            self._received = None
            if message["type"] == "http.disconnect":
                raise Disconnected
            chunks.append(message.get("body", b""))
            if (size := size + len(chunks[-1])) > unchecked:
                self._hold_body(size)
            has_more = message.get("more_body", False)
        if not size and b"upgrade" in headers and (announced or b"transfer-encoding" in headers):
            # Plain uvicorn drops such a body, and a graph whose inputs have defaults would run without it.
            raise Problem(400, "a request with an Upgrade header loses its body: send it as plain HTTP/1.1")
        body = b"".join(chunks)
        if is_compressed:
            del chunks, message  # Inflating takes a while, and these are a second copy.
            body = await compression.inflate(body, lambda size: self._hold_body(size, "once inflated, "))
        self.is_large = self.is_large or len(body) >= LARGE_BODY_BYTES
        return body

    async def compute(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call a function whose work grows with the body. If the body is large, the call is offloaded under `wait`."""
        if not self.is_large:
            return call_user_code(function, *args)
        result: Result = await self.wait(offload(images.within_budget, self.hold, function, *args))
        return result

    def check_size(self, size: int, when: str = "") -> None:
        if size > self.tracker.largest_body:
            raise Problem(413, f"{when}the body is larger than the limit of {self.tracker.largest_body} bytes")

    def _hold_body(self, size: int, when: str = "") -> None:
        self.check_size(size, when)
        self.hold(size)

    def hold(self, size: int) -> None:
        """Count the request as `size` bytes in the budget for bodies, or raise a Problem if they do not fit."""
        if size >= SMALL_BODY_BYTES and size > self.held_bytes:
            if size > (budget := self.tracker.settings.max_queued_bytes):
                raise Problem(
                    413, f"decoded, the request takes {size} bytes, which is past the limit of {budget} bytes"
                )
            self.tracker.check_room(size - self.held_bytes)
            self.tracker.add_body_bytes(size - self.held_bytes)
            self.held_bytes = size

    def hold_while_running(self, dag: aiodag.Dag, outcome: Any) -> None:
        """A body stays in memory until the actors have released it, which can be long after its client has left."""

        def on_release() -> None:
            self._running -= 1
            self.release_body()

        self._running += 1
        dag.on_release(outcome, on_release)

    def release_body(self) -> None:
        """Take the body out of the budget, unless the request is still in flight or an actor still holds it."""
        if not self._running and self not in self.tracker:
            self.tracker.add_body_bytes(-self.held_bytes)
            self.held_bytes = 0

    def reserve_reply(self, size: int) -> None:
        """Count a large reply until its client has taken it. A reply that is alone may be larger than the budget."""
        if size >= SMALL_BODY_BYTES:
            others, budget = self.tracker.reply_bytes - self.reply_bytes, self.tracker.settings.max_queued_bytes
            if others and others + size > budget:
                detail = f"the replies that wait for their clients have reached the limit of {budget} bytes"
                raise Problem(429, detail, started=True)
            self.count_reply(size)

    def count_reply(self, size: int) -> None:
        """Count the reply as `size` bytes from now on, whether or not they fit the budget."""
        self.tracker.add_reply_bytes(size - self.reply_bytes)
        self.reply_bytes = size

    @property
    def waits_for_reader(self) -> bool:
        return self._awaited == "reader"

    async def send_in_time(self, send: Send, message: dict[str, Any]) -> None:
        """Send a part of the reply. The caller must be under `wait`, which raises a Problem if the reader stalls."""
        self._awaited, self._awaited_since = "reader", None
        try:
            await send(message)
        finally:
            self._awaited = None

    def check_client(self, now: float) -> None:
        """Interrupt the request if its client is too slow in sending the body or in reading the reply."""
        if self._check_silence is not None:
            self._check_silence(now)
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

    async def wait(self, work: Awaitable[Result], *, is_body: bool = False) -> Result:
        """Await `work`. A disconnect, the deadline or a stalled client cancels it, and a Problem is raised instead.

        Calls must not be nested. With `is_body`, the body's own timeout applies in place of the deadline.
        """
        task = self._task = asyncio.current_task(self.loop)
        assert task is not None
        self._awaited = "body" if is_body else None
        is_due_soon = self._deadline is not None and self._deadline < self.loop.time() + 2 * WATCH_AFTER_SECONDS
        if is_due_soon or self not in self.tracker.recent:
            self.start_watching()
        try:
            return await work
        except asyncio.CancelledError:
            # If something else has cancelled the task too, that cancellation must go on.
            if self._interruption is not None and task.cancelling() <= 1:
                raise self._interruption from None
            if not task.cancelling():
                raise Problem(503, "the request was cancelled, because its graph is stopping", started=True) from None
            raise
        finally:
            if self._watcher is not None:
                self._watcher.cancel()
            if self._interruption is not None:
                task.uncancel()
            self._task = self._watcher = self._interruption = self._awaited = None

    def start_watching(self) -> None:
        """Watch for a disconnect and for the deadline until the current `wait` ends, if there is one."""
        # A watcher reads from the client, so it would take away the parts of a body.
        if self._task is not None and self._watcher is None and self._awaited != "body":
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
        if self._task is not None and self._interruption is None:
            self._interruption = problem
            self._task.cancel()
