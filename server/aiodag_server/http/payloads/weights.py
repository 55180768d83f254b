"""Estimates how long a value takes to encode, and how much memory it holds, without visiting all of a large one."""

import dataclasses
import itertools
import math
import numbers
import operator
import sys
from typing import Any, Final

_NUMBERS: Final = frozenset((int, float, bool, type(None)))
COLLECTIONS: Final = (list, tuple, set, frozenset)
BYTES_PER_NUMBER: Final = 64
"""This many bytes of text, or of an array in binary, take as long to encode as one number."""


def weight_of(value: Any, limit: float, array_cost: float) -> float:
    """Return how many numbers take as long to encode as `value`. The counting stops once it is past `limit`."""
    # Compiled recursion has no limit, and a result may hold itself.
    total, pending = 0.0, [value]
    while pending and total <= limit:
        value = pending.pop()
        if (kind := type(value)) in _NUMBERS:
            total += 1
        elif kind is str or kind is bytes or kind is bytearray:
            total += 1 + len(value) / BYTES_PER_NUMBER
        elif (parts := value.values() if kind is dict else value if kind is list else _parts(value)) is not None:
            total += 4 + len(parts)
            if total <= limit:
                for part in parts:
                    if type(part) not in _NUMBERS:
                        pending.append(part)
        elif is_image(value):  # It is compressed, in any format. Pickling it is only a copy.
            total += 3.0 * value.width * value.height if array_cost else 1.0
        else:
            shape = _shape(value)
            total += 1.0 if shape is None else array_cost * sum(itertools.accumulate(shape, operator.mul))
    return total


def is_image(value: Any) -> bool:
    """An image can exist only once Pillow has been imported."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _shape(value: Any) -> list[int] | None:
    """Return None unless it is an array. A user's own object may have a `shape` that is anything."""
    shape = None if getattr(value, "is_nested", False) else getattr(value, "shape", None)
    if isinstance(shape, tuple) and all(isinstance(each, numbers.Integral) for each in shape):
        return [int(each) for each in shape]
    return None


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, COLLECTIONS):
        return value
    if hasattr(value, "model_dump"):
        return vars(value).values()
    return fields_of(value).values() if is_record(value) else None


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def size_of(value: Any, samples: int = 1024) -> int:
    """Estimate a value's size in bytes. A long container is judged by its first entries."""
    if (shape := _shape(value)) is not None:
        return 100 + int(math.prod(shape) * getattr(getattr(value, "dtype", None), "itemsize", 8))
    if is_image(value):
        return int(4 * value.width * value.height)
    if (parts := _parts(value)) is None and hasattr(value, "__dict__"):
        parts = vars(value).values()
    if not (parts and samples):
        return sys.getsizeof(value)
    first = list(itertools.islice(parts, min(samples, 32)))
    size = sum(size_of(each, samples // (len(first) + 1)) for each in first)
    return sys.getsizeof(value) + size * len(parts) // len(first)
