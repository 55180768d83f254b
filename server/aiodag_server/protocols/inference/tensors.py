"""These are the Open Inference Protocol's tensors and datatypes."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from aiodag_server.http.problems import Problem
from aiodag_server.protocols.base import in_slices

DTYPES = {
    "BOOL": numpy.dtype("?"),
    **{f"UINT{8 * size}": numpy.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": numpy.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": numpy.dtype(f"<f{size}") for size in (2, 4, 8)},
}
LENGTH = struct.Struct("<I")
"""In binary, each element of BYTES begins with its length."""


@dataclass(frozen=True)
class Tensor:
    datatype: str
    array: Any
    """BYTES are objects, and BF16, which numpy lacks, is float32."""

    async def binary(self) -> list[bytes]:
        """Return the tensor's bytes, in parts."""
        flat = self.array.reshape(-1)
        if self.datatype == "BYTES":
            return [b"".join(LENGTH.pack(len(each)) + each for each in some) async for some in in_slices(flat)]
        if self.datatype == "BF16":
            return [(numpy.ascontiguousarray(flat).view("<u4") >> 16).astype("<u2").tobytes()]
        return [flat.astype(DTYPES[self.datatype], copy=False).tobytes()]

    async def json(self, name: str) -> Any:
        """Return the elements in one flat list."""
        flat = self.array.reshape(-1)
        if self.datatype != "BYTES":
            # It would be written as null, which clients read as NaN.
            if flat.dtype.kind == "f" and numpy.isinf(flat).any():
                raise Problem(400, f"{name}: JSON cannot hold its infinite values, so ask for it with binary_data")
            return flat
        try:
            return [each.decode() async for some in in_slices(flat) for each in some]
        except UnicodeDecodeError:
            raise Problem(400, f"{name}: it is not UTF-8 text, so ask for it with binary_data") from None


def objects(elements: list[Any]) -> Any:
    return numpy.fromiter(elements, object, len(elements))


async def flattened(nested: Any) -> tuple[list[int], Any, set[type]] | None:
    """Return the shape of nested lists, their elements and those elements' types, or None if rows differ in length."""
    shape, level = [len(nested)], nested
    while True:
        kinds: set[type] = set()
        async for some in in_slices(level):
            kinds.update(map(type, some))
        if not (kinds and all(issubclass(each, list | tuple) for each in kinds)):
            return shape, level, kinds
        shape.append(width := len(level[0]))
        inner: list[Any] = []
        async for some in in_slices(level, width):
            if set(map(len, some)) != {width}:
                return None
            inner += itertools.chain.from_iterable(some)
        level = inner


async def filled(elements: Any, dtype: Any, convert: Callable[[Any], Any] = list, weight: int = 1) -> Any:
    """Return a flat array of them, each slice passed through `convert`. A number out of its range raises."""
    array, start = numpy.empty(len(elements), dtype), 0
    async for some in in_slices(elements, weight):
        values = convert(some)
        with numpy.errstate(over="raise"):
            array[start : start + len(some)] = objects(values) if array.dtype == object else numpy.array(values, dtype)
        start += len(some)
    return array


def element_schema(schema: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Return how deep its arrays are nested, and what they hold."""
    depth = 0
    while (schema := schema.get("anyOf", [schema])[0]).get("type") == "array":
        depth, schema = depth + 1, schema.get("items") or {}
    return depth, schema


def describe(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    depth, element = element_schema(schema)
    known = {"integer": "INT64", "number": "FP64", "boolean": "BOOL", None: "FP32"}
    shape = [-1] * depth or [1 if "type" in element else -1]
    return {"name": name, "datatype": known.get(element.get("type"), "BYTES"), "shape": shape}
