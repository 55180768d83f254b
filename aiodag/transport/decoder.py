"""Cuts a link's stream of bytes into frames, however its socket or its ring has split them."""

from __future__ import annotations

from collections import deque
from typing import Any, Final

import msgspec

from aiodag.protocol.frames import HEADER, INLINE, ITEMS, LIST, MESSAGE, PARTS, ProtocolError
from aiodag.transport.buffers import pool

_HEADER_BYTES: Final[int] = HEADER.size
_LARGEST: Final = 1 << 36
_unpack_header: Final = HEADER.unpack_from
_decode_items: Final = msgspec.msgpack.Decoder(list[bytes]).decode
_decode_parts: Final = msgspec.msgpack.Decoder(list[bytes | tuple[int, int, int] | int]).decode
"""A large value's part is given as it is, or as its segment, offset and size, or as the number of raw bytes."""


class Decoder:
    """A subclass is given the frames."""

    def __init__(self) -> None:
        self.unfilled: deque[memoryview] = deque()
        """The raw bytes of a large value go here. Its frame waits in `_held`."""
        self._held: tuple[Any, ...] = ()
        self._partial: list[bytes] = []
        self._missing = 0
        """The frame in `_partial` needs this many more bytes, if its header has arrived."""

    def deliver(self, kind: int, route: bytes, request: int, edge: int, amount: int, payload: Any) -> None:
        raise NotImplementedError

    def view_slab(self, segment: int, start: int, size: int) -> Any:
        raise NotImplementedError

    def feed(self, data: bytes) -> None:
        """Delivers each frame that these bytes complete. Raises ProtocolError if they are damaged."""
        if self._partial:
            self._partial.append(data)
            self._missing -= len(data)
            if self._missing > 0:  # So a long frame is copied only once.
                return
            data, self._partial = b"".join(self._partial), []
        start, size = self._fill(data, 0) if self._held else 0, len(data)
        while (route_start := start + _HEADER_BYTES) <= size:
            header: tuple[int, int, int, int, int, int, int] = _unpack_header(data, start)
            kind, form, route_size, request, edge, amount, payload_size = header
            if payload_size > _LARGEST:
                raise ProtocolError(f"a frame claims {payload_size} bytes, so the link is damaged")
            if kind > MESSAGE or form > PARTS:
                raise ProtocolError(f"a frame is of the unknown kind {kind} or form {form}, so the link is damaged")
            payload_start = route_start + route_size
            if (end := payload_start + payload_size) > size:
                self._missing = end - size
                break
            route, payload, start = data[route_start:payload_start], data[payload_start:end], end
            if form == INLINE:
                self.deliver(kind, route, request, edge, amount, payload)
            elif form == LIST:
                self.deliver(kind, route, request, edge, amount, _decode_items(payload))
            else:
                parts = [each if type(each) is bytes else self._part_at(each) for each in _decode_parts(payload)]
                self._held = (kind, route, request, edge, amount, [parts] if kind == ITEMS else parts)
                start = self._fill(data, start)
        if start < size:
            self._partial.append(data[start:])

    def _part_at(self, location: Any) -> Any:
        if type(location) is tuple:
            return self.view_slab(*location)
        if not 0 < location < _LARGEST:
            raise ProtocolError(f"a value claims {location} bytes, so the link is damaged")
        self.unfilled.append(pool.take(location))
        return self.unfilled[-1]

    def _fill(self, data: bytes, start: int) -> int:
        """Copies the held frame's raw bytes into place, and gives the offset of what follows them."""
        if not self.unfilled:
            self.count_raw(0)
        while self.unfilled and (count := min(len(self.unfilled[0]), len(data) - start)):
            self.unfilled[0][:count] = memoryview(data)[start : start + count]
            start += count
            self.count_raw(count)
        return start

    def count_raw(self, count: int) -> None:
        """This many bytes have been written to the first of `unfilled`."""
        if count and (rest := self.unfilled.popleft()[count:]):
            self.unfilled.appendleft(rest)
        if not self.unfilled:
            frame, self._held = self._held, ()
            self.deliver(*frame)

    def discard_partial(self) -> None:
        self._partial, self._held, self._missing = [], (), 0
        self.unfilled.clear()
