"""Decides which buffers of a result may be handed on to their reader, instead of being copied.

A buffer that is the whole of a received slab is *claimed*: the packed value refers to the slab itself, and no longer to
the user's array. The caller then drops the result and the arguments. If that leaves no view of the slab, nobody here
can see it, and the link hands it on. Otherwise the link copies it, as it would have anyway.

A new buffer has to be copied. Its best place is a slab that the arguments have just left, which is still in the caches.
"""

from __future__ import annotations

import gc
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, Final

from aiodag.serialization.tensors import Memory
from aiodag.serialization.values import Large
from aiodag.transport.buffers import Exporter
from aiodag.transport.mapping import address_of
from aiodag.transport.segments import SharedMemory, Slab

_BYTES_PER_OBJECT: Final = 256
"""Looking at one object takes about as long as copying this many bytes."""
REUSED_ABOVE = 512 << 10
"""For a smaller value, the checks cost more than a cached slab saves."""
_ATOMS: Final = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray})


def claim(shared: SharedMemory, packed: Iterable[Any], dropped: list[Any]) -> bool:
    """Gives True if it has claimed a buffer. The caller must then drop `dropped` before it sends the packed values.

    Only a slab's first reader claims it. A second one keeps it visible, so both get copies.
    """
    if not shared.slabs:
        return False
    claims: dict[Slab, tuple[Large, int]] = {}
    for value in packed:
        for index, buffer in enumerate(value.buffers if type(value) is Large else ()):
            if type(buffer) is memoryview and not buffer.readonly:
                reference = shared.slabs.get(address_of(buffer))
                slab = None if reference is None else reference()
                if slab is not None and len(slab) == len(buffer):
                    claims.setdefault(slab, (value, index))
    if not (claims and _is_safe_to_drop(dropped, sum(map(len, claims)) // _BYTES_PER_OBJECT)):
        return False
    for slab, (value, index) in claims.items():
        value.buffers[index] = slab
    return True


def may_free_a_slab(shared: SharedMemory, packed: list[Large], arguments: list[Any]) -> bool:
    """Says whether dropping the arguments before the packed values are copied is safe, and may free a slab for them."""
    buffers = [each for value in packed for each in value.buffers]
    if not (shared.slabs and all(map(_is_owned, buffers))):
        return False
    size = sum(map(len, buffers))
    return size > REUSED_ABOVE and _is_safe_to_drop(arguments, size // _BYTES_PER_OBJECT)


def _is_owned(buffer: Any) -> bool:
    """An array that was made from a bare pointer may point into an argument, without keeping that alive."""
    exporter: Any = buffer.obj if type(buffer) is memoryview else None
    if type(exporter) is Memory:
        return bool(exporter.owner.untyped_storage().resizable())  # Only memory that torch has allocated is.
    array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    while isinstance(exporter, array_type) and not exporter.flags.owndata:
        exporter = exporter.base
    return isinstance(exporter, array_type)


def may_drop_early(shared: SharedMemory, values: list[Any]) -> bool:
    """Says whether dropping some of these values before the others are captured is safe, and may be of use."""
    held_bytes = sum([len(reference() or ()) for reference in shared.slabs.copy().values()])
    return held_bytes > 0 and _is_safe_to_drop(values, held_bytes // _BYTES_PER_OBJECT)


def _is_safe_to_drop(objects: list[Any], most: int) -> bool:
    """Says whether dropping them surely runs no user code, which could write to a value that is not captured yet."""
    seen: set[int] = set()
    array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
    while objects:
        if (most := most - len(objects)) < 0:
            return False
        level = []
        for each in objects:
            if type(each) in _ATOMS or id(each) in seen or issubclass(type(each), type | types.ModuleType):
                continue
            if hasattr(type(each), "__del__") or weakref.getweakrefcount(each):
                return False
            seen.add(id(each))
            level.append(each)
        objects = gc.get_referents(*level)
        for each in level if array_type is not None else ():  # The collector cannot see inside a NumPy array.
            if issubclass(type(each), array_type):
                if each.dtype.hasobject:
                    return False
                if not (type(each.base) is memoryview and isinstance(each.base.obj, Exporter)):
                    objects.append(each.base)
    return True
