"""Encodes plain values, tensors and arrays, so that they need no trip through pickle's reducers.

It takes a small value of lists, tuples and dicts whose leaves are dense CPU tensors, NumPy arrays of numbers, scalars
and short strings. Any other value is left to the pickler. The first byte tells the three forms apart:

- A tuple that MessagePack gives back exactly is a MessagePack array. That is three times as quick as a pickle.
- A value with arrays is a MessagePack map of one entry. The key is a pickle of the value with its arrays left out. Its
  value has each array's library, dtype, shape and bytes. The bytes of a large array stand apart.
- Any other is a pickle.
"""

from __future__ import annotations

import functools
import importlib
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any, Final

import msgspec

from aiodag.serialization.arrays import is_plain
from aiodag.serialization.tensors import Memory, dtype_name

PICKLE_BYTE: Final = 0x80
"""Every pickle begins with it, and no other form does."""
_MAP_BYTE: Final = 0x81

_MOST_OBJECTS: Final = 64
_LONGEST_TEXT: Final = 4096
_TORCH: Final = 0
_NUMPY: Final = 1
_OTHER: Final = -1

_GAP: Final = bytes(32)
"""It follows an array's bytes. Their copy is often allocated right behind the encoding, and an AMD Zen core copies 30
times as slowly if the target is a whole number of pages and 1 to 31 bytes past the source."""
_PLACEHOLDER: Final = pickle.PickleBuffer(bytearray())
"""pickle leaves a buffer out, and takes any object in its place when it loads."""
_dumps: Final[Any] = pickle.dumps
_loads: Final[Any] = pickle.loads
_ONE_ARRAY: Final[bytes] = _dumps((_PLACEHOLDER,), 5, buffer_callback=operator.not_)
"""This is the commonest skeleton, which needs no pickling."""

_encode: Final[Callable[[Any], bytes]] = msgspec.msgpack.Encoder().encode
_decode_tuple: Final = msgspec.msgpack.Decoder(tuple).decode
_decode_map: Final = msgspec.msgpack.Decoder(
    dict[bytes, list[tuple[int, str, tuple[int, ...], bytearray | None, bytes]]]
).decode
_from_address: Final = Memory.from_address
_modules: Final = sys.modules
_libraries: Final[dict[object, int]] = {}
_dtype_names: Final[dict[object, str]] = {}
_imported: Final[Any] = functools.cache(importlib.import_module)


def _library_of(kind: Any) -> int:
    """Neither library is imported here: a value of its types can exist only once it has been."""
    if (library := _libraries.get(kind)) is not None:
        return library
    if kind is getattr(_modules.get("torch"), "Tensor", None):
        return _libraries.setdefault(kind, _TORCH)
    if kind is getattr(_modules.get("numpy"), "ndarray", None):
        return _libraries.setdefault(kind, _NUMPY)
    return _OTHER


class Encoder:
    """It serves one thread."""

    def __init__(self, large: int) -> None:
        """The bytes of an array stand apart from this size on."""
        self._large = large
        self._room = 0
        self._has_arrays = False
        self._tuples = 0
        self._mutable_ids: list[int] = []

    def encode(self, value: Any, buffers: list[Any]) -> bytes | None:
        """Adds the bytes that stand apart to `buffers`. Gives None, and adds none, if the value is not for it."""
        self._room, self._has_arrays, self._tuples = _MOST_OBJECTS, False, 0
        ids = self._mutable_ids = []
        if not self._is_plain(value):
            return None
        if len(ids) > 1 and len(set(ids)) < len(ids):  # Only pickle keeps two references to one object.
            return None
        if self._has_arrays:
            return _with_arrays(value, buffers, self._large)
        if self._tuples == 1 and type(value) is tuple:  # An inner tuple would arrive as a list.
            try:
                return _encode(value)
            except (OverflowError, UnicodeEncodeError):  # An int has over 64 bits, or a string has a lone surrogate.
                pass
        pickled: bytes = _dumps(value, 5)  # This is quicker than a pickler with reducers.
        return pickled

    def _is_plain(self, value: Any) -> bool:
        self._room -= 1
        if self._room < 0:
            return False
        kind = type(value)
        if kind is int or kind is float or kind is bool or value is None:
            return True
        if kind is str or kind is bytes:
            return len(value) <= _LONGEST_TEXT
        if kind is tuple:
            self._tuples += 1
        else:
            self._mutable_ids.append(id(value))
        if kind is tuple or kind is list:
            for each in value:  # noqa: SIM110 (`all` is slower)
                if not self._is_plain(each):
                    return False
            return True
        if kind is dict:
            entries: dict[Any, Any] = value
            for key, each in entries.items():  # noqa: SIM110
                if not ((type(key) is str or type(key) is int) and self._is_plain(each)):
                    return False
            return True
        self._has_arrays = True
        return _library_of(kind) != _OTHER


def _with_arrays(value: Any, buffers: list[Any], large: int) -> bytes | None:
    arrays: list[Any] = []
    if type(value) is tuple and len(value) == 1 and type(value[0]) in _libraries:
        arrays.append(value[0])
        skeleton = _ONE_ARRAY
    else:
        skeleton = _dumps(_take_arrays(value, arrays), 5, buffer_callback=operator.not_)
    headers: list[Any] = []
    apart: list[Any] = []
    for array in arrays:
        library = _libraries[type(array)]
        data = _tensor_bytes(array) if library == _TORCH else _array_bytes(array)
        if data is None:
            return None
        name = _dtype_names[array.dtype] if library == _TORCH else array.dtype.str
        if len(data) >= large:
            apart.append(data)
            data = None
        headers.append((library, name, tuple(array.shape), data, _GAP))
    buffers += apart
    return _encode({skeleton: headers})


def _take_arrays(value: Any, arrays: list[Any]) -> Any:
    """Gives a copy of a plain value with a placeholder for each array."""
    kind = type(value)
    if kind is tuple:
        return tuple([_take_arrays(each, arrays) for each in value])
    if kind is list:
        return [_take_arrays(each, arrays) for each in value]
    if kind is dict:
        return {key: _take_arrays(each, arrays) for key, each in value.items()}
    if kind not in _libraries:
        return value
    arrays.append(value)
    return _PLACEHOLDER


def _tensor_bytes(tensor: Any) -> Any:
    """Gives the tensor's own memory, or None unless that holds exactly its values. Each question costs a call."""
    if not tensor.is_cpu or tensor.is_nested or tensor.layout is not _modules["torch"].strided:
        return None
    if (dtype := tensor.dtype) not in _dtype_names:
        if tensor.is_quantized or dtype.is_complex:  # A complex one may be conjugated lazily.
            return None
        _dtype_names[dtype] = dtype_name(dtype)
    if not tensor.is_contiguous() or tensor.is_neg():
        return None
    try:
        storage = tensor.untyped_storage()
        address: int = tensor.data_ptr()
        base: int = storage.data_ptr()
    except RuntimeError:  # It stands for another tensor, inside one of torch's transforms.
        return None
    size: int = tensor.nbytes
    if not (size and base) or address + size > base + storage.nbytes():
        return None
    memory = _from_address(address)
    memory.owner = tensor
    return memoryview(memory)[:size].cast("B")


def _array_bytes(array: Any) -> Any:
    return pickle.PickleBuffer(array).raw() if array.size and is_plain(array) else None


def decode(encoded: Any, buffers: list[Any]) -> Any:
    """It takes any form but a pickle."""
    first: int = encoded[0]
    if first != _MAP_BYTE:
        return _decode_tuple(encoded)
    skeleton, headers = _decode_map(encoded).popitem()
    arrays: list[Any] = []
    taken = 0
    for library, name, shape, data, _ in headers:
        if data is None:
            data = buffers[taken]
            taken += 1
        arrays.append(_make_tensor(name, shape, data) if library == _TORCH else _make_array(name, shape, data))
    return (arrays[0],) if skeleton == _ONE_ARRAY else _loads(skeleton, buffers=arrays)


def _make_tensor(name: str, shape: tuple[int, ...], data: Any) -> Any:
    torch = _imported("torch")
    tensor = torch.frombuffer(data, dtype=getattr(torch, name))
    return tensor if len(shape) == 1 else tensor.view(shape)


def _make_array(name: str, shape: tuple[int, ...], data: Any) -> Any:
    array = _imported("numpy").frombuffer(data, name)
    return array if len(shape) == 1 else array.reshape(shape)
