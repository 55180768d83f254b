"""Turns nested lists of numbers into arrays and tensors. A number that does not fit is refused, never changed."""

import itertools
from typing import Any

import numpy

from aiodag_server.http.offloading import slices

_NOT_NUMBERS = "expected nested lists of numbers, of equal lengths"


def to_array(element_type: Any, value: Any) -> Any:
    try:
        array = numpy.asarray(value) if hasattr(value, "dtype") else _from_lists(value, element_type)
        return array if element_type is None else _converted(array, numpy.dtype(element_type))
    except (TypeError, OverflowError, RuntimeError) as error:
        raise ValueError(str(error)) from None


def to_tensor(value: Any) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        return value
    array = to_array(None, value)
    if array is not value and array.dtype.kind == "f":
        array = _converted(array, numpy.dtype("float32"))
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise ValueError(f"a tensor cannot hold values of type {array.dtype}") from None


def _converted(array: Any, dtype: Any) -> Any:
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"complex numbers do not fit {dtype}")
    with numpy.errstate(invalid="ignore", over="ignore"):  # What does not fit is refused below.
        converted = array.astype(dtype)
    if dtype.kind in "biu":
        fits = numpy.array_equal(converted, array)
    else:  # Rounding is what a float is for, but a finite number must stay finite.
        fits = dtype.kind not in "fc" or array.dtype.kind not in "biufc" or _infinities(converted) == _infinities(array)
    if not fits:
        raise ValueError(f"the numbers do not all fit {dtype}")
    return converted


def _infinities(array: Any) -> int:
    return int(numpy.count_nonzero(numpy.isinf(array)))


def _from_lists(value: Any, element_type: Any) -> Any:
    """Check the lists before numpy sees them.

    It would pad every string in a list to the longest, and unroll any arrays in it.
    """
    shape: list[int] = []
    level = [value]
    while (kinds := _kinds(level)) and kinds <= {list, tuple}:
        shape.append(len(level[0]))
        if any(set(map(len, some)) != {shape[-1]} for some in slices(level)):
            raise ValueError(_NOT_NUMBERS)
        level = level[0] if len(level) == 1 else _joined(level)
    if not kinds <= {bool, int, float}:
        raise ValueError(_NOT_NUMBERS)
    dtypes = ["float64"] if float in kinds or not kinds else ["int64", "uint64"] if int in kinds else ["bool"]
    if element_type is not None and numpy.dtype(element_type).kind in "fc":
        dtypes.append("float64")
    for dtype in dtypes:
        try:
            return _filled(level, dtype).reshape(shape)
        except OverflowError:
            continue
    raise ValueError("a whole number does not fit 64 bits")


def _kinds(level: Any) -> set[type]:
    return set().union(*(map(type, some) for some in slices(level)))


def _joined(level: Any) -> list[Any]:
    joined = []
    for some in slices(itertools.chain.from_iterable(level)):
        joined += some
    return joined


def _filled(numbers: Any, dtype: str) -> Any:
    array, start = numpy.empty(len(numbers), dtype), 0
    for some in slices(numbers):
        array[start : start + len(some)] = numpy.array(some, dtype)
        start += len(some)
    return array
