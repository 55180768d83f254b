"""Extends uvicorn with two limits that no ASGI app can set: the size of headers, and the time to send them."""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from aiodag_server.http.problems import Problem
from aiodag_server.http.server.accepting import Acceptor
from aiodag_server.http.server.coalescing import CoalescingTransport
from aiodag_server.http.server.http10 import serve_without_chunks
from aiodag_server.http.server.refusals import refusal
from aiodag_server.http.server.sockets import SocketConnection
from aiodag_server.http.streaming import KEEP_ALIVE_SECONDS

MAX_HEADER_BYTES = 64 << 10
_MOST_PIPELINED = 128
_OVERLOADED_KEEP_ALIVE_SECONDS = 1.0
_TICKS_PER_SWEEP = 5
"""uvicorn ticks ten times a second."""


class _Connection(HttpToolsProtocol):
    """The methods call the base class by name, because every request would pay for `super()` four times."""

    _framing_bytes = 0
    """This many bytes have arrived since the headers last ended or a body last grew."""
    _is_lingering = False
    """The client asked to close after this request, and the close is put off until its body has arrived."""
    _is_idle = False
    """This is true while nothing has arrived since the last reply."""
    _unserved: tuple[Any, float] | None = None
    """A sweep first found the connection waiting for its client in this state, and at this time."""
    _reads = True
    """This turns false once a client has pipelined too many requests. It gets their replies before the close."""
    _earlier: tuple[Any, ...] = ()
    """These requests are unanswered, and came before the latest. uvicorn tells only the latest of a disconnect."""
    _after_upgrade: bytes | None = None
    """The client has asked for a WebSocket, and has sent this since. The reply before it has to end first.

    A client may have all of that reply before the app has said that there is no more.
    """

    def connection_made(self, transport: Any) -> None:
        HttpToolsProtocol.connection_made(self, transport)
        coalescing: Any = CoalescingTransport(transport)
        self.transport, self._flush = coalescing, coalescing.flush

    def connection_lost(self, error: Exception | None) -> None:
        for cycle in self._earlier:
            cycle.disconnected = True
            cycle.message_event.set()
        HttpToolsProtocol.connection_lost(self, error)

    def data_received(self, data: bytes) -> None:
        self._is_idle = False
        if self._after_upgrade is not None:
            self._after_upgrade += data
            if len(self._after_upgrade) > MAX_HEADER_BYTES:
                self.transport.close()
            return
        while data and self._reads:
            self._framing_bytes += len(data)
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"GET" and self._get_upgrade() == b"websocket":
                    self._after_upgrade = data[upgrade.args[0] :]
                    if self.cycle is None or self.cycle.response_complete:
                        self._hand_over()
                    return
                data = self._declining_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                if self._reads:
                    self._refuse(Problem(400, "the request is not valid HTTP/1.1"))
                return
        if self._framing_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()
        elif (cycle := self.cycle) is not None and cycle.more_body and not cycle.keep_alive:
            # Closing on a client that is still sending would reset the connection, and lose it an early refusal.
            self._is_lingering = cycle.keep_alive = True

    def _hand_over(self) -> None:
        coalescing: Any = self.transport
        self.transport = coalescing.unwrap()
        self.scope["method"] = "GET"  # The base class would have noted it at the end of the headers.
        self.handle_websocket_upgrade()
        if (rest := self._after_upgrade) and not self.transport.is_closing():
            self.transport.get_protocol().data_received(rest)

    def _declining_upgrade(self) -> bytes:
        """Start a new parser, and return the request's head without its offer to upgrade.

        The old parser would take the body for another protocol.
        """
        line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"".join([line, *headers, b"\r\n"])

    def on_headers_complete(self) -> None:
        if self._framing_bytes > MAX_HEADER_BYTES:
            size = len(self.url) + sum(len(name) + len(value) + len(": \r\n") for name, value in self.headers)
            if size > MAX_HEADER_BYTES:
                self._refuse_headers()
                raise ValueError("the headers are too large")  # This stops the parser.
        self._framing_bytes = 0
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":
                self._refuse(Problem(501, "this server is not a proxy"))
                raise ValueError("CONNECT is not served")
            return
        if (cycle := self.cycle) is not None and not cycle.response_complete:
            self._note_pipelined(cycle)
        HttpToolsProtocol.on_headers_complete(self)
        if self.scope["http_version"] == "1.0":
            serve_without_chunks(self.cycle)

    def _note_pipelined(self, latest: Any) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            self._reads = latest.keep_alive = False
            raise ValueError("too many requests are pipelined")
        self._earlier = (*(each for each in self._earlier if not each.response_complete), latest)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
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
            if self._after_upgrade is not None:
                self._hand_over()

    def check_time(self, now: float, limit: float, keep_alive: float) -> None:
        """Close the connection if its client has kept it waiting for too long.

        The client may be idle, or it may owe the next headers or the rest of a body that was refused.
        """
        state = (self.cycle, self._is_idle)
        if self.cycle is not None and not self.cycle.response_complete:
            self._unserved = None
        elif self._unserved is None or self._unserved[0] != state:
            self._unserved = state, now
        elif now - self._unserved[1] >= (keep_alive if self._is_idle else limit):
            if self.scope is not None and (self.cycle is None or self.cycle.scope is not self.scope):
                self._refuse(Problem(408, f"the headers did not arrive within {limit:g} s"))
            self.transport.close()

    def _refuse_headers(self) -> None:
        self._refuse(Problem(431, f"the URL and the headers are larger than the limit of {MAX_HEADER_BYTES} bytes"))

    def _refuse(self, problem: Problem) -> None:
        is_replying = self.cycle is not None and self.cycle.response_started and not self.cycle.response_complete
        if not (is_replying or self.transport.is_closing()):
            self.transport.write(refusal(problem))
        self.transport.close()


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, header_timeout: float, keep_alive: float, largest_message: int = 16 << 20) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            ws_max_size=None,  # type: ignore[arg-type]
            ws_ping_interval=KEEP_ALIVE_SECONDS,
            ws_ping_timeout=None,  # The answer of a client that is being slowed waits behind its items.
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ws_protocol_class = functools.partial(SocketConnection, largest_message)  # type: ignore[assignment]
        config.app = ""  # Only `loaded_app` is used from now on, and a reload must be able to free it.
        super().__init__(config)
        self._header_timeout = header_timeout
        self._keep_alive = keep_alive

    def set_app(self, app: ASGIApp) -> None:
        """The next request of every connection goes to this app."""
        self.config.loaded_app = app
        for connection in self._connections():
            connection.app = app

    async def serve_on(self, listener: socket.socket, tls: ssl.SSLContext | None, counts: Any = None) -> None:
        """`counts` are those that the front ends share, if there are several."""
        new_connection = functools.partial(
            _Connection, config=self.config, server_state=self.server_state, app_state={}
        )
        self._acceptor = Acceptor(listener, new_connection, tls, counts, self.server_state.connections)
        await self.serve([])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def on_tick(self, counter: int) -> bool:
        self._acceptor.publish()
        if counter % _TICKS_PER_SWEEP == 0:
            now = asyncio.get_running_loop().time()
            keep_alive = self._keep_alive
            if self._acceptor.is_overloaded:  # Idle connections make room for those that are being refused.
                keep_alive = min(keep_alive, _OVERLOADED_KEEP_ALIVE_SECONDS)
            for connection in self._connections():
                connection.check_time(now, self._header_timeout, keep_alive)
            for each in [each for each in self.server_state.connections if isinstance(each, SocketConnection)]:
                each.probe()
        return await super().on_tick(counter)

    async def flush(self) -> None:
        """Wait until the replies that slow readers have not taken yet are sent."""
        while any(each.transport.get_write_buffer_size() for each in self.server_state.connections):
            await asyncio.sleep(0.05)

    def _connections(self) -> list[_Connection]:
        return [each for each in self.server_state.connections if isinstance(each, _Connection)]
