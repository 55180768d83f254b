"""One HTTP request while it is served: its headers, its body, its deadline and its client's presence."""

from __future__ import annotations

import asyncio
import math
import zlib
from time import perf_counter
from typing import Any, Literal

from starlette.types import Receive, Scope, Send

from aiodag_server import formats
from aiodag_server.problems import Disconnected, Problem
from aiodag_server.tally import Tally
from aiodag_server.traffic import SMALL_BODY_BYTES, WATCH_AFTER_SECONDS, Traffic

REQUEST_ID = b"x-request-id"
_LONGEST_ID = 200
_INFLATE_INPUT_BYTES = 64 << 10
_INFLATE_OUTPUT_BYTES = 256 << 10


class Exchange:
    """Inside `with exchange:`, a disconnect or the deadline cancels what is awaited and raises a Problem."""

    held_bytes = 0
    tally: Tally | None = None
    """That of its graph, once that is known."""
    _task: asyncio.Task[Any]
    _timeout: float | None = None
    _deadline: float | None = None
    _watcher: asyncio.Task[None] | None = None
    _interruption: Problem | None = None
    _awaited: Literal["body", "reader"] | None = None
    _awaited_since: float | None = None
    """Noted by the first sweep that finds it waiting, which spares the others a look at the clock."""

    def __init__(self, scope: Scope, receive: Receive, traffic: Traffic, received: bytes | None = None) -> None:
        """`received` is the body, if something else has read it already."""
        self.since = perf_counter()
        self.scope = scope
        self.traffic = traffic
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.content_type = self.headers.get(b"content-type", b"")
        self.reply_format = formats.reply_format(self.headers.get(b"accept", b""), self.content_type)
        self.loop = asyncio.get_running_loop()
        self._receive = receive
        self._received = received

    @property
    def request_id(self) -> str | None:
        return self.headers.get(REQUEST_ID, b"")[:_LONGEST_ID].decode("ascii", "backslashreplace") or None

    def count(self, problem: Problem | None) -> None:
        """Once, as it ends."""
        if self.tally is None:
            return
        if problem is None:
            self.tally.latency.add(perf_counter() - self.since)
        else:
            self.tally.add_failure(problem)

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
        if (longest := self.traffic.settings.timeout) is not None:
            self.shorten_deadline(longest)

    def shorten_deadline(self, seconds: float) -> None:
        if self._timeout is None or seconds < self._timeout:
            self._timeout = seconds
            self._deadline = self.loop.time() + seconds

    async def read_body(self) -> bytes:
        """The limits hold before and after inflating."""
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise Problem(415, f"a body with Content-Encoding {encoding.decode('latin-1')!r} cannot be read")
        if (body := self._received) is None:
            body = await self._receive_body()
        else:
            self._hold(len(body))
        return body if encoding == b"identity" else await self._inflate(body)

    async def _receive_body(self) -> bytes:
        traffic = self.traffic
        if (announced := int(self.headers.get(b"content-length", 0))) > traffic.largest_body:
            raise self._too_large()
        if announced >= SMALL_BODY_BYTES:
            # Only bytes that arrive are counted, or a few idle connections could fill the budget.
            traffic.check_room(self, announced)
        chunks, size = [], 0
        self._task = asyncio.current_task(self.loop)  # type: ignore[assignment]
        self._awaited = "body"
        try:
            while (message := await self._receive())["type"] != "http.disconnect":
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                if size >= SMALL_BODY_BYTES or size > traffic.largest_body:
                    self._hold(size)
                if not message.get("more_body"):
                    if not size and b"upgrade" in self.headers and (announced or b"transfer-encoding" in self.headers):
                        # httptools drops such a body, and a graph whose inputs have defaults would run without it.
                        raise Problem(400, "a request with an Upgrade header loses its body: send it as plain HTTP/1.1")
                    return b"".join(chunks)
            raise Disconnected
        except asyncio.CancelledError:
            if self._interruption is not None and not self._task.uncancel():
                raise self._interruption from None
            raise
        finally:
            self._awaited = self._interruption = None

    async def _inflate(self, body: bytes) -> bytes:
        """In steps, so that each is counted before the next, and other requests get their turn."""
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either header.
        chunks, size, taken = [], 0, 0
        try:
            while not inflater.eof:
                if not (data := inflater.unconsumed_tail):
                    data = body[taken : taken + _INFLATE_INPUT_BYTES]
                    taken += len(data)
                chunks.append(inflater.decompress(data, _INFLATE_OUTPUT_BYTES))
                if not (data or chunks[-1]):
                    break
                size += len(chunks[-1])
                self._hold(size, "once inflated, ")
                await asyncio.sleep(0)
        except zlib.error as error:
            raise Problem(400, f"the body is not the gzip or deflate that its Content-Encoding says: {error}") from None
        if not inflater.eof or inflater.unused_data or taken < len(body):
            raise Problem(400, "the compressed body is cut short, or goes on after its end")
        return b"".join(chunks)

    def _hold(self, size: int, when: str = "") -> None:
        if size > self.traffic.largest_body:
            raise self._too_large(when)
        self.traffic.hold(self, size)

    def _too_large(self, when: str = "") -> Problem:
        return Problem(413, f"{when}the body is larger than the limit of {self.traffic.largest_body} bytes")

    async def send_in_time(self, send: Send, message: dict[str, Any]) -> None:
        """For use inside `with exchange:`, which raises a Problem if the reader stalls."""
        self._awaited, self._awaited_since = "reader", None
        try:
            await send(message)
        finally:
            self._awaited = None

    def check_client(self, now: float) -> None:
        if self._awaited is None:
            return
        settings = self.traffic.settings
        if self._awaited_since is None:
            self._awaited_since = now
        elif self._awaited == "body" and now - self._awaited_since >= settings.body_timeout:
            self._interrupt(Problem(408, f"the body did not arrive within {settings.body_timeout:g} s"))
        elif self._awaited == "reader" and now - self._awaited_since >= settings.stall_timeout:
            self._interrupt(Problem(408, f"the stream was not read for {settings.stall_timeout:g} s", started=True))

    def __enter__(self) -> None:
        self._task = asyncio.current_task(self.loop)  # type: ignore[assignment]
        if self._deadline is not None and self._deadline < self.loop.time() + 2 * WATCH_AFTER_SECONDS:
            self.start_watching()
        else:
            self.traffic.watch_soon(self)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.traffic.unwatched.pop(self, None)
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
