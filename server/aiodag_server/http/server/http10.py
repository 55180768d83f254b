"""Serves HTTP/1.0 clients, such as nginx by default. uvicorn would send them chunks, which they need not know."""

import socket
import struct
from typing import Any

from starlette.types import Message


def serve_without_chunks(cycle: Any) -> None:
    """Send a reply without chunks.

    A stream then ends when its connection closes, and a stream that fails resets the connection.
    """
    send = cycle.send
    is_unframed = False

    async def send_unframed(message: Message) -> None:
        nonlocal is_unframed
        if message["type"] == "http.response.start":
            if is_unframed := all(name != b"content-length" for name, _ in message["headers"]):
                cycle.chunked_encoding = False
        elif message["type"] != "http.response.body":
            reset_on_close = struct.pack("ii", 1, 0)
            cycle.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
        elif is_unframed:
            if cycle.flow.write_paused:
                await cycle.flow.drain()  # Here, so that no other message comes between the next two lines.
            cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_unframed
    cycle.waiting_for_100_continue = False
