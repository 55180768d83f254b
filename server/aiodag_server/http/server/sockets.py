"""Extends uvicorn's WebSockets with two things that no ASGI app can know.

One is how large an unfinished message is. The other is whether a client has left while it was being slowed.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.protocol import State

from aiodag_server.http.sockets import EXTENSION

_HEAD_BYTES = 14
"""A frame's head takes at most this much."""
_FRAGMENT_BYTES = 64
"""Keeping a fragment takes about this much beyond its data."""
_TOO_BIG = 1009


def _is_not_about_bad_text(record: logging.LogRecord) -> bool:
    """uvicorn logs a traceback for a text message that is not UTF-8. The client is told, and must not fill the log."""
    return not (record.exc_info and record.funcName == "send_receive_event_to_app")


logging.getLogger("uvicorn.error").addFilter(_is_not_about_bad_text)


class SocketConnection(WebSocketsSansIOProtocol):
    on_gone: Callable[[], None] | None = None
    may_grow: Callable[[int], bool] | None = None
    """It is told the size so far of an unfinished message, and answers the client itself if that is too much."""
    _fragment_bytes = 0
    _is_discarding = False

    def __init__(self, largest_message: int, **options: Any) -> None:
        """The limit is for the routes that have no `may_grow`. The library's own would leave no time for a problem."""
        super().__init__(**options)
        self._largest_message = largest_message

    def handle_connect(self, event: Any) -> None:
        super().handle_connect(event)
        if scope := getattr(self, "scope", None):
            scope["extensions"][EXTENSION] = self

    def data_received(self, data: bytes) -> None:
        if self._is_discarding:
            return
        super().data_received(data)
        if (size := len(self.conn.reader.buffer) + self._fragment_bytes - _HEAD_BYTES) <= 0:
            return
        if self.may_grow is None:
            self._close_if_too_large(size)
        elif not self.may_grow(size):
            # The client reads its problem only once it has sent the rest, so that must still be taken.
            self._is_discarding, self.frames = True, []
            self.conn.reader.buffer.clear()

    def _close_if_too_large(self, size: int) -> None:
        if size > self._largest_message and not (self.close_sent or self.transport.is_closing()):
            self.conn.fail(_TOO_BIG, f"a message is larger than the limit of {self._largest_message} bytes")
            self.handle_parser_exception() if self.conn.close_sent else self.transport.close()

    def handle_cont(self, event: Any) -> None:
        self._fragment_bytes = (self._fragment_bytes or len(self.frames[0])) + max(len(event.data), _FRAGMENT_BYTES)
        super().handle_cont(event)

    def send_receive_event_to_app(self) -> None:
        self._fragment_bytes = 0
        if self.may_grow is None:
            self._close_if_too_large(sum(map(len, self.frames)))
        super().send_receive_event_to_app()

    async def send(self, message: Any) -> None:
        await super().send(message)
        if self._is_discarding and self.close_sent and not self.transport.is_closing():
            # The client's answer to the close cannot be found among what is dropped.
            with contextlib.suppress(NotImplementedError):  # TLS has no half-close, so there the timer ends it.
                self.transport.write_eof()

    def probe(self) -> None:
        """A connection that is not being read shows its end only when something is written to it."""
        is_open = self.conn.state is State.OPEN and not self.transport.is_closing()
        if self.read_paused and is_open and not self.transport.get_write_buffer_size():
            self.conn.send_pong(b"")  # Unlike a ping, it asks for no answer.
            self.transport.write(b"".join(self.conn.data_to_send()))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.on_gone is not None:
            self.on_gone()
        self.on_gone = self.may_grow = None
