"""Turns a request's body and query into the arguments of a graph, converted to their annotated types."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs

import msgspec
import pydantic
from pydantic.fields import FieldInfo

import aiodag
from aiodag.client import wire
from aiodag_server.http.context import RequestContext
from aiodag_server.http.offloading import is_offloaded
from aiodag_server.http.payloads import formats, large_msgpack, schemas
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.payloads.prepickling import prepickled
from aiodag_server.http.problems import Problem

_ARGUMENTS_HEADER = wire.ARGUMENTS_HEADER.encode()
_MOST_ERRORS = 10


class Arguments:
    def __init__(self, plan: aiodag.Plan, decoder: Decoder) -> None:
        self._decoder = decoder
        self._inputs = inputs = plan.inputs
        self._positional = [each for each in inputs if each.position is not None]
        self._keywords = {each.keyword: each for each in inputs if each.keyword is not None}
        self.schemas = {each.name: _input_schema(each) for each in inputs}
        validators = {each.name: _validator(each, decoder) for each in inputs}
        places = [*enumerate(self._positional), *self._keywords.items()]
        self._validators: list[tuple[Any, schemas.Validator]] = [
            (key, validate) for key, each in places if (validate := validators[each.name]) is not None
        ]
        """An input's validator is listed with its position and with its keyword."""
        self._aliases = {alias: name for name, each in self._keywords.items() if (alias := _alias(each.annotation))}
        self._takes_lists = any(map(_holds_list, self.schemas.values()))
        """This is true if an array that is sent in binary may have to be taken apart."""
        required = [each for each in inputs if each.required]
        takes_bytes = len(required) == 1 and _admits(self.schemas[required[0].name], "contentEncoding", "base64")
        self.raw_input = required[0] if takes_bytes else None

    def body_schema(self) -> dict[str, Any]:
        if self._inputs.bare:
            return self.schemas[self._positional[0].name]
        if not self.query_schemas() and len(self._keywords) == len(self._inputs):
            required = [name for name, each in self._keywords.items() if each.required]
            return {"type": "object", "properties": self.schemas, "required": required, "additionalProperties": False}
        items = [self.schemas[each.name] for each in self._positional]
        least = sum(each.required for each in self._positional)
        return {"type": "array", "prefixItems": items, "minItems": least, "maxItems": len(items)}

    def query_schemas(self) -> dict[str, Any]:
        """Return the schemas of the keywords that have no place in the body."""
        if len(self._keywords) == len(self._inputs):
            return {}
        return {name: self.schemas[name] for name, each in self._keywords.items() if each.position is None}

    def is_slow_to_parse(self, context: RequestContext, body: bytes) -> bool:
        """Say whether a large body is worth offloading. A file, or a few tensors in binary, only has to be copied."""
        media_type = formats.body_format(context.content_type)
        if media_type == formats.MSGPACK:
            return self._takes_lists or large_msgpack.holds_many_values(body)
        return media_type == formats.JSON

    def parse(self, context: RequestContext, body: bytes) -> tuple[list[Any], dict[str, Any]]:
        """Return the checked arguments that a request's body and query give."""
        media_type = formats.body_format(context.content_type)
        is_from_python_client = _ARGUMENTS_HEADER in context.headers
        if media_type == formats.RAW or not body:
            args, kwargs = self._from_undecoded(body, media_type)
        else:
            value = self._decoder.decode(body, media_type)
            if is_from_python_client:
                args, kwargs = _from_pair(value)
            elif self._inputs.bare:
                args, kwargs = [value], {}
            elif type(value) in (dict, list):
                args, kwargs = ([], value) if type(value) is dict else (value, {})
            else:
                raise Problem(422, f"the body must be an object of keywords or an array of arguments: ({self._inputs})")
        if self._keywords and (query := context.scope["query_string"]):
            self._add_query(kwargs, query)
        # The Python client sends a model's fields under their own names.
        return self.checked(args, kwargs, by_name=is_from_python_client)

    def checked(
        self, args: list[Any], kwargs: dict[str, Any], by_name: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        """Convert the arguments in place to their annotated types, or raise a Problem that names the wrong fields."""
        if self._aliases:
            self._resolve_aliases(kwargs)
        try:
            self._inputs.match(args, kwargs)
        except TypeError as error:
            raise Problem(422, str(error)[:1000]) from None
        errors: list[dict[str, str]] = []
        count = len(args)
        for key, validate in self._validators:
            if key < count if type(key) is int else key in kwargs:
                values: Any = args if type(key) is int else kwargs
                try:
                    values[key] = validate(values[key], by_name)
                except pydantic.ValidationError as error:
                    errors += self._field_errors(key, error)
        if errors:
            raise Problem(422, "; ".join(f"{each['field']}: {each['detail']}" for each in errors), errors=errors)
        if is_offloaded():
            return [prepickled(each) for each in args], {name: prepickled(each) for name, each in kwargs.items()}
        return args, kwargs

    def _resolve_aliases(self, kwargs: dict[str, Any]) -> None:
        for alias in self._aliases.keys() & kwargs.keys():
            if self._aliases[alias] not in kwargs and alias not in self._keywords:
                kwargs[self._aliases[alias]] = kwargs.pop(alias)

    def _field_errors(self, key: int | str, error: pydantic.ValidationError) -> Iterator[dict[str, str]]:
        field = key if isinstance(key, str) else "body" if self._inputs.bare else self._positional[key].name
        for each in error.errors(include_url=False, include_input=False)[:_MOST_ERRORS]:
            path = ".".join(str(part)[:100] for part in (field, *each["loc"][1:]))
            yield {"field": path, "detail": each["msg"][:1000]}

    def _from_undecoded(self, body: bytes, media_type: str) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments that a raw body or an empty one gives."""
        if media_type == formats.RAW and self.raw_input is not None:
            keyword = self.raw_input.keyword
            return ([body], {}) if keyword is None else ([], {keyword: body})
        # An empty body passes whatever its type, because aiohttp, for one, labels it as raw.
        if body:
            raise Problem(415, "a raw body needs a graph whose only required input is annotated as bytes")
        if self._inputs.bare:
            raise Problem(400, "the body is empty, but it is this graph's argument")
        return [], {}

    def _add_query(self, kwargs: dict[str, Any], query: bytes) -> None:
        for keyword, value in self._from_query(query):
            if keyword in kwargs:
                raise Problem(422, f"{keyword!r} is given in both the body and the query")
            self._decoder.check_nesting(value)
            kwargs[keyword] = value

    def _from_query(self, query: bytes) -> Iterator[tuple[str, Any]]:
        try:
            fields = parse_qs(query.decode(), keep_blank_values=True, errors="strict")
        except UnicodeDecodeError as error:
            raise Problem(400, f"the query's text is not UTF-8: {error}") from None
        for keyword, texts in fields.items():
            schema = self.schemas.get(keyword if keyword in self._keywords else self._aliases.get(keyword, ""), {})
            if len(texts) > 1 or (_admits(schema, "type", "array") and not _admits(schema, "type", "string")):
                yield keyword, texts
            else:
                yield keyword, texts[0] if _admits(schema, "type", "string") else json_or_text(texts[0])


def _from_pair(value: Any) -> tuple[list[Any], dict[str, Any]]:
    if type(value) is not list or list(map(type, value)) != [list, dict]:
        raise Problem(400, f"with the {wire.ARGUMENTS_HEADER} header, the body must be [args, kwargs]")
    return value[0], value[1]


def json_or_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def _validator(graph_input: Any, decoder: Decoder) -> schemas.Validator | None:
    """The first annotation converts the value, and the limits of the others must hold too."""
    annotations = (graph_input.annotation, *graph_input.further_annotations)
    found = [validate for each in annotations if (validate := schemas.validator(each, decoder.check_size))]
    if len(found) < 2:
        return next(iter(found), None)
    return lambda value, by_name: [validate(value, by_name) for validate in found][0]  # noqa: RUF015


def _fields(annotation: Any) -> list[FieldInfo]:
    return [each for each in getattr(annotation, "__metadata__", ()) if isinstance(each, FieldInfo)]


def _alias(annotation: Any) -> str | None:
    return next((each.validation_alias for each in _fields(annotation) if isinstance(each.validation_alias, str)), None)


def _input_schema(graph_input: Any) -> dict[str, Any]:
    schema = schemas.json_schema(graph_input.annotation)
    if graph_input.has_fixed_default:
        with contextlib.suppress(TypeError):  # JSON cannot show it.
            schema["default"] = msgspec.json.decode(formats.encode_json(graph_input.default))
    return schema


def _holds_list(schema: Any) -> bool:
    if isinstance(schema, dict) and schema.get("type") == "array":
        return schema.get("format") != "tensor"
    inner = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    return any(map(_holds_list, inner))


def _admits(schema: dict[str, Any], key: str, value: str) -> bool:
    return any(each.get(key) == value for each in schema.get("anyOf", [schema]))
