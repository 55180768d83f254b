"""Finds what the JSON schema of a graph's input has room for. The input's validator has the last word."""

from typing import Any

Schema = dict[str, Any]

_TYPES = {
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


def _options(schema: Schema) -> list[Schema]:
    nested = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(types := schema.get("type"), list):
        nested = [schema | {"type": each} for each in types]
    return [option for each in nested for option in _options(each)] if nested else [schema]


def names(schema: Schema, kind: type) -> bool:
    """Say whether the schema asks for that type. One that takes anything does not."""
    return any(each.get("type") in _TYPES[kind] for each in _options(schema))


def admits(schema: Schema, kind: type) -> bool:
    return any("type" not in each or each["type"] in _TYPES[kind] for each in _options(schema))


def items_of(schema: Schema) -> Schema:
    return {"anyOf": [each.get("items", {}) for each in _options(schema) if admits(each, list)] or [{}]}


def field_of(schema: Schema, name: str) -> Schema | None:
    """Return None if a value under that name would be refused or left out."""
    found = []
    for each in _options(schema):
        # A model that does not mention other fields ignores them.
        field = each.get("properties", {}).get(name, each.get("additionalProperties", "properties" not in each))
        if field is not False and admits(each, dict):
            found.append({} if field is True else field)
    return {"anyOf": found} if found else None
