"""Makes a result follow its method's return annotation, as FastAPI does with a response model.

Only annotations that declare fields count: pydantic models, dataclasses and TypedDicts, also inside containers. The
reply then holds those fields and no others, under their serialization aliases.
"""

from __future__ import annotations

import typing
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, Self

import pydantic
from pydantic_core import SchemaSerializer

import aiodag
from aiodag_server import encoding, schemas
from aiodag_server.offloading import offload, slices

_WITH_FIELDS = ("model", "dataclass", "typed-dict")


class ResultModel:
    def __init__(self, adapter: pydantic.TypeAdapter[Any], is_list: bool) -> None:
        self._validate = adapter.validator.validate_python
        self._serialize = SchemaSerializer(_serialized_always(adapter.core_schema), _use_prebuilt=False).to_python
        self._is_list = is_list

    @classmethod
    def of(cls, annotation: Any) -> Self | None:
        """None if the annotation declares no fields."""
        try:
            adapter = schemas.adapter(annotation)
            if not any(map(_declares_fields, _parts(adapter.core_schema))):
                return None
            return cls(adapter, is_list=typing.get_origin(annotation) is list)
        except pydantic.PydanticUserError as error:
            schemas.logger.warning("results of type %s are sent unchecked: %s", annotation, error.message)
            return None

    async def apply(self, result: Any) -> Any:
        return await offload(self._apply_in_steps, result) if encoding.is_heavy(result, 0) else self._apply(result)

    async def apply_to(self, future: Awaitable[Any], is_list_of_items: bool) -> Any:
        result = await future
        return [await self.apply(each) for each in result] if is_list_of_items else await self.apply(result)

    def _apply_in_steps(self, result: Any) -> Any:
        if not (self._is_list and type(result) is list):
            return self._apply(result)
        return [each for some in slices(result, 512) for each in self._apply(some)]

    def _apply(self, result: Any) -> Any:
        if result is None:  # It was skipped.
            return None
        checked = self._validate((result,), from_attributes=True, by_alias=True, by_name=True)
        return self._serialize(checked, by_alias=True, warnings=False)[0]


class ModelledStream:
    """Not a generator, whose `aclose` would not reach the stream before the first read."""

    def __init__(self, items: aiodag.Stream, model: ResultModel) -> None:
        self._items = items
        self._model = model
        self.aclose = items.aclose

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        return await self._model.apply(await anext(self._items))


Items = aiodag.Stream | ModelledStream


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from _parts(each)


def _declares_fields(schema: dict[str, Any]) -> bool:
    """The TypedDict that aiodag makes for a MultiOutputNode is no declaration of the user's."""
    return schema.get("type") in _WITH_FIELDS and not getattr(schema.get("cls"), "__module__", "").startswith("aiodag.")


def _serialized_always(schema: Any) -> Any:
    """Results are dumped as Python values, to keep bytes and tensors. Serializers that are for JSON must run too."""

    def always(part: dict[str, Any]) -> dict[str, Any]:
        serialization = part.get("serialization", {})
        if when := {"json": "always", "json-unless-none": "unless-none"}.get(serialization.get("when_used")):
            return part | {"serialization": serialization | {"when_used": when}}
        return part

    return schemas.rewritten(schema, lambda part, _: always(part))
