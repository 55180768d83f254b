"""Turns the Open Inference Protocol's tensors, in JSON or binary, into a graph's arguments."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
import sys
from typing import Annotated, Any

import msgspec
import numpy

from aiodag_server.http.payloads import formats
from aiodag_server.http.payloads.decoding import Decoder, check_shape
from aiodag_server.http.problems import Problem
from aiodag_server.protocols.base import in_slices
from aiodag_server.protocols.inference.tensors import DTYPES, LENGTH, Tensor, element_schema, filled, flattened

_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "u": {int}, "i": {int}, "f": {int, float}}
_BF16_OVERFLOW = float.fromhex("0x1.ffp127")
_MOST_OBJECTS = 1 << 22
"""As Python's objects, elements take up to a hundred times their bytes."""


class Input(msgspec.Struct):
    name: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=32)]
    datatype: str
    data: Any = None
    parameters: dict[str, Any] | None = None


async def read_input(given: Input, binary: memoryview | None, decoder: Decoder) -> Tensor:
    try:
        if given.datatype not in (*DTYPES, "BYTES", "BF16"):
            raise ValueError(f"{given.datatype[:40]!r} is not a datatype")
        check_shape(given.shape)
        count = math.prod(given.shape)
        if given.datatype == "BYTES":
            _check_objects(given.name, count)
        if binary is None:
            flat = await _from_json(given, count, decoder)
        elif given.data:
            raise ValueError("it has both data and a binary_data_size")
        else:
            decoder.check_size(len(binary))
            flat = await _from_binary(given.datatype, binary, count)
        _check_count(flat.size, given.shape)
        return Tensor(given.datatype, flat.reshape(given.shape))
    except (ValueError, ArithmeticError, struct.error) as error:
        raise Problem(400, f"{given.name[:200]}: {error}") from None


def _check_count(count: int, shape: list[int]) -> None:
    if count != math.prod(shape):
        raise ValueError(f"{count} elements do not fill the shape {shape}")


def _check_objects(name: str, count: int) -> None:
    if count > _MOST_OBJECTS:
        raise Problem(413, f"{name[:200]}: it would become {count} Python objects, and the limit is {_MOST_OBJECTS}")


def _rows(shape: list[int]) -> list[int]:
    """Return how many rows there are at each depth."""
    return list(itertools.accumulate(shape, operator.mul))


async def _from_json(given: Input, count: int, decoder: Decoder) -> Any:
    if type(given.data) is not list:
        raise ValueError("it has neither data nor a binary_data_size" if given.data is None else "data must be a list")
    if (found := await flattened(given.data)) is None:
        raise ValueError("its rows differ in length")
    nesting, elements, kinds = found
    dtype = DTYPES.get(given.datatype, DTYPES["FP32"])
    if wrong := kinds - ({str} if given.datatype == "BYTES" else _JSON_TYPES[dtype.kind]):
        raise ValueError(f"{given.datatype} data cannot hold a {wrong.pop().__name__}")
    _check_count(len(elements), given.shape)
    # Dimensions may be merged or split, but rows of another length would be scrambled.
    sent, declared = set(_rows(nesting)) - {1}, set(_rows(given.shape)) - {1}
    if count and not (sent <= declared or declared <= sent):
        raise ValueError(f"its data is nested as {nesting}, but its shape is {given.shape}")
    if given.datatype == "BYTES":
        array = await filled(elements, object, lambda some: [each.encode() for each in some])
        decoder.check_size(sum([sum(map(len, some)) async for some in in_slices(array)]))
        return array
    decoder.check_size(count * dtype.itemsize)
    array = await filled(elements, dtype)
    if given.datatype == "BF16" and count and max(array.max(), -array.min()) >= _BF16_OVERFLOW:
        raise ValueError("a number is too large for BF16")
    return array


async def _from_binary(datatype: str, data: memoryview, count: int) -> Any:
    if datatype == "BF16":
        return (numpy.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    if datatype == "BOOL":
        return numpy.frombuffer(data, "u1") != 0
    if datatype != "BYTES":
        return numpy.frombuffer(data, DTYPES[datatype]).copy()
    elements, at = numpy.empty(count, object), 0
    async for indexes in in_slices(range(count)):
        for index in indexes:
            if at == len(data):
                return elements[:index]
            start = at + LENGTH.size
            if start > len(data) or (at := start + LENGTH.unpack_from(data, at)[0]) > len(data):
                raise ValueError(f"element {index} runs past the end of its binary data")
            elements[index] = bytes(data[start:at])
    if at < len(data):
        raise ValueError(f"its binary data holds more than the {count} elements of its shape")
    return elements


async def to_argument(name: str, tensor: Tensor, schema: dict[str, Any], decoder: Decoder) -> Any:
    """Convert a tensor to the form that the input's JSON schema describes, or to an array if it describes none."""
    options = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    wants_list = any(each.get("type") == "array" for each in options)
    wants_one = tensor.array.size == 1 and any(each.get("type") != "array" for each in options)
    schema = next((each for each in options if (each.get("type") == "array") != wants_one), options[0])
    if not schema.keys() & {"type", "enum"} or schema.get("format") == "tensor":
        if tensor.datatype == "BF16" and (torch := sys.modules.get("torch")):
            return torch.from_numpy(tensor.array).bfloat16()
        return tensor.array
    if not (wants_list or wants_one):
        raise Problem(400, f"{name}: it is one value, but its shape is {list(tensor.array.shape)}")
    array, element = tensor.array, element_schema(schema)[1]
    _check_objects(name, sum(_rows(list(array.shape))))
    if tensor.datatype == "BYTES" and "contentEncoding" not in element:
        read = functools.partial(_from_json_text, name, decoder) if element.get("type") == "object" else bytes.decode
        try:
            values = await filled(array.reshape(-1), object, lambda some: list(map(read, some)), weight=4)
        except UnicodeDecodeError as error:
            raise Problem(400, f"{name}: it is not UTF-8 text: {error}") from None
        array = values.reshape(array.shape)
    return array.item() if wants_one else await _as_lists(numpy.atleast_1d(array))


async def _as_lists(array: Any) -> list[Any]:
    row_size = sum(_rows(list(array.shape[1:])))
    rows: list[Any] = []
    async for some in in_slices(array, 1 + row_size):
        rows += [await _as_lists(some[0])] if len(some) == 1 and row_size else some.tolist()
    return rows


def _from_json_text(name: str, decoder: Decoder, text: bytes) -> Any:
    try:
        return decoder.decode(text, formats.JSON)
    except Problem as problem:
        raise Problem(400, f"{name}: each element must be a JSON object, but {problem}") from None
