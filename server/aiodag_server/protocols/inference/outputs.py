"""Turns a graph's results into the Open Inference Protocol's tensors."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy

from aiodag.client import wire
from aiodag_server.http.payloads import formats
from aiodag_server.protocols.base import in_slices
from aiodag_server.protocols.inference.tensors import DTYPES, Tensor, filled, flattened

_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_ENTRY_WEIGHT = 32
"""An entry that is not a plain number or text takes about as long as so many that are."""
_EXACT_INTEGERS = 2**53
"""Beyond this, a float64 cannot tell a whole number from the next."""


async def from_result(value: Any, declared: str | None) -> Tensor:
    """What no tensor can hold becomes BYTES, each element the JSON of one entry."""
    tensor = await _regular(value)
    if tensor is None:
        entries = value if isinstance(value, list | tuple) else [value]
        texts = await filled(entries, object, lambda some: [formats.encode_json(each) for each in some], _ENTRY_WEIGHT)
        return Tensor("BYTES", texts)
    if hasattr(value, "shape"):
        return tensor
    array = numpy.atleast_1d(tensor.array)
    # Python's values do not always show their type: an empty list, or a 0 that stands for a float.
    if declared and (not array.size or ((declared, tensor.datatype) == ("FP64", "INT64") and _fits_floats(array))):
        return Tensor(declared, array.astype(DTYPES.get(declared, object)))
    return Tensor(tensor.datatype, array)


async def _regular(value: Any) -> Tensor | None:
    if isinstance(value, list | tuple):
        return await _from_lists(value)
    if isinstance(value, str | bytes | bytearray):
        return await _reshaped([value], ())
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if hasattr(value, "get_mask"):
            return None
        value = wire.dense(value)
        if value.dtype is torch.bfloat16:
            return Tensor("BF16", value.float().numpy(force=True))
        value = value.numpy(force=True)
    if not isinstance(value, int | float | numpy.ndarray | numpy.generic) or numpy.ma.is_masked(value):
        return None
    array = numpy.asarray(value)
    if array.dtype.kind in "OSU" and isinstance(value, numpy.ndarray):
        return await _reshaped(array.reshape(-1), array.shape) if array.size else Tensor("BYTES", array.astype(object))
    return Tensor(name, array) if (name := _DATATYPES.get(array.dtype.newbyteorder("<"))) else None


async def _reshaped(entries: Any, shape: tuple[int, ...]) -> Tensor | None:
    tensor = await _from_lists(entries)
    return tensor and Tensor(tensor.datatype, tensor.array.reshape((*shape, *tensor.array.shape[1:])))


async def _from_lists(nested: Any) -> Tensor | None:
    if (found := await flattened(nested)) is None:
        return None
    shape, elements, kinds = found
    if kinds <= {bool, int, float}:
        tensor = await _from_numbers(elements, kinds)
    elif all(issubclass(each, str | bytes | bytearray) for each in kinds):
        tensor = Tensor("BYTES", await filled(elements, object, lambda some: [_as_bytes(each) for each in some]))
    else:
        tensor = await _stacked(elements)
    return tensor and Tensor(tensor.datatype, tensor.array.reshape((*shape, *tensor.array.shape[1:])))


def _as_bytes(text: str | bytes | bytearray) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(text)


async def _from_numbers(elements: Any, kinds: set[type]) -> Tensor | None:
    if int not in kinds:
        datatypes = ["BOOL" if kinds == {bool} else "FP64"]
    elif float not in kinds:
        datatypes = ["INT64", "UINT64"]
    else:
        datatypes = ["FP64"]
        async for some in in_slices(elements):
            if any(type(each) is int and abs(each) > _EXACT_INTEGERS for each in some):
                return None
    for datatype in datatypes:
        with contextlib.suppress(OverflowError):
            return Tensor(datatype, await filled(elements, DTYPES[datatype]))
    return None


async def _stacked(entries: Any) -> Tensor | None:
    rows = []
    async for some in in_slices(entries, _ENTRY_WEIGHT):
        for entry in some:
            if (row := await _regular(entry)) is None:
                return None
            rows.append(row)
            if (row.array.shape, row.datatype == "BYTES") != (rows[0].array.shape, rows[0].datatype == "BYTES"):
                return None
    datatypes = {row.datatype for row in rows}
    dtype = numpy.result_type(*{row.array.dtype for row in rows})
    array, index = numpy.empty((len(rows), *rows[0].array.shape), dtype), 0
    async for some in in_slices(rows, _ENTRY_WEIGHT):
        for row in some:
            if dtype.kind == "f" and row.array.dtype.kind in "iu" and not _fits_floats(row.array):
                return None
            array[index, ...] = row.array
            index += 1
    return Tensor(datatypes.pop() if len(datatypes) == 1 else _DATATYPES[dtype], array)


def _fits_floats(integers: Any) -> bool:
    return int(integers.min(initial=0)) >= -_EXACT_INTEGERS and int(integers.max(initial=0)) <= _EXACT_INTEGERS
