"""Validators and JSON schemas from annotations: pydantic's, taught about base64, arrays and tensors."""

import base64
import binascii
import functools
import itertools
import logging
import typing
from collections.abc import Callable
from typing import Any

import numpy
import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import SchemaValidator, core_schema

logger = logging.getLogger("aiodag.server")

_NOT_SCHEMAS = ("default", "metadata", "expected", "members", "serialization", "config")


def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    # Inside a tuple, because pydantic refuses a config for a type that has its own.
    return pydantic.TypeAdapter(tuple[annotation], config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def validator(annotation: Any, check_size: Callable[[int], None]) -> Callable[[Any], Any] | None:
    """A function that converts a decoded value or raises ValidationError. None if anything goes.

    `check_size` is told the bytes of each array or tensor that it makes.
    """
    if annotation is Any or annotation is object:
        return None
    try:
        schema = _taught(_adapter(annotation).core_schema, _element_type(annotation), check_size)
        # A model's own validator would be used for it otherwise, untaught.
        validate = SchemaValidator(schema, _use_prebuilt=False).validate_python
    except pydantic.PydanticUserError as error:
        logger.warning("inputs of type %s are not checked: %s", annotation, error.message)
        return None
    return lambda value: validate((value,))[0]


def _taught(schema: Any, element_type: Any, check_size: Callable[[int], None]) -> Any:
    if isinstance(schema, list | tuple):
        return type(schema)(_taught(each, element_type, check_size) for each in schema)
    if not isinstance(schema, dict):
        return schema
    kind = schema.get("type")
    is_schema = isinstance(kind, str)
    taught: Any = {
        key: value if is_schema and key in _NOT_SCHEMAS else _taught(value, element_type, check_size)
        for key, value in schema.items()
    }
    if kind == "list":
        taught["fail_fast"] = True  # A million wrong items would make a million errors.
    elif kind == "bytes":
        return core_schema.no_info_before_validator_function(_from_base64, taught, ref=taught.pop("ref", None))
    elif kind == "is-instance" and (convert := _converter(schema["cls"], element_type)):
        return core_schema.no_info_plain_validator_function(
            functools.partial(_sized, convert, check_size), ref=schema.get("ref")
        )
    return taught


def _sized(convert: Callable[[Any], Any], check_size: Callable[[int], None], value: Any) -> Any:
    tensor = convert(value)
    check_size(tensor.nbytes)
    return tensor


def _element_type(annotation: Any) -> Any:
    """The dtype that `NDArray[...]` names within `annotation`, if there is exactly one."""

    def named(annotation: Any) -> set[Any]:
        if isinstance(annotation, type) and issubclass(annotation, numpy.generic):
            return {annotation} if annotation in numpy.sctypeDict.values() else set()
        return set().union(*map(named, typing.get_args(annotation)))

    found = named(annotation)
    return found.pop() if len(found) == 1 else None


def _converter(cls: Any, element_type: Any) -> Callable[[Any], Any] | None:
    if cls is numpy.ndarray:
        return functools.partial(_to_array, element_type)
    return _to_tensor if (cls.__module__, cls.__name__) == ("torch", "Tensor") else None


def _from_base64(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # Wrapped lines, the URL-safe alphabet and missing padding are all in common use.
    text = "".join(value.split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("bytes must be written in base64") from None


def _to_array(element_type: Any, value: Any) -> Any:
    if not hasattr(value, "dtype") and not _holds_only_numbers(value):
        raise ValueError("expected nested lists of numbers, of equal lengths")
    try:
        array = numpy.asarray(value)
        if element_type is not None and array.dtype.kind == "c" and numpy.dtype(element_type).kind != "c":
            raise ValueError(f"complex numbers do not fit {numpy.dtype(element_type)}")
        with numpy.errstate(invalid="ignore"):  # What does not fit is refused below.
            converted = array if element_type is None else array.astype(element_type)
    except (TypeError, OverflowError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    if converted.dtype == object:
        raise ValueError("a whole number does not fit 64 bits")
    if converted is not array and converted.dtype.kind in "biu" and not numpy.array_equal(converted, array):
        raise ValueError(f"the numbers do not all fit {converted.dtype}")
    return converted


def _holds_only_numbers(value: Any) -> bool:
    """Checked before numpy sees it, which pads every string in a list to the longest, and unrolls arrays in it."""
    level = [value]
    while (kinds := set(map(type, level))) and kinds <= {list, tuple}:
        if len(set(map(len, level))) > 1:
            return False
        level = list(itertools.chain.from_iterable(level))
    return kinds <= {bool, int, float}


def _to_tensor(value: Any) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        return value
    array = _to_array(None, value)
    try:
        tensor = torch.from_numpy(array)
    except TypeError:
        raise ValueError(f"a tensor cannot hold values of type {array.dtype}") from None
    return tensor.float() if array is not value and tensor.is_floating_point() else tensor


class _Generator(GenerateJsonSchema):
    def bytes_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64"}

    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        if _converter(schema["cls"], None):
            return {"type": "array", "items": {}, "format": "tensor", "description": "nested lists of numbers"}
        return {}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def json_schema(annotation: Any, mode: JsonSchemaMode = "validation") -> dict[str, Any]:
    """It holds no references, so that it can stand anywhere in any OpenAPI document."""
    try:
        schema = _adapter(annotation).json_schema(schema_generator=_Generator, mode=mode, ref_template="{model}")
    except pydantic.PydanticUserError:
        return {}
    return dict(inlined(schema["prefixItems"][0], schema.get("$defs", {})))


def inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """With each reference replaced by the definition that it names."""
    if isinstance(schema, list):
        return [inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    own = {key: inlined(value, definitions) for key, value in schema.items() if key not in ("$ref", "discriminator")}
    if "$ref" not in schema:
        return own
    # A type that holds itself is cut off where it recurs.
    others = {name: each for name, each in definitions.items() if name != schema["$ref"]}
    return inlined(definitions.get(schema["$ref"], {}), others) | own
