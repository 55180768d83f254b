"""From a request's body and query to the arguments of a graph, converted to their annotated types."""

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
        self._validators = {name: validate for name, validate in validators.items() if validate}
        self._aliases = {alias: name for name, each in self._keywords.items() if (alias := _alias(each.annotation))}
        self._takes_lists = any(map(_holds_list, self.schemas.values()))
        """Whether an array that is sent in binary may have to be taken apart."""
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
        """The keywords that have no place in the body."""
        if len(self._keywords) == len(self._inputs):
            return {}
        return {name: self.schemas[name] for name, each in self._keywords.items() if each.position is None}

    def is_slow_to_parse(self, context: RequestContext, body: bytes) -> bool:
        """For a large body. A file, or a few tensors in binary, only has to be copied."""
        media_type = formats.body_format(context.content_type)
        if media_type == formats.MSGPACK:
            return self._takes_lists or large_msgpack.holds_many_values(body)
        return media_type == formats.JSON

    def parse(self, context: RequestContext, body: bytes) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._from_body(context, body)
        if self._keywords and (query := context.scope["query_string"]):
            for keyword, value in self._from_query(query):
                if keyword in kwargs:
                    raise Problem(422, f"{keyword!r} is given in both the body and the query")
                self._decoder.check_nesting(value)
                kwargs[keyword] = value
        # The Python client sends a model's fields under their own names.
        return self.checked(args, kwargs, by_name=_ARGUMENTS_HEADER in context.headers)

    def checked(
        self, args: list[Any], kwargs: dict[str, Any], by_name: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        """Converts them in place, or raises a Problem that names the field."""
        for alias in self._aliases.keys() & kwargs.keys() if self._aliases else ():
            if self._aliases[alias] not in kwargs and alias not in self._keywords:
                kwargs[self._aliases[alias]] = kwargs.pop(alias)
        try:
            self._inputs.match(args, kwargs)
        except TypeError as error:
            raise Problem(422, str(error)[:1000]) from None
        if self._validators:
            self._convert(args, kwargs, by_name)
        if is_offloaded():
            return list(map(prepickled, args)), {keyword: prepickled(value) for keyword, value in kwargs.items()}
        return args, kwargs

    def _from_body(self, context: RequestContext, body: bytes) -> tuple[list[Any], dict[str, Any]]:
        media_type = formats.body_format(context.content_type)
        # aiohttp, for one, labels a request that has no body as raw.
        if media_type == formats.RAW and (body or self.raw_input is not None):
            if self.raw_input is None:
                raise Problem(415, "a raw body needs a graph whose only required input is annotated as bytes")
            keyword = self.raw_input.keyword
            return ([body], {}) if keyword is None else ([], {keyword: body})
        if not body:
            if self._inputs.bare:
                raise Problem(400, "the body is empty, but it is this graph's argument")
            return [], {}
        value = self._decoder.decode(body, media_type)
        if _ARGUMENTS_HEADER in context.headers:
            if type(value) is list and [type(each) for each in value] == [list, dict]:
                return value[0], value[1]
            raise Problem(400, f"with the {wire.ARGUMENTS_HEADER} header, the body must be [args, kwargs]")
        if self._inputs.bare:
            return [value], {}
        if type(value) is dict:
            return [], value
        if type(value) is list:
            return value, {}
        raise Problem(422, f"the body must be an object of keywords or an array of arguments: ({self._inputs})")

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

    def _convert(self, args: list[Any], kwargs: dict[str, Any], by_name: bool) -> None:
        errors = []
        given: list[tuple[Any, Any, str]] = [(args, at, self._positional[at].name) for at in range(len(args))]
        given += [(kwargs, keyword, keyword) for keyword in kwargs]
        for values, key, name in given:
            if validate := self._validators.get(name):
                try:
                    values[key] = validate(values[key], by_name)
                except pydantic.ValidationError as error:
                    field = "body" if self._inputs.bare and values is args else name
                    for each in error.errors(include_url=False, include_input=False)[:_MOST_ERRORS]:
                        path = ".".join(str(part)[:100] for part in (field, *each["loc"][1:]))
                        errors.append({"field": path, "detail": each["msg"][:1000]})
        if errors:
            raise Problem(422, "; ".join(f"{each['field']}: {each['detail']}" for each in errors), errors=errors)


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
