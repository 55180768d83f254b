"""Values travel as pickle 5, with large buffers kept out of band so that they are copied only once."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID, _get_or_create_tracker_id

from aiodag.serialization import arrays, exceptions, tensors

LARGE = 64 * 1024
"""From this many bytes, shared memory is quicker than a socket."""

_SMALL = 4096
_CachedFunction: Any = type(functools.cache(len))
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})


@dataclass
class Large:
    """A large value's buffers may still be the sender's own memory, so copy them at once."""

    chunks: list[Any]
    """These are the pieces of the pickle, in pieces."""
    buffers: list[Any]

    def parts(self) -> list[Any]:
        """Gives a private copy, in the form that `unpack` takes."""
        # A buffer that is not a view of bytes is a carried tensor.
        copies = [bytearray(each) if isinstance(each, memoryview) else each.detach().clone() for each in self.buffers]
        return [b"".join(self.chunks), *copies]


Packed: TypeAlias = bytes | Large
Payload: TypeAlias = bytes | list[Any]
"""A packed value arrives as a pickle, or as a pickle followed by its buffers."""


@dataclass
class Unmapped:
    """It stands for a part of a large value whose shared memory never arrived."""

    size: int

    def __len__(self) -> int:
        return self.size


def unpack(payload: Payload) -> Any:
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    if Unmapped in map(type, payload):
        raise OSError("its shared memory could not be mapped, because this process has too many open files")
    return pickle.loads(payload[0], buffers=payload[1:])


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

        pickler = _Pickler(SimpleNamespace(write=chunks.append), 5, keep_in_band)
        pickler.is_carried = self._is_carried
        self._chunks, self._buffers, self._in_band, self._globals = chunks, buffers, in_band, pickler.globals_ref
        self._dump, self._clear_memo = pickle.Pickler.dump.__get__(pickler), pickler.clear_memo

    def pack(self, value: Any) -> Packed:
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


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle sends a cached function by name, even from a script, where no other process can find it.
        if type(obj) is _CachedFunction and obj.__module__ == "__main__":
            return _cache_again, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, BaseException):
            return exceptions.reduce_exception(obj)
        return super().reducer_override(obj)


def _cache_again(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def pickle_with_code(value: Any) -> bytes:
    """Pickle a value as it is, along with any classes and functions that only this process can import."""
    with io.BytesIO() as file:
        _CodePickler(file).dump(value)
        return file.getvalue()


class _Pickler(_CodePickler):
    is_carried: Callable[[Any], bool] | None

    def reducer_override(self, obj: Any) -> Any:
        if obj is tensors.rebuild_tensor or obj is tensors.rebuild_carried or obj is arrays.rebuild_array:
            return NotImplemented
        # Neither library is imported here: a value of its types can exist only once it has been.
        kind = type(obj)
        if (torch := sys.modules.get("torch")) and isinstance(obj, getattr(torch, "Tensor", ())):
            if kind is torch.Tensor or kind is torch.nn.Parameter:
                return tensors.reduce_tensor(obj, torch, self.is_carried)
            return tensors.reduce_subclassed(obj, torch)
        if (numpy := sys.modules.get("numpy")) and kind is getattr(numpy, "ndarray", None):
            return arrays.reduce_array(obj)
        if not isinstance(obj, type):
            return super().reducer_override(obj)
        if obj not in _class_pickles:
            if super().reducer_override(obj) is NotImplemented:
                return NotImplemented
            _class_pickles[obj] = (_get_or_create_tracker_id(obj), pickle_with_code(obj))
        return _load_class, _class_pickles[obj]


_class_pickles: weakref.WeakKeyDictionary[type, tuple[str, bytes]] = weakref.WeakKeyDictionary()


def _load_class(tracker_id: str, pickled: bytes) -> Any:
    """Load a class from a script or a notebook, unless this process has it.

    cloudpickle alone would rebuild it for every value, and overwrite the original's attributes each time.
    """
    return _DYNAMIC_CLASS_TRACKER_BY_ID.get(tracker_id) or pickle.loads(pickled)
