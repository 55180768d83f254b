"""Turns the texts of a query, and the parts of a form, into the values that their inputs' schemas describe."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs

import msgspec

from aiodag_server.http.payloads import formats
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.payloads.forms import Part
from aiodag_server.http.problems import Problem

Schema = dict[str, Any]

_JSON_START = re.compile(r"""\s*[\[{]\s*["'\[{]""")
"""A text such as `[draft] title` does not match."""


def json_or_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def admits(schema: Schema, key: str, value: str) -> bool:
    return any(each.get(key) == value for each in schema.get("anyOf", [schema]))


def takes_bytes(schema: Schema) -> bool:
    return admits(schema, "contentEncoding", "base64")


def takes_audio(schema: Schema) -> bool:
    return admits(schema, "contentMediaType", "audio/*")


def is_untyped(schema: Schema) -> bool:
    return not schema.keys() & {"type", "anyOf", "oneOf", "enum", "const"}


def from_query(query: bytes, schema_of: Callable[[str], Schema]) -> Iterator[tuple[str, Any]]:
    try:
        fields = parse_qs(query.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError as error:
        raise Problem(400, f"the query's text is not UTF-8: {error}") from None
    for keyword, texts in fields.items():
        schema = schema_of(keyword)
        if len(texts) > 1 or _takes_only_lists(schema):
            yield keyword, texts
        else:
            yield keyword, texts[0] if admits(schema, "type", "string") else json_or_text(texts[0])


def _takes_only_lists(schema: Schema) -> bool:
    return admits(schema, "type", "array") and not admits(schema, "type", "string")


def is_left_blank(parts: list[Part], schema: Schema) -> bool:
    """A browser sends an empty text for a number that nobody has typed."""
    return parts == [Part(b"", False)] and not (is_untyped(schema) or admits(schema, "type", "string"))


def from_parts(name: str, parts: list[Part], schema: Schema, decoder: Decoder) -> Any:
    if len(parts) == 1 and not _takes_only_lists(schema):
        return _from_part(name, parts[0], schema, decoder)
    if not (is_untyped(schema) or admits(schema, "type", "array")):
        raise Problem(422, f"{name}: it takes one value, and the form has {len(parts)} parts of that name")
    element = next((each.get("items") or {} for each in schema.get("anyOf", [schema]) if "items" in each), {})
    if len(parts) == 1 and not takes_bytes(element) and parts[0].data.removeprefix(formats.BOM).lstrip()[:1] == b"[":
        whole = _from_part(name, Part(parts[0].data, False, parts[0].is_json), {}, decoder)
        if type(whole) is list and (not admits(element, "type", "array") or all(type(each) is list for each in whole)):
            return whole
    return [_from_part(name, each, element, decoder) for each in parts]


def _from_part(name: str, part: Part, schema: Schema, decoder: Decoder) -> Any:
    if (takes_bytes(schema) and not _takes_text(schema)) or (
        part.is_file and (takes_bytes(schema) or is_untyped(schema))
    ):
        return part.data
    try:
        text = part.data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Problem(422, f"{name}: it takes text, and this part is not UTF-8: {error}") from None
    if _takes_text(schema):
        return text
    try:
        return decoder.decode(part.data, formats.JSON)
    except Problem as problem:
        is_meant_as_json = part.is_file or part.is_json or _JSON_START.match(text)
        if is_meant_as_json or problem.status != 400 or "nested" in str(problem):
            raise Problem(problem.status, f"{name}: {problem}") from None
        return text


def _takes_text(schema: Schema) -> bool:
    return any(each.get("type") == "string" and "contentEncoding" not in each for each in schema.get("anyOf", [schema]))
