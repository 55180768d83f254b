"""Takes a small body from uvicorn, and gives it a reply, without the ASGI messages that either would need.

Both reach into the object that uvicorn keeps for a request. They decline whenever a middleware, an access log or the
state of the connection would make ASGI do anything more, and the caller then goes the usual way.
"""

from typing import Any, Final

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from aiodag_server.http.inflight import SMALL_BODY_BYTES

_CYCLE: Final[Any] = RequestResponseCycle


def take_body(receive: Any) -> bytes | None:
    """Return the body if it is small and all of it has arrived."""
    cycle: Any = getattr(receive, "__self__", None)
    if type(cycle) is not _CYCLE or cycle.more_body or cycle.disconnected or cycle.waiting_for_100_continue:
        return None
    body = cycle.body  # It is also empty if a middleware has read it.
    return bytes(body) if 0 < len(body) < SMALL_BODY_BYTES else None


def send_success(send: Any, headers: list[tuple[bytes, bytes]], body: Any) -> bool:
    """Write a reply with status 200, or return False. `headers` must be valid, and must state the body's length."""
    cycle: Any = getattr(send, "__self__", None)
    if type(cycle) is not _CYCLE or cycle.access_log or cycle.disconnected:
        return False
    if not cycle.keep_alive or cycle.flow.write_paused:
        return False
    lines = [b"HTTP/1.1 200 OK"]
    for header in cycle.default_headers + headers:
        if header[0] == b"connection":  # The server has been told to send it, and must then act on it.
            return False
        lines.append(b": ".join(header))
    lines.append(b"")
    lines.append(body)
    cycle.response_started = cycle.response_complete = True
    cycle.transport.write(b"\r\n".join(lines))
    cycle.message_event.set()
    cycle.on_response()
    return True
