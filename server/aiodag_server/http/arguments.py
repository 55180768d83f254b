"""Turns a request's body and query into the arguments of a graph, converted to their annotated types."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import pydantic
from pydantic.fields import FieldInfo

import aiodag
from aiodag.client import wire
from aiodag_server.http import fields
from aiodag_server.http.context import RequestContext
from aiodag_server.http.offloading import is_offloaded
from aiodag_server.http.payloads import formats, forms, images, large_msgpack, schemas
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.payloads.prepickling import prepickled
from aiodag_server.http.problems import Problem

_ARGUMENTS_HEADER = wire.ARGUMENTS_HEADER.encode()
_MOST_ERRORS = 10

Parsed = tuple[list[Any], dict[str, Any]]
_NOT_A_STREAM = "it is a stream, so give a list of its items or, from Python, an iterator"


class Arguments:
    def __init__(self, plan: aiodag.Plan, decoder: Decoder) -> None:
        self.decoder = decoder
        self.inputs = inputs = plan.inputs
        self.positional = [each for each in inputs if each.position is not None]
        self._keywords = {each.keyword: each for each in inputs if each.keyword is not None}
        self.schemas = {each.name: _input_schema(each) for each in inputs}
        validators = {each.name: _validator(each, decoder) for each in inputs}
        places = [*enumerate(self.positional), *self._keywords.items()]
        self._validators: list[tuple[Any, schemas.Validator]] = [
            (key, validate) for key, each in places if (validate := validators[each.name]) is not None
        ]
        """An input's validator is listed with its position and with its keyword."""
        self._aliases = {alias: name for name, each in self._keywords.items() if (alias := _alias(each.annotation))}
        self._takes_lists = any(map(_holds_list, self.schemas.values()))
        """This is true if an array that is sent in binary may have to be taken apart."""
        self.image_inputs = {name for name, schema in self.schemas.items() if _holds_image(schema)}
        self.takes_images = bool(self.image_inputs)
        self.live = [each for each in inputs if each.is_live]
        self._live_keys = {key for key, each in places if each.is_live}
        self._item_validators = {each.name: _validator(each, decoder, of_item=True) for each in self.live}
        of_bytes = [each for each in inputs if fields.takes_bytes(self.item_schema(each))]
        candidates = [each for each in of_bytes if each.required] or of_bytes
        self.raw_input = candidates[0] if len(candidates) == 1 else None
        """A raw body is the value of this input. If the input is live, the body's pieces are its items."""
        self.streams_raw_body = (
            (raw := self.raw_input) is not None and raw.is_live and raw.name not in self.image_inputs
        )

    def item_schema(self, graph_input: Any) -> dict[str, Any]:
        schema = self.schemas[graph_input.name]
        return schema["items"] if graph_input.is_live else schema

    def form_schema(self) -> dict[str, Any] | None:
        """Return the schema of a form, or None if no input is a file."""

        def as_part(schema: dict[str, Any]) -> dict[str, Any]:
            if fields.takes_bytes(schema.get("items") or {}):
                return {"type": "array", "items": as_part(schema["items"])}
            return {"type": "string", "format": "binary"} if fields.takes_bytes(schema) else schema

        named = {each.keyword or ("file" if self.inputs.bare else str(each.position)): each for each in self.inputs}
        parts = {name: as_part(self.schemas[each.name]) for name, each in named.items()}
        if all(parts[name] is self.schemas[each.name] for name, each in named.items()):
            return None
        return {"type": "object", "properties": parts, "required": [name for name in named if named[name].required]}

    def body_schema(self) -> dict[str, Any]:
        if self.inputs.bare:
            return self.schemas[self.positional[0].name]
        if not self.query_schemas() and len(self._keywords) == len(self.inputs):
            required = [name for name, each in self._keywords.items() if each.required]
            return {"type": "object", "properties": self.schemas, "required": required, "additionalProperties": False}
        items = [self.schemas[each.name] for each in self.positional]
        least = sum(each.required for each in self.positional)
        return {"type": "array", "prefixItems": items, "minItems": least, "maxItems": len(items)}

    def query_schemas(self) -> dict[str, Any]:
        """Return the schemas of the keywords that have no place in the body."""
        if len(self._keywords) == len(self.inputs):
            return {}
        return {name: self.schemas[name] for name, each in self._keywords.items() if each.position is None}

    def is_slow_to_parse(self, context: RequestContext, body: bytes) -> bool:
        """Say whether a large body is worth offloading. A file, or a few tensors in binary, only has to be copied."""
        media_type = formats.body_format(context.content_type)
        if media_type == formats.MSGPACK:
            return self._takes_lists or self.takes_images or large_msgpack.holds_many_values(body)
        return media_type != formats.RAW or self.takes_images

    def is_raw(self, context: RequestContext, start: bytes) -> bool:
        """curl gives a file and JSON the same label by default. So the start of such a body decides."""
        if formats.body_format(context.content_type) == formats.RAW:
            return True
        if self.raw_input is None or not formats.is_unlabelled(context.content_type):
            return False
        return formats.looks_like_a_file(start, self._keywords)

    def parse(self, context: RequestContext, body: bytes) -> Parsed:
        """Return the checked arguments that a request's body and query give."""
        media_type = formats.body_format(context.content_type)
        is_from_python_client = _ARGUMENTS_HEADER in context.headers
        if media_type == formats.RAW or not body or (self.raw_input is not None and self.is_raw(context, body)):
            args, kwargs = self._from_undecoded(context, body)
        elif media_type == formats.FORM:
            args, kwargs = self._from_form(forms.parts_of(body, context.content_type))
        else:
            try:
                value = self.decoder.decode(body, media_type)
            except Problem as problem:
                if self.raw_input is None or not formats.is_unlabelled(context.content_type):
                    raise
                raise Problem(problem.status, f"{problem}. If it is a file, set Content-Type: {formats.RAW}") from None
            if is_from_python_client:
                args, kwargs = _from_pair(value)
            elif self.inputs.bare:
                args, kwargs = [value], {}
            elif type(value) in (dict, list):
                args, kwargs = ([], value) if type(value) is dict else (value, {})
            else:
                raise Problem(422, f"the body must be an object of keywords or an array of arguments: ({self.inputs})")
        if context.scope["query_string"]:
            self.add_query(context, kwargs)
        # The Python client sends a model's fields under their own names.
        return self.checked(args, kwargs, by_name=is_from_python_client)

    def checked(self, args: list[Any], kwargs: dict[str, Any], by_name: bool = False) -> Parsed:
        """Convert the arguments in place to their annotated types, or raise a Problem that names the wrong fields."""
        if self._aliases:
            self._resolve_aliases(kwargs)
        try:
            self.inputs.match(args, kwargs)
        except TypeError as error:
            raise Problem(422, str(error)[:1000]) from None
        errors: list[dict[str, str]] = []
        count, token = len(args), images.begin_counting(self.decoder.max_pixels) if self.takes_images else None
        try:
            for key, validate in self._validators:
                if key < count if type(key) is int else key in kwargs:
                    values: Any = args if type(key) is int else kwargs
                    try:
                        values[key] = validate(values[key], by_name)
                    except pydantic.ValidationError as error:
                        field = key if type(key) is str else "body" if self.inputs.bare else self.positional[key].name
                        if key in self._live_keys and error.errors()[0]["loc"] == (0,):
                            errors.append({"field": field, "detail": _NOT_A_STREAM})
                        else:
                            errors += _field_errors(field, error)
        finally:
            if token is not None:
                images.end_counting(token)
        if errors:
            raise _invalid(errors)
        if is_offloaded() and not self.takes_images:  # The memory of images has yet to be counted.
            args = [each if key in self._live_keys else prepickled(each) for key, each in enumerate(args)]
            return args, {key: each if key in self._live_keys else prepickled(each) for key, each in kwargs.items()}
        return args, kwargs

    def around_live(
        self, context: RequestContext, given: Parsed, live: Any, items: Any, by_name: bool = False
    ) -> Parsed:
        """Check the other arguments, and give them with `items` in the place of the input `live`."""
        args, kwargs = given
        is_positional = live.keyword is None or (live.position is not None and len(args) > live.position)
        if is_positional:
            args.insert(live.position, [])
        else:
            kwargs[live.keyword] = []
        self.add_query(context, kwargs)
        args, kwargs = self.checked(args, kwargs, by_name)
        if is_positional:
            args[live.position] = items
        else:
            kwargs[live.keyword] = items
        return args, kwargs

    def checked_item(self, live: Any, value: Any, field: str, by_name: bool = False) -> Any:
        if (validate := self._item_validators[live.name]) is None:
            return value
        token = images.begin_counting(self.decoder.max_pixels)
        try:
            return validate(value, by_name)
        except pydantic.ValidationError as error:
            raise _invalid(list(_field_errors(field, error))) from None
        finally:
            images.end_counting(token)

    def _resolve_aliases(self, kwargs: dict[str, Any]) -> None:
        for alias in self._aliases.keys() & kwargs.keys():
            if self._aliases[alias] not in kwargs and alias not in self._keywords:
                kwargs[self._aliases[alias]] = kwargs.pop(alias)

    def _from_undecoded(self, context: RequestContext, body: bytes) -> Parsed:
        """Return the arguments that a raw body or an empty one gives."""
        if (raw := self.raw_input) is not None and (body or raw.required) and self.is_raw(context, body):
            value = ([body] if body else []) if raw.is_live else body
            return ([value], {}) if raw.keyword is None else ([], {raw.keyword: value})
        # An empty body passes whatever its type, because aiohttp, for one, labels it as raw.
        if body:
            label = context.content_type.decode("latin-1")[:100]
            raise Problem(
                415,
                f"a body of type {label!r} is raw, and needs a graph with one input that is annotated as bytes: "
                f"send {formats.JSON}, {formats.MSGPACK} or {formats.FORM}",
            )
        if self.inputs.bare:
            raise Problem(400, "the body is empty, but it is this graph's argument")
        return [], {}

    def _from_form(self, parts: dict[str, list[forms.Part]]) -> Parsed:
        """An input without a name takes the part that is named by its position. A bare one takes any other part."""
        unnamed = [each for each in self.positional if each.keyword is None]
        others = [name for name in parts if name not in self._keywords and name not in self._aliases]
        names = others[:1] if self.inputs.bare else [str(each.position) for each in unnamed]
        args = [
            fields.from_parts(name, parts.pop(name), self.schemas[each.name], self.decoder)
            for name, each in zip(itertools.takewhile(parts.__contains__, names), unnamed, strict=False)
        ]
        return args, {
            name: fields.from_parts(name[:100], each, self._schema_of(name), self.decoder)
            for name, each in parts.items()
            if not fields.is_left_blank(each, self._schema_of(name))
        }

    def _schema_of(self, keyword: str) -> dict[str, Any]:
        return self.schemas.get(keyword if keyword in self._keywords else self._aliases.get(keyword, ""), {})

    def add_query(self, context: RequestContext, kwargs: dict[str, Any]) -> None:
        if not (self._keywords and (query := context.scope["query_string"])):
            return
        for keyword, value in fields.from_query(query, self._schema_of):
            if keyword in kwargs:
                raise Problem(422, f"{keyword!r} is given in both the body and the query")
            self.decoder.check_nesting(value)
            kwargs[keyword] = value


def _field_errors(field: Any, error: pydantic.ValidationError) -> Iterator[dict[str, str]]:
    for each in error.errors(include_url=False, include_input=False)[:_MOST_ERRORS]:
        path = ".".join(str(part)[:100] for part in (field, *each["loc"][1:]))
        yield {"field": path, "detail": each["msg"][:1000]}


def _invalid(errors: list[dict[str, str]]) -> Problem:
    return Problem(422, "; ".join(f"{each['field']}: {each['detail']}" for each in errors), errors=errors)


def _from_pair(value: Any) -> Parsed:
    if type(value) is not list or list(map(type, value)) != [list, dict]:
        raise Problem(400, f"with the {wire.ARGUMENTS_HEADER} header, the body must be [args, kwargs]")
    return value[0], value[1]


def _validator(graph_input: Any, decoder: Decoder, of_item: bool = False) -> schemas.Validator | None:
    """The first annotation converts the value, and the limits of the others must hold too."""
    annotations = [graph_input.annotation, *graph_input.further_annotations]
    if graph_input.is_live and not of_item:  # In a body, a list stands for the stream.
        annotations = [list[each] for each in annotations]  # type: ignore[valid-type]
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
    if graph_input.is_live:
        return {"type": "array", "items": schema, "x-live": True}
    if graph_input.has_fixed_default:
        with contextlib.suppress(TypeError):  # JSON cannot show it.
            schema["default"] = msgspec.json.decode(formats.encode_json(graph_input.default))
    return schema


def _parts_of(schema: Any) -> Iterable[Any]:
    return schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()


def _holds_list(schema: Any) -> bool:
    if isinstance(schema, dict) and schema.get("type") == "array":
        return schema.get("format") != "tensor"
    return any(map(_holds_list, _parts_of(schema)))


def _holds_image(schema: Any) -> bool:
    if isinstance(schema, dict) and schema.get("contentMediaType") == "image/*":
        return True
    return any(map(_holds_image, _parts_of(schema)))
