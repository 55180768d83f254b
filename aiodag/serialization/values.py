"""A value travels in the direct encoding or as pickle 5. Its large buffers stand apart, to be copied at most once."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Final, TypeAlias

from aiodag import native
from aiodag.serialization import direct, tensors
from aiodag.serialization.picklers import ValuePickler
from aiodag.serialization.reloading import load_pinned, pinned_modules

LARGE: Final = 64 * 1024
"""From this many bytes, shared memory is quicker than a socket."""

_SMALL: Final = 4096
_IS_COMPILED: Final = "aiodag" not in native.uncompiled
_loads: Final = pickle.loads
_pinned: Final[Callable[[], object]] = pinned_modules.get
_modules: Final = sys.modules
_IMMUTABLE: Final = frozenset({type(None), bool, int, float, complex, str, bytes, range})


class Large:
    """A large value's buffers may still be the sender's own memory, so copy them at once."""

    def __init__(self, chunks: list[Any], buffers: list[Any]) -> None:
        self.chunks = chunks
        """These are the pieces of the encoding."""
        self.buffers = buffers

    def parts(self) -> list[Any]:
        """Gives a private copy, in the form that `unpack` takes."""
        # A buffer that is not a view of bytes is a carried tensor.
        copies = [bytearray(each) if isinstance(each, memoryview) else each.detach().clone() for each in self.buffers]
        return [b"".join(self.chunks), *copies]


Packed: TypeAlias = bytes | Large
Payload: TypeAlias = bytes | list[Any]
"""A packed value arrives as its encoding, or as that followed by its buffers."""


class Unmapped:
    """It stands for a part of a large value whose shared memory never arrived."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size


def unpack(payload: Payload) -> Any:
    try:
        if isinstance(payload, bytes):
            if payload[0] != direct.PICKLE_BYTE:
                return direct.decode(payload, [])
            return _loads(payload) if _pinned() is None else load_pinned(payload)
        if Unmapped in map(type, payload):
            raise OSError("its shared memory could not be mapped, because this process has too many open files")
        encoded, buffers = payload[0], payload[1:]
        if encoded[0] != direct.PICKLE_BYTE:
            return direct.decode(encoded, buffers)
        return _loads(encoded, buffers=buffers) if _pinned() is None else load_pinned(encoded, buffers)
    except StopIteration as error:  # A loop over a stream's items would take it for their end.
        raise RuntimeError("unpickling it raised StopIteration") from error


def size_of(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else sum(map(len, payload))


def detach(packed: Packed) -> Packed:
    """Make a packed value independent of the original, for sending later."""
    if isinstance(packed, bytes):
        return packed
    pickled, *buffers = packed.parts()
    return Large([pickled], buffers)


def is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(is_immutable, value)))


class Packer:
    """Packs values for one thread. Making a pickler costs more than using it, so one is kept."""

    def __init__(self, is_carried: Callable[[Any], bool] | None = None) -> None:
        """Tensors for which `is_carried` holds stand among a value's buffers as they are."""
        self._is_carried = is_carried
        self._direct = direct.Encoder(LARGE) if is_carried is None else None
        self._reset()

    def _reset(self) -> None:
        chunks: list[Any] = []
        buffers: list[Any] = []
        in_band: list[int] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if type(view.obj) is tensors.Carried:
                buffers.append(view.obj.tensor)
                return False
            if len(view) < LARGE:
                in_band.append(len(view))
                return True
            buffers.append(view)
            return False

        pickler = ValuePickler(SimpleNamespace(write=chunks.append), 5, keep_in_band)
        pickler.is_carried = self._is_carried
        self._chunks, self._buffers, self._in_band, self._globals = chunks, buffers, in_band, pickler.globals_ref
        # This passes over cloudpickle's wrapper. Without the type, early releases of Python 3.12 and 3.13 crash.
        self._dump, self._clear_memo = pickle.Pickler.dump.__get__(pickler, ValuePickler), pickler.clear_memo

    def pack(self, value: Any) -> Packed:
        # In the compiled form the encoder saves time even for a value without arrays. torch loads numpy too.
        if self._direct is not None and (_IS_COMPILED or "numpy" in _modules):
            apart: list[Any] = []
            if (encoded := self._direct.encode(value, apart)) is not None:
                return Large([encoded], apart) if apart or len(encoded) >= LARGE else encoded
        dump, clear_memo, chunks = self._dump, self._clear_memo, self._chunks
        try:
            dump(value)
        except BaseException:
            self._reset()
            raise
        clear_memo()
        packed: bytes = chunks.pop()
        if len(packed) < _SMALL and not (chunks or self._buffers or self._in_band or self._globals):
            return packed
        is_large = chunks or self._buffers or len(packed) >= LARGE
        large = Large([*chunks, packed], self._buffers[:]) if is_large else None
        # Clearing the memo costs its largest size ever, so one that may have grown is not kept.
        if chunks or len(packed) - sum(self._in_band) >= _SMALL or self._globals:
            self._reset()
        self._buffers.clear()
        self._in_band.clear()
        return large or packed

    def snapshot(self, value: Any) -> Payload:
        """Captures the value as it is now, for `unpack` to make later."""
        packed = self.pack(value)
        return packed if isinstance(packed, bytes) else packed.parts()

    def copy(self, value: Any) -> Any:
        """Gives what a receiver would get."""
        return value if is_immutable(value) else unpack(self.snapshot(value))
