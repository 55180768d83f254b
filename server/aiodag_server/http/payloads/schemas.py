"""Makes validators and JSON schemas from annotations. They are pydantic's, extended to base64, arrays and tensors."""

import base64
import binascii
import functools
import itertools
import typing
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import SchemaValidator, core_schema

from aiodag.client import wire
from aiodag_server.http.offloading import is_offloaded, pause, slices
from aiodag_server.http.payloads import arrays, images
from aiodag_server.http.problems import logger

_NOT_SCHEMAS = ("default", "metadata", "expected", "members", "serialization", "config")
_SEQUENCES = ("list", "tuple", "set", "frozenset")
_MOST_FIELDS = 4096
_ITEMS_AT_ONCE = 512
_BASE64_PIECE = 1 << 20

Validator = Callable[..., Any]
"""A validator converts a decoded value or raises ValidationError. With `by_name`, fields need not use their aliases."""


def adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    # Inside a tuple, because pydantic refuses a config for a type that has its own.
    with warnings.catch_warnings():
        # It has no use for the default and the alias of a parameter's Field, which aiodag applies itself.
        warnings.simplefilter("ignore", pydantic.warnings.UnsupportedFieldAttributeWarning)
        return pydantic.TypeAdapter(tuple[annotation], config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def validator(annotation: Any, check_size: Callable[[int], None]) -> Validator | None:
    """Return None if the annotation admits any value.

    The validator tells `check_size` the bytes of each array or tensor that it makes.
    """
    if annotation is Any or annotation is object:
        return None
    try:
        extend = functools.partial(_extended, _element_type(annotation), check_size)
        schema = adapter(annotation).core_schema
        # Otherwise a model's own validator would be used, which lacks the extensions.
        at_once = SchemaValidator(rewritten(schema, extend), _use_prebuilt=False)
        is_strict = any(part.get("config", {}).get("strict") for part in parts_of(schema))
        pausing = rewritten(schema, lambda part, in_union: _pausing(extend(part, in_union), in_union or is_strict))
        in_steps = SchemaValidator(pausing, _use_prebuilt=False)
    except pydantic.PydanticUserError as error:
        logger.warning("inputs of type %s are not checked: %s", annotation, error.message)
        return None

    def validate(value: Any, by_name: bool = False) -> Any:
        return (in_steps if is_offloaded() else at_once).validate_python((value,), by_name=by_name or None)[0]

    return validate


def rewritten(schema: Any, rewrite: Callable[[Any, bool], Any], in_union: bool = False) -> Any:
    """Pass each part of a core schema through `rewrite`, which also learns whether the part may be a union's choice."""
    if isinstance(schema, list | tuple):
        return type(schema)(rewritten(each, rewrite, in_union) for each in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(kind := schema.get("type"), str):  # It maps names to fields.
        return {key: rewritten(value, rewrite, in_union) for key, value in schema.items()}
    inside = in_union or "union" in kind or kind == "definitions"  # A definition may be referred to from anywhere.
    inner = {key: each if key in _NOT_SCHEMAS else rewritten(each, rewrite, inside) for key, each in schema.items()}
    return rewrite(inner, in_union)


def parts_of(schema: Any) -> Iterator[Any]:
    """Yield a core schema, and every schema inside it."""
    if isinstance(schema, dict):
        if is_schema := isinstance(schema.get("type"), str):
            yield schema
        schema = [each for key, each in schema.items() if not (is_schema and key in _NOT_SCHEMAS)]
    for each in schema if isinstance(schema, list | tuple) else ():
        yield from parts_of(each)


def _before(function: Callable[[Any], Any], schema: Any) -> Any:
    return core_schema.no_info_before_validator_function(function, schema, ref=schema.pop("ref", None))


def _extended(element_type: Any, check_size: Callable[[int], None], schema: Any, _: bool) -> Any:
    kind = schema["type"]
    if kind in (*_SEQUENCES, "dict"):
        return schema | {"fail_fast": True}  # A million wrong items would make a million errors.
    if kind in ("model", "typed-dict", "dataclass") and _forbids_extras(schema):
        return _before(_few_fields, schema)  # So would a million unknown fields.
    if kind == "bytes":
        return _before(_from_base64, schema)
    if kind == "is-instance" and images.is_image_class(schema["cls"]):
        return core_schema.no_info_plain_validator_function(_to_image, ref=schema.get("ref"))
    if kind == "is-instance" and (convert := _converter(schema["cls"], element_type)):
        return core_schema.no_info_plain_validator_function(
            functools.partial(_sized, convert, check_size), ref=schema.get("ref")
        )
    return schema


def _forbids_extras(schema: Any) -> bool:
    return "forbid" in (schema.get("extra_behavior"), schema.get("config", {}).get("extra_fields_behavior"))


def _few_fields(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > _MOST_FIELDS:
        raise ValueError(f"it has {len(value)} fields, and unknown ones are not permitted")
    return value


def _pausing(schema: Any, needs_exact_types: bool) -> Any:
    """Pydantic's core holds the GIL until it calls Python, so each container calls `pause`."""
    if schema["type"] in _SEQUENCES and not (needs_exact_types or schema.get("strict")):
        return _before(_with_pauses, schema)
    if schema["type"] == "dict":
        return schema | {"values_schema": _before(_paused, schema.get("values_schema") or core_schema.any_schema())}
    if schema["type"] in (*_SEQUENCES, "model", "typed-dict", "dataclass"):
        return _before(_paused, schema)
    return schema


def _paused(value: Any) -> Any:
    pause()
    return value


def _with_pauses(value: Any) -> Any:
    """A long list becomes an iterator. A strict model would refuse that, and a union might pick another choice."""
    if not (type(value) is list or wire.has_rows(value)) or len(value) <= _ITEMS_AT_ONCE:
        return _paused(value)
    return itertools.chain.from_iterable(slices(value, _ITEMS_AT_ONCE))


def _sized(convert: Callable[[Any], Any], check_size: Callable[[int], None], value: Any) -> Any:
    tensor = convert(value)
    check_size(tensor.nbytes)
    return tensor


def _element_type(annotation: Any) -> Any:
    """Return the dtype that `NDArray[...]` names within `annotation`, if there is exactly one."""

    def named(annotation: Any) -> set[Any]:
        if isinstance(annotation, type) and issubclass(annotation, numpy.generic):
            return {annotation} if annotation in numpy.sctypeDict.values() else set()
        return set().union(*map(named, typing.get_args(annotation)))

    found = named(annotation)
    return found.pop() if len(found) == 1 else None


def _converter(cls: Any, element_type: Any) -> Callable[[Any], Any] | None:
    if cls is numpy.ndarray:
        return functools.partial(arrays.to_array, element_type)
    return arrays.to_tensor if (cls.__module__, cls.__name__) == ("torch", "Tensor") else None


def _to_image(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("data:"):
        value = value.partition(",")[2]
    return images.open_image(_from_base64(value))


def _from_base64(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # Wrapped lines, the URL-safe alphabet and missing padding are all in common use.
    text = "".join(_paused("".join(piece.split())) for piece in _pieces(value))
    pieces = _pieces(text + "=" * (-len(text) % 4))
    try:
        if any(each.endswith("=") for each in pieces[:-1]):
            raise binascii.Error
        return b"".join(_paused(base64.b64decode(each, altchars=b"-_", validate=True)) for each in pieces)
    except (binascii.Error, ValueError):
        raise ValueError("bytes must be written in base64") from None


def _pieces(text: str) -> list[str]:
    return [text[at : at + _BASE64_PIECE] for at in range(0, len(text), _BASE64_PIECE)]


class _Generator(GenerateJsonSchema):
    def bytes_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64"}

    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        if images.is_image_class(schema["cls"]):
            return {"type": "string", "contentEncoding": "base64", "contentMediaType": "image/*"}
        if _converter(schema["cls"], None):
            return {"type": "array", "items": {}, "format": "tensor", "description": "nested lists of numbers"}
        return {}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def json_schema(annotation: Any, mode: JsonSchemaMode = "validation") -> dict[str, Any]:
    """The schema holds no references, so that it can stand anywhere in any OpenAPI document."""
    try:
        schema = adapter(annotation).json_schema(schema_generator=_Generator, mode=mode, ref_template="{model}")
    except pydantic.PydanticUserError:
        return {}
    return dict(inlined(schema["prefixItems"][0], schema.get("$defs", {})))


def inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """Return the schema with each reference replaced by the definition that it names."""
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
