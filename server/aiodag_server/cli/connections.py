"""uvicorn, with the limits on a connection that no ASGI app can set: the size of headers, and the time to send them."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from aiodag_server.cli.gathering import Gatherer, GatheringTransport
from aiodag_server.problems import Problem
from aiodag_server.replies import problem_reply

MAX_HEADER_BYTES = 64 << 10
_TICKS_PER_SWEEP = 5
"""uvicorn ticks ten times a second."""


class _Connection(HttpToolsProtocol):
    """Its base is called by name, because every request would pay for `super()` four times."""

    _framing_bytes = 0
    """What has arrived since the headers last ended or a body last grew."""
    _is_lingering = False
    """Whether the client asked to close after this request, which is put off until its body has arrived."""
    _is_idle = False
    """Whether nothing has arrived since the last reply."""
    _unserved: tuple[Any, float] | None = None
    """The state in which a sweep first found it waiting for its client, and when."""

    def __init__(self, gatherer: Gatherer, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gatherer = gatherer

    def connection_made(self, transport: Any) -> None:
        HttpToolsProtocol.connection_made(self, transport)
        gathering: Any = GatheringTransport(transport, self._gatherer)
        self.transport, self._flush = gathering, gathering.flush

    def data_received(self, data: bytes) -> None:
        self._is_idle = False
        self._framing_bytes += len(data)
        HttpToolsProtocol.data_received(self, data)
        if self._framing_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()
        elif (cycle := self.cycle) is not None and cycle.more_body and not cycle.keep_alive:
            # Closing on a client that is still sending would reset the connection, and lose it an early refusal.
            self._is_lingering = cycle.keep_alive = True

    def on_headers_complete(self) -> None:
        if self._framing_bytes > MAX_HEADER_BYTES:
            size = len(self.url) + sum(len(name) + len(value) + len(": \r\n") for name, value in self.headers)
            if size > MAX_HEADER_BYTES:
                self._refuse_headers()
                raise ValueError("the headers are too large")  # This stops the parser.
        self._framing_bytes = 0
        HttpToolsProtocol.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        HttpToolsProtocol.on_message_complete(self)
        if self._is_lingering:
            self._is_lingering = self.cycle.keep_alive = False
            if self.cycle.response_complete:
                self.transport.close()

    def on_response_complete(self) -> None:
        if len(self.tasks) == 1:  # No other reply can follow in this turn.
            self._flush()
        if self.pipeline:
            HttpToolsProtocol.on_response_complete(self)
        elif not self.transport.is_closing():  # The sweep stands in for a timer after each reply.
            self._is_idle = True
            self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        self._refuse(Problem(400, "the request is not valid HTTP/1.1"))

    def check_time(self, now: float, limit: float) -> None:
        """For a client that is idle, or owes the next headers or the rest of a body that was refused."""
        state = (self.cycle, self._is_idle)
        if self.cycle is not None and not self.cycle.response_complete:
            self._unserved = None
        elif self._unserved is None or self._unserved[0] != state:
            self._unserved = state, now
        elif now - self._unserved[1] >= (self.timeout_keep_alive if self._is_idle else limit):
            if self.scope is not None and (self.cycle is None or self.cycle.scope is not self.scope):
                self._refuse(Problem(408, f"the headers did not arrive within {limit:g} s"))
            self.transport.close()

    def _refuse_headers(self) -> None:
        self._refuse(Problem(431, f"the URL and the headers are larger than the limit of {MAX_HEADER_BYTES} bytes"))

    def _refuse(self, problem: Problem) -> None:
        is_replying = self.cycle is not None and self.cycle.response_started and not self.cycle.response_complete
        if not (is_replying or self.transport.is_closing()):
            reply = problem_reply(problem)
            headers = dict(reply.raw_headers) | {b"connection": b"close"}
            lines = [b"%b: %b\r\n" % header for header in headers.items()]
            self.transport.write(b"".join([STATUS_LINE[problem.status], *lines, b"\r\n", reply.body]))
        self.transport.close()


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, header_timeout: float, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            app,
            http=functools.partial(_Connection, Gatherer()),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._header_timeout = header_timeout

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            now = asyncio.get_running_loop().time()
            for connection in self._connections():
                connection.check_time(now, self._header_timeout)
        return await super().on_tick(counter)

    async def flush(self) -> None:
        """Wait until the replies that slow readers have not taken yet are sent."""
        while any(each.transport.get_write_buffer_size() for each in self._connections()):
            await asyncio.sleep(0.05)

    def _connections(self) -> list[_Connection]:
        return [each for each in self.server_state.connections if isinstance(each, _Connection)]
