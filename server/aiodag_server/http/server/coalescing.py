"""A write to a socket costs more than all else in a small request, and uvicorn makes one for each part of a reply."""

from __future__ import annotations

import asyncio
from typing import Any

_MOST_HELD = 16 << 10


class Gatherer:
    """Flushes every connection once a turn of the loop. Writes cost less one after another than between replies."""

    def __init__(self) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._unflushed: list[GatheringTransport] = []

    def flush_soon(self, transport: GatheringTransport) -> None:
        if not self._unflushed:
            self._call_soon(self._flush)
        self._unflushed.append(transport)

    def _flush(self) -> None:
        unflushed, self._unflushed = self._unflushed, []
        for transport in unflushed:
            transport.flush()


class GatheringTransport:
    """Sends what one turn of the loop has written in one go: a reply's head and body, or several items of a stream."""

    def __init__(self, transport: asyncio.Transport, gatherer: Gatherer) -> None:
        self._transport = transport
        self._gatherer = gatherer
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
            self._gatherer.flush_soon(self)
        self._held += data

    def flush(self) -> None:
        if held := self._held:
            self._held = b""
            if not self.is_closing():
                self._transport.write(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()
