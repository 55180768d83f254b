"""Makes example requests from JSON schemas, for the console's form, /docs and the curl line at start-up."""

import contextlib
import itertools
import json
import math
import re
import string
from collections.abc import Iterator, Mapping
from fractions import Fraction
from re import _parser as regex  # type: ignore[attr-defined]
from typing import Any, TypedDict
from urllib.parse import urlencode

Schema = Mapping[str, Any]

_LONGEST = 100_000
"""An example has at most this many characters of JSON, because every poll of the console carries it."""
_TEXT = "Once upon a time"
_MESSAGES = [{"role": "user", "content": "Name three colours."}]
_BY_NAME: dict[str, Any] = {"messages": _MESSAGES, "texts": [_TEXT], "documents": [_TEXT]}
_BY_NAME |= dict.fromkeys(["prompt", "text", "query", "question", "sentence"], _TEXT)
"""These values suit inputs whose annotations say less than their names."""
_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR42mNoaGgAAAMEAYF1LgG8AAAAAElFTkSuQmCC"
"""This image is one grey pixel. It is the example for bytes that are named as an image."""
_MAIN_INPUTS = ("messages", "prompt", "texts")
_BY_FORMAT = {
    "date": "2030-01-02",
    "date-time": "2030-01-02T03:04:05Z",
    "time": "03:04:05",
    "duration": "PT1M",
    "email": "someone@example.com",
    "name-email": "Someone <someone@example.com>",
    "uri": "https://example.com/",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "ipvanyaddress": "192.0.2.1",
    **dict.fromkeys(["ipv4network", "ipv4interface", "ipvanynetwork", "ipvanyinterface"], "192.0.2.0/24"),
    **dict.fromkeys(["ipv6network", "ipv6interface"], "2001:db8::/32"),
    **dict.fromkeys(["base64", "base64url"], "aGk="),
    "fraction": "1/2",
    "zoneinfo": "UTC",
    "uuid": "00000000-0000-4000-8000-000000000000",
    **{f"uuid{version}": f"00000000-0000-{version}000-8000-000000000000" for version in range(1, 9)},
}
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}


class Example(TypedDict):
    body: Any
    query: dict[str, Any]


class _NoExample(Exception):
    pass


def request(body: Schema, query: Mapping[str, Schema], *, full: bool = False) -> Example | None:
    """Return an example request, or None if no value is found for something that is required.

    It holds what is required, and what has `examples`. A `full` one holds all else too, to show each input's shape.
    """
    required = [name for name, each in query.items() if "default" not in each]
    try:
        return Example(body=_value(body, full), query=_object({"properties": query, "required": required}, full))
    except Exception:  # Users can write anything into a schema, and that must cost no more than its example.
        return None


def query_string(example: Example) -> str:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    pairs = [
        (name, text(each))
        for name, value in example["query"].items()
        for each in (value if isinstance(value, list) else [value])
    ]
    return f"?{urlencode(pairs)}" if pairs else ""


def _value(schema: Schema, full: bool, name: str = "") -> Any:
    for value in _values(schema, full, name):
        return value
    raise _NoExample


def _values(schema: Schema, full: bool, name: str = "") -> Iterator[Any]:
    """Yield values that the schema admits, the best first. A set needs several."""
    yield from schema.get("examples", [])
    if schema.get("default") is not None:
        yield schema["default"]
    if "const" in schema or "enum" in schema:
        yield from schema.get("enum") or [schema["const"]]
    elif options := _options(schema):
        shared = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf", "default", "examples")}
        for option in options:
            yield from _values(shared | option, full, name)
    else:
        with contextlib.suppress(_NoExample):
            yield from _of_type(schema, full, name)


def _options(schema: Schema) -> list[dict[str, Any]]:
    """Return a union's options, the best first.

    An empty option comes after null, because it may stand for a type that holds itself.
    """
    types = schema["type"] if isinstance(schema.get("type"), list) else []
    options = schema.get("anyOf") or schema.get("oneOf") or [{"type": each} for each in types]
    return sorted(options, key=lambda each: ("examples" not in each, not each, each.get("type") == "null"))


def _of_type(schema: Schema, full: bool, name: str) -> Iterator[Any]:
    match schema.get("type"):
        case "string":
            yield from _strings(schema, name)
        case "integer" | "number":
            yield from _numbers(schema)
        case "boolean":
            yield from (True, False)
        case "null":
            yield None
        case "array":
            yield _array(schema, full, name)
        case "object":
            yield _object(schema, full)
        case _ if name in _BY_NAME:
            yield _BY_NAME[name]
        case _:
            yield from itertools.count(1)


def _numbers(schema: Schema) -> Iterator[float]:
    """Yield numbers that the schema admits, beginning with the one nearest to 1."""
    above, below = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
    least, most = max(schema.get("minimum", above), above), min(schema.get("maximum", below), below)
    nearest = min(max(least, 1), most)
    kind = int if schema["type"] == "integer" else float
    # A fraction, so that three steps of 0.1 are 0.3. A step of 1 would not move a huge float.
    step = Fraction(str(schema.get("multipleOf", 1 if kind is int else max(1, math.ulp(nearest)))))
    step = Fraction(step.numerator) if kind is int else step
    start = math.ceil(Fraction(str(nearest)) / step)
    upwards, downwards = itertools.count(start), itertools.count(start - 1, -1)
    numbers = itertools.chain(
        itertools.takewhile(lambda each: each <= most, (kind(count * step) for count in upwards)),
        itertools.takewhile(lambda each: each >= least, (kind(count * step) for count in downwards)),
        [] if kind is int or "multipleOf" in schema else [(least + most) / 2],
    )
    return (each for each in numbers if least <= each <= most and above < each < below)


def _strings(schema: Schema, name: str) -> Iterator[str]:
    least, most = schema.get("minLength", 0), schema.get("maxLength", _LONGEST)
    _check_size(least)
    if schema.get("format") in _BY_FORMAT:
        yield _BY_FORMAT[schema["format"]]
    elif "contentEncoding" in schema:
        yield _PNG if re.search("image|photo|picture", name + schema.get("contentMediaType", "")) else "aGk="
    elif "contentSchema" in schema:
        yield json.dumps(_value(schema["contentSchema"], full=False))
    elif "pattern" in schema:
        yield from _matches(schema["pattern"], least, most)
    else:
        text = _TEXT.ljust(least, ".")[:most]
        yield text
        yield from (text[:-1] + letter for letter in string.ascii_uppercase if text)


def _matches(pattern: str, least: int, most: int) -> Iterator[str]:
    """Yield texts that match the pattern.

    Each text is checked, so a pattern that `_spelt` gets wrong, such as a look-ahead, costs only the example.
    """
    try:
        parsed, search = regex.parse(pattern), re.compile(pattern).search
    except re.error:  # Rust's syntax, which pydantic takes, is wider than Python's.
        return
    for repeats in (1, 0, 2, 3, *range(least, max(least - 16, 3), -1)):
        for text in (spelt := _spelt(parsed, repeats), spelt.ljust(least, "a")):
            if least <= len(text) <= most and search(text):
                yield text


def _spelt(parsed: Any, repeats: int) -> str:
    parts = []
    for operator, argument in parsed:
        match operator.name:
            case "LITERAL":
                parts.append(chr(argument))
            case "ANY" | "NOT_LITERAL":
                parts.append("b" if argument == ord("a") else "a")
            case "IN":
                parts.append(_member(argument))
            case "BRANCH":
                parts.append(_spelt(argument[1][0], repeats))
            case "SUBPATTERN":
                parts.append(_spelt(argument[-1], repeats))
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                fewest, most, inner = argument
                part, count = _spelt(inner, repeats), min(max(fewest, repeats), most)
                _check_size(len(part) * count)
                parts.append(part * count)
    return "".join(parts)


def _member(items: list[Any]) -> str:
    """Return one character of a class such as [^a-f\\d]."""

    def holds(operator: Any, argument: Any, character: str) -> bool:
        if operator.name == "CATEGORY":
            return bool(re.match(_CATEGORIES[argument.name.removeprefix("CATEGORY_")], character))
        low, high = argument if operator.name == "RANGE" else (argument, argument)
        return operator.name != "NEGATE" and bool(low <= ord(character) <= high)

    is_negated = items[0][0].name == "NEGATE"
    named = [
        chr(each[0] if kind.name == "RANGE" else each) for kind, each in items if kind.name in ("RANGE", "LITERAL")
    ]
    for character in (*string.ascii_letters, "1", *string.printable, *named):
        if any(holds(operator, argument, character) for operator, argument in items) != is_negated:
            return character
    raise _NoExample


def _array(schema: Schema, full: bool, name: str) -> list[Any]:
    least, most = schema.get("minItems", 0), schema.get("maxItems", _LONGEST)
    if (prefix := schema.get("prefixItems")) is not None:
        count = max([least, *(at + 1 for at, each in enumerate(prefix) if full or _has_examples(each))])
        return [_value(each, full) for each in prefix[:count]]
    if schema.get("format") == "tensor":
        return [1.0, 2.0, 3.0]
    items = schema.get("items", {})
    is_vague = not items or (items.get("type") == "object" and "properties" not in items and name == "messages")
    if is_vague and isinstance(named := _BY_NAME.get(name), list):
        return named * max(least, 1)
    # Items of no known type may be of the type that holds them.
    count = min(max(least, 1 if items else 0), most)
    if not count:
        return []
    first = _value(items, full)
    _check_size(count * len(json.dumps(first)))
    return _distinct(_values(items, full), count) if schema.get("uniqueItems") else [first] * count


def _object(schema: Schema, full: bool) -> dict[str, Any]:
    if (properties := schema.get("properties")) is None:
        return _mapping(schema, full)
    required = schema.get("required", [])
    wanted = [name for name, each in properties.items() if name in required or _has_examples(each)]
    # A model's graph may take either of two inputs, and then neither is required.
    wanted = wanted or [name for name in _MAIN_INPUTS if name in properties][:1]
    members = {}
    for name, each in properties.items():
        if name in required:
            members[name] = _value(each, full, name)
        elif name in wanted or full:
            with contextlib.suppress(_NoExample):
                members[name] = _value(each, full, name)
    return members


def _mapping(schema: Schema, full: bool) -> dict[str, Any]:
    keys, values = {"type": "string"} | schema.get("propertyNames", {}), schema.get("additionalProperties")
    for pattern, each in schema.get("patternProperties", {}).items():
        keys, values = keys | {"pattern": pattern}, each
    values = values if isinstance(values, dict) else {}
    # A schema does not tell when keys must be numbers, so plain ones are digits.
    names = map(str, itertools.count(1)) if keys == {"type": "string"} else _values(keys, full)
    count = min(max(schema.get("minProperties", 0), 1 if values else 0), schema.get("maxProperties", _LONGEST))
    _check_size(count)
    return {str(name): _value(values, full) for name in _distinct(names, count)}


def _distinct(values: Iterator[Any], count: int) -> list[Any]:
    found: dict[str, Any] = {}
    try:
        while len(found) < count:
            value = next(values)
            found[json.dumps(value)] = value
    except StopIteration:
        raise _NoExample from None
    return list(found.values())


def _has_examples(schema: Schema) -> bool:
    return any(each.get("examples") for each in (schema, *_options(schema)))


def _check_size(characters: int) -> None:
    if characters > _LONGEST:
        raise _NoExample
