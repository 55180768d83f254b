"""Joins small writes. A write to a socket costs more than all else in a small request, and uvicorn makes several."""

import asyncio
from typing import Any

_MOST_HELD = 16 << 10


class CoalescingTransport:
    """This sends all that one turn of the loop has written at once, such as a reply's head and body.

    The flushes of all connections run in the next turn. Writes cost less one after another than between replies.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(self._held) + len(data) > _MOST_HELD:
            self.flush()
            self._transport.write(data)
            return
        if not self._held:
            self._call_soon(self.flush)
        self._held += data

    def flush(self) -> None:
        if held := self._held:
            self._held = b""
            if not self.is_closing():
                self._transport.write(held)

    def unwrap(self) -> asyncio.Transport:
        self.flush()
        return self._transport

    def close(self) -> None:
        self.flush()
        self._transport.close()
