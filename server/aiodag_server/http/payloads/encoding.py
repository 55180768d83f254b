"""Encodes a large result piece by piece, because one call of an encoder cannot be interrupted."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

from aiodag.client import wire
from aiodag_server.http.offloading import pause
from aiodag_server.http.payloads import formats
from aiodag_server.http.payloads.weights import BYTES_PER_NUMBER, COLLECTIONS, fields_of, is_record, weight_of

LIGHT = 1 << 15
"""An encoder takes a few milliseconds for this many numbers. A value that weighs more is encoded in steps."""
_BASE64_PIECE = 3 << 18
_BINARY_PIECE = 1 << 20


def is_heavy(value: Any, array_cost: float = 1) -> bool:
    return weight_of(value, LIGHT, array_cost) > LIGHT


@dataclass(frozen=True)
class Encoding:
    encode: Callable[[Any], bytes]
    array_cost: float
    """One element of an array takes as long to encode as this many numbers."""
    head: Callable[[bool, int], bytes]
    """Given whether a container is a map, and its number of entries, this returns the bytes that begin it."""
    tails: tuple[bytes, bytes]
    """The first of these ends an array, and the second ends a map."""
    separator: bytes

    def encode_in_steps(self, value: Any) -> bytes:
        """Return the same bytes as `encode`, but pause along the way."""
        return b"".join(self._pieces(value, ()))

    def _pieces(self, value: Any, holders: tuple[Any, ...]) -> Iterator[bytes]:
        """`holders` are the values that this one is inside.

        A value that holds itself is always heavy. Reaching Python's limit of recursion would take it a second of CPU.
        """
        pause()
        if any(value is each for each in holders):
            raise ValueError(f"a value of type {type(value).__name__} holds itself, and so cannot be sent over HTTP")
        holders = (*holders, value)
        if not is_heavy(value, self.array_cost):
            yield self.encode(value)
        elif isinstance(value, bytes | bytearray) and self is JSON:
            yield b'"'
            for start in range(0, len(value), _BASE64_PIECE):
                pause()
                yield base64.b64encode(value[start : start + _BASE64_PIECE])
            yield b'"'
        elif isinstance(value, (dict, *COLLECTIONS)) or (self is JSON and wire.has_rows(value)):
            yield from self._entries(value, holders)
        elif self is MSGPACK and (extension := wire.as_extension(value)) and len(extension[3]) > _BINARY_PIECE:
            yield from _extension_pieces(*extension)
        elif is_record(value):
            yield from self._entries(fields_of(value), holders)
        elif hasattr(value, "model_dump") or hasattr(value, "iloc"):  # Of pydantic, or of pandas.
            yield from self._pieces(wire.simplify(value), holders)
        else:
            yield self.encode(value)

    def _entries(self, container: Any, holders: tuple[Any, ...]) -> Iterator[bytes]:
        is_map = isinstance(container, dict)
        yield self.head(is_map, len(container))
        for index, some in enumerate(self._runs(container)):
            if index:
                yield self.separator
            if len(some) > 1 or not is_heavy(some, self.array_cost):
                yield self._inner(some, is_map)
            elif is_map:
                ((key, value),) = some.items()
                yield self._inner({key: 0}, is_map)[:-1]  # In both encodings, 0 is one byte.
                yield from self._pieces(value, holders)
            else:
                yield from self._pieces(some[0], holders)
        yield self.tails[is_map]

    def _inner(self, some: Any, is_map: bool) -> bytes:
        encoded = self.encode(some)
        return encoded[len(self.head(is_map, len(some))) : len(encoded) - len(self.tails[is_map])]

    def _runs(self, container: Any) -> Iterator[Any]:
        """Yield groups of consecutive entries. A group is light as a whole, or else it is one heavy entry."""
        is_map = isinstance(container, dict)
        entries = container if isinstance(container, list | tuple) or wire.has_rows(container) else list(container)
        start, count = 0, 1
        while start < len(entries):
            pause()
            some = entries[start : start + count]
            some = {key: container[key] for key in some} if is_map else some
            weight = weight_of(some, LIGHT, self.array_cost)
            if weight > LIGHT and len(some) > 1:
                count = math.ceil(len(some) / 2)
                continue
            yield some
            start += len(some)
            count *= 2 if 2 * weight < LIGHT else 1


def _extension_pieces(code: int, dtype: str, shape: tuple[int, ...], data: memoryview) -> Iterator[bytes]:
    """Yield the pieces of a MessagePack ext 32 that holds `[dtype, shape, bin 32]`."""
    head = wire.encode([dtype, shape, None])[:-1] + struct.pack(">BI", 0xC6, len(data))
    yield struct.pack(">BIb", 0xC9, len(head) + len(data), code) + head
    for start in range(0, len(data), _BINARY_PIECE):
        pause()
        yield bytes(data[start : start + _BINARY_PIECE])


def _msgpack_head(is_map: bool, count: int) -> bytes:
    packer = msgpack.Packer()
    return packer.pack_map_header(count) if is_map else packer.pack_array_header(count)  # type: ignore[no-any-return]


JSON = Encoding(formats.encode_json, 1, lambda is_map, _: b"{" if is_map else b"[", (b"]", b"}"), b",")
MSGPACK = Encoding(wire.encode, 4 / BYTES_PER_NUMBER, _msgpack_head, (b"", b""), b"")
BY_MEDIA_TYPE = {formats.JSON: JSON, formats.MSGPACK: MSGPACK}
