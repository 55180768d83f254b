"""Makes a result follow its method's return annotation, as FastAPI does with a response model.

Only annotations that declare fields count: pydantic models, dataclasses and TypedDicts, also inside containers. The
reply then holds those fields and no others, under their serialization aliases.
"""

from __future__ import annotations

import functools
import typing
from collections.abc import AsyncIterator, Callable
from typing import Any, Self, TypeAlias

import pydantic
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

import aiodag
from aiodag import hosting
from aiodag_server.http.offloading import offload, slices
from aiodag_server.http.payloads import encoding, schemas
from aiodag_server.http.problems import logger

_WITH_FIELDS = ("model", "dataclass", "typed-dict")


class ResultModel:
    def __init__(self, schema: Any, is_list: bool) -> None:
        self._validate = SchemaValidator(schema).validate_python
        self._serialize = SchemaSerializer(schemas.rewritten(schema, _always_serialized), _use_prebuilt=False).to_python
        self._is_list = is_list

    @classmethod
    def of(cls, annotation: Any) -> Self | None:
        """Return the model of an annotation, or None if the annotation declares no fields."""
        try:
            schema = schemas.adapter(annotation).core_schema
            if any(map(_declares_fields, schemas.parts_of(schema))):
                return cls(_only_fields(schema), is_list=typing.get_origin(annotation) is list)
        except pydantic.PydanticUserError as error:
            logger.warning("results of type %s are sent unchecked: %s", annotation, error.message)
        return None

    async def apply(self, result: Any) -> Any:
        return await offload(self._apply_in_steps, result) if encoding.is_heavy(result, 0) else self._apply(result)

    def _apply_in_steps(self, result: Any) -> Any:
        if not (self._is_list and type(result) is list):
            return self._apply(result)
        return [each for some in slices(result, 512) for each in self._apply(some)]

    def _apply(self, result: Any) -> Any:
        if result is None:  # It was skipped.
            return None
        checked = self._validate((result,), from_attributes=True, by_alias=True, by_name=True)
        return self._serialize(checked, by_alias=True, warnings=False)[0]


ModelOf = Callable[[aiodag.Plan], ResultModel | None]


async def modelled_result(future: Any, model_of: ModelOf) -> Any:
    result = await future
    if (model := model_of(plan := hosting.plan_of(future))) is None:
        return result
    return [await model.apply(each) for each in result] if plan.streams else await model.apply(result)


class ModelledStream:
    """This applies a model to each item of a stream. Which model that is, if any, is known once an item has come.

    It is not a generator, because a generator's `aclose` would not reach the stream before the first read.
    """

    def __init__(self, items: aiodag.Stream, model_of: ModelOf) -> None:
        self._items = items
        self._model_of = model_of
        self.aclose = items.aclose

    @functools.cached_property
    def _model(self) -> ResultModel | None:
        return self._model_of(hosting.plan_of(self._items))

    def after_first_item(self) -> AsyncIterator[Any]:
        """Give the stream itself if there is no model, because that can be read many items at a time."""
        return self._items if self._model is None else self

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        item = await anext(self._items)
        return item if self._model is None else await self._model.apply(item)


Items: TypeAlias = aiodag.Stream | ModelledStream


def _declares_fields(schema: dict[str, Any]) -> bool:
    """The TypedDict that aiodag makes for a MultiOutputNode is no declaration of the user's."""
    return schema.get("type") in _WITH_FIELDS and not getattr(schema.get("cls"), "__module__", "").startswith("aiodag.")


def _only_fields(schema: Any) -> Any:
    """Remove the checks that lead to no fields, so that an array may still stand for a list of numbers."""
    kind = schema["type"]
    matters = (_declares_fields(each) or each["type"] == "definition-ref" for each in schemas.parts_of(schema))
    if not any(matters):
        is_customized = any("serialization" in each for each in schemas.parts_of(schema))
        return schema if is_customized or "ref" in schema or kind == "default" else core_schema.any_schema()
    if kind in ("list", "set", "frozenset", "generator"):
        return core_schema.list_schema(_only_fields(schema["items_schema"]), ref=schema.get("ref"))
    if kind == "tuple":
        return schema | {"items_schema": list(map(_only_fields, schema["items_schema"]))}
    if kind == "dict":
        return schema | {"values_schema": _only_fields(schema["values_schema"])}
    if kind == "typed-dict":
        fields = {name: field | {"schema": _skippable(field["schema"])} for name, field in schema["fields"].items()}
        return schema | {"fields": fields}
    return schema | {"schema": _only_fields(schema["schema"])} if kind in ("nullable", "definitions") else schema


def _skippable(schema: Any) -> Any:
    if (schema := _only_fields(schema))["type"] in ("any", "default"):
        return schema
    unskipped = core_schema.nullable_schema(schema)
    return core_schema.no_info_before_validator_function(
        lambda value: None if value is aiodag.SKIP else value, unskipped
    )


def _always_serialized(schema: dict[str, Any], _: bool) -> dict[str, Any]:
    """Results are dumped as Python values, to keep bytes and tensors. Serializers that are for JSON must run too."""
    serialization = schema.get("serialization", {})
    when = {"json": "always", "json-unless-none": "unless-none"}.get(serialization.get("when_used"))
    return schema | {"serialization": serialization | {"when_used": when}} if when else schema
