"""The Open Inference Protocol's tensors, in JSON and in binary, to and from Python values."""

from __future__ import annotations

import math
import struct
import sys
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy

from aiodag_server import formats
from aiodag_server.decoding import Decoder, check_shape
from aiodag_server.problems import Problem

_DTYPES = {
    "BOOL": numpy.dtype("?"),
    **{f"UINT{8 * size}": numpy.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": numpy.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": numpy.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "u": {int}, "i": {int}, "f": {int, float}}
_LENGTH = struct.Struct("<I")


class Input(msgspec.Struct):
    name: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=32)]
    datatype: str
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


@dataclass(frozen=True)
class Tensor:
    datatype: str
    array: Any
    """BYTES are objects, and BF16, which numpy lacks, is float32."""

    def binary(self) -> bytes:
        if self.datatype == "BYTES":
            return b"".join(_LENGTH.pack(len(each)) + each for each in self.array.flat)
        if self.datatype == "BF16":
            return bytes((numpy.ascontiguousarray(self.array).view("<u4") >> 16).astype("<u2").tobytes())
        return bytes(self.array.astype(_DTYPES[self.datatype], copy=False).tobytes())

    def json(self, name: str) -> list[Any]:
        if self.datatype != "BYTES":
            return list(self.array.ravel().tolist())
        try:
            return [each.decode() for each in self.array.flat]
        except UnicodeDecodeError:
            raise Problem(400, f"{name}: it is not UTF-8 text, so ask for it with binary_data") from None


def read_input(given: Input, binary: memoryview | None, decoder: Decoder) -> Tensor:
    try:
        if given.datatype not in (*_DTYPES, "BYTES", "BF16"):
            raise ValueError(f"{given.datatype[:40]!r} is not a datatype")
        check_shape(given.shape)
        if binary is None and given.data is None:
            raise ValueError("it has neither data nor a binary_data_size")
        if binary is not None:
            decoder.check_size(len(binary))
        flat = _from_json(given) if binary is None else _from_binary(given.datatype, binary, math.prod(given.shape))
        if binary is None:
            decoder.check_size(sum(map(len, flat)) if given.datatype == "BYTES" else flat.nbytes)
        if flat.size != math.prod(given.shape):
            raise ValueError(f"{flat.size} elements do not fill the shape {given.shape}")
        return Tensor(given.datatype, flat.reshape(given.shape))
    except (ValueError, ArithmeticError, struct.error) as error:
        raise Problem(400, f"{given.name[:200]}: {error}") from None


def _from_json(given: Input) -> Any:
    elements: Any = given.data
    while elements and all(type(each) is list for each in elements):
        if len(set(map(len, elements))) > 1:
            raise ValueError("its rows differ in length")
        elements = [each for row in elements for each in row]
    dtype = _DTYPES.get(given.datatype, _DTYPES["FP32"])
    if wrong := set(map(type, elements)) - ({str} if given.datatype == "BYTES" else _JSON_TYPES[dtype.kind]):
        raise ValueError(f"{given.datatype} data cannot hold a {wrong.pop().__name__}")
    with numpy.errstate(over="raise"):
        return (
            _objects([each.encode() for each in elements])
            if given.datatype == "BYTES"
            else numpy.array(elements, dtype)
        )


def _from_binary(datatype: str, data: memoryview, count: int) -> Any:
    if datatype == "BF16":
        return (numpy.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    if datatype == "BOOL":
        return numpy.frombuffer(data, "u1") != 0
    if datatype != "BYTES":
        return numpy.frombuffer(data, _DTYPES[datatype]).copy()
    elements: list[bytes] = []
    at = 0
    while at < len(data):
        if len(elements) == count:
            raise ValueError(f"its binary data holds more than the {count} elements of its shape")
        start = at + _LENGTH.size
        if start > len(data) or (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
            raise ValueError(f"element {len(elements)} runs past the end of its binary data")
        elements.append(bytes(data[start:at]))
    return _objects(elements)


def _objects(elements: list[Any]) -> Any:
    return numpy.fromiter(elements, object, len(elements))


def to_argument(name: str, tensor: Tensor, schema: dict[str, Any], decoder: Decoder) -> Any:
    """In the form that the input's JSON schema describes. An array if it describes none."""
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
    if tensor.datatype == "BYTES" and "contentEncoding" not in element:
        try:
            texts = [each.decode() for each in array.flat]
        except UnicodeDecodeError as error:
            raise Problem(400, f"{name}: it is not UTF-8 text: {error}") from None
        values = [_from_json_text(name, each, decoder) for each in texts] if element.get("type") == "object" else texts
        array = _objects(values).reshape(array.shape)
    return array.item() if wants_one else numpy.atleast_1d(array).tolist()


def _from_json_text(name: str, text: str, decoder: Decoder) -> Any:
    try:
        return decoder.decode(text.encode(), formats.JSON)
    except Problem as problem:
        raise Problem(400, f"{name}: each element must be a JSON object, but {problem}") from None


def element_schema(schema: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """How deep its arrays are nested, and what they hold."""
    depth = 0
    while (schema := schema.get("anyOf", [schema])[0]).get("type") == "array":
        depth, schema = depth + 1, schema.get("items") or {}
    return depth, schema


def describe(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    depth, element = element_schema(schema)
    known = {"integer": "INT64", "number": "FP64", "boolean": "BOOL", None: "FP32"}
    shape = [-1] * depth or [1 if "type" in element else -1]
    return {"name": name, "datatype": known.get(element.get("type"), "BYTES"), "shape": shape}


def from_result(value: Any, declared: str | None) -> Tensor:
    """What no tensor can hold becomes BYTES, each element the JSON of one entry."""
    tensor = _regular(value)
    if tensor is None:
        entries = value if isinstance(value, list | tuple) else [value]
        return Tensor("BYTES", _objects([formats.encode_json(each) for each in entries]))
    if hasattr(value, "shape"):
        return tensor
    array = numpy.atleast_1d(tensor.array)
    # Python's values do not always show their type: an empty list, or a 0 that stands for a float.
    if declared and (not array.size or (declared, tensor.datatype) == ("FP64", "INT64")):
        return Tensor(declared, array.astype(_DTYPES.get(declared, object)))
    return Tensor(tensor.datatype, array)


def _regular(value: Any) -> Tensor | None:
    if isinstance(value, str | bytes | bytearray):
        return Tensor("BYTES", _objects([value.encode() if isinstance(value, str) else bytes(value)]).reshape(()))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:
            return Tensor("BF16", value.float().numpy())
        value = value.numpy(force=True)
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "OSU":
        return _regular(value.tolist()) if value.size else Tensor("BYTES", value.astype(object))
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float}:
        rows = [row for each in value if (row := _regular(each))]
        if len(rows) < len(value) or len({(row.array.shape, row.datatype == "BYTES") for row in rows}) > 1:
            return None
        array = numpy.stack([row.array for row in rows])
        is_uniform = len({row.datatype for row in rows}) == 1
        return Tensor(rows[0].datatype if is_uniform else _DATATYPES[array.dtype], array)
    if not isinstance(value, list | tuple | int | float | numpy.ndarray | numpy.generic):
        return None
    array = numpy.asarray(value)
    return Tensor(name, array) if (name := _DATATYPES.get(array.dtype.newbyteorder("<"))) else None
