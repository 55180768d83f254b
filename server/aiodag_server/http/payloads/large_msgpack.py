"""Decodes a large MessagePack body piece by piece, because one call of the decoder cannot be interrupted."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgpack
import msgspec

from aiodag_server.http.offloading import pause, slices

_PIECE_BYTES = 128 << 10
_MOST_PROBED_BYTES = 32 << 20
_MOST_PROBED_LEVELS = 4
_BLOBS = b"\xc5\xc6\xc8\xc9\xda\xdb"
"""Long binaries, extensions and strings begin with one of these bytes."""
_SHORT_ARRAYS = range(0x90, 0xA0)
_SHORT_MAPS = range(0x80, 0x90)


def holds_many_values(body: bytes) -> bool:
    """Return False for a body that is mostly a few tensors or files, because that decodes quickly in one call."""
    return len(body) > _MOST_PROBED_BYTES or _structure_bytes(body, _MOST_PROBED_LEVELS) > _PIECE_BYTES


def _structure_bytes(value: Any, levels: int) -> int:
    """Return the size of an encoded value, without the long binaries and strings near its top."""
    if (first := memoryview(value)[0]) in _BLOBS:
        return 0
    if levels and len(value) > _PIECE_BYTES and (first in _SHORT_ARRAYS or first in _SHORT_MAPS):
        with contextlib.suppress(msgspec.MsgspecError, RecursionError):
            if first in _SHORT_ARRAYS:
                parts = msgspec.msgpack.decode(value, type=list[msgspec.Raw])
            else:
                parts = list(msgspec.msgpack.decode(value, type=dict[str, msgspec.Raw]).values())
            return len(value) - sum(len(each) - _structure_bytes(each, levels - 1) for each in parts)
    return len(value)


def decode(body: bytes, extension: Callable[[int, Any], Any], count: Callable[[Any], Any]) -> Any:
    """`count` is given each array and map as it ends, and returns it."""
    # First without building anything, because room is set aside for as many entries as a header claims.
    _feed(body, msgpack.Unpacker(max_buffer_size=len(body)), msgpack.Unpacker.skip)
    unpacker = msgpack.Unpacker(
        max_buffer_size=len(body),
        max_map_len=len(body),
        strict_map_key=False,
        timestamp=3,
        ext_hook=extension,
        list_hook=count,
        object_pairs_hook=lambda pairs: count(_as_dict(pairs)),
    )
    return _feed(body, unpacker, msgpack.Unpacker.unpack)


def _feed(body: bytes, unpacker: Any, read: Callable[[Any], Any]) -> Any:
    for start in range(0, len(body), _PIECE_BYTES):
        pause()
        unpacker.feed(memoryview(body)[start : start + _PIECE_BYTES])
        try:
            value = read(unpacker)
        except msgpack.OutOfData:
            continue
        except msgpack.StackError:
            raise RecursionError from None
        except msgpack.FormatError:
            raise ValueError("it holds a byte that begins no value") from None
        if unpacker.tell() < len(body):
            raise ValueError("it goes on after its end")
        return value
    raise ValueError("it is cut short")


def _as_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for some in slices(pairs):
        found |= {_hashable(key) if type(key) is list else key: value for key, value in some}
    return found


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key
