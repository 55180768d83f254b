"""The protocols' routes have this in common."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import msgspec
from fastapi import Response

from aiodag_server.http.context import RequestContext
from aiodag_server.http.payloads import formats, weights
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import json_reply

Body = TypeVar("Body")

_ELEMENTS_AT_ONCE = 1 << 14
"""Python takes a few milliseconds for this many elements."""


def status_of(problem: Problem) -> int:
    """Neither protocol has a 422."""
    return 400 if problem.status == 422 else problem.status


def error_reply_with(body: dict[str, Any], problem: Problem) -> Response:
    reply = json_reply(body, status_of(problem))
    reply.raw_headers += problem.headers()
    return reply


def converted(value: Any, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$.")
        if not path and "missing required field" in message:
            message, path = "it is required", message.split("`")[1]
        raise Problem(400, f"{path.rstrip('`') or 'body'}: {message}"[:1000]) from None


async def json_object(context: RequestContext, body: bytes) -> dict[str, Any]:
    value = await context.compute(context.tracker.decoder.decode, body, formats.JSON)
    if not isinstance(value, dict):
        raise Problem(400, f"the body must be a JSON object, not {type(value).__name__}")
    if len(value) > _ELEMENTS_AT_ONCE:
        raise Problem(400, f"the body has {len(value)} fields, and the limit is {_ELEMENTS_AT_ONCE}")
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Clients send a null for a field that is unset."""
    return {key: each for key, each in fields.items() if each is not None}


def as_dict(value: Any) -> Any:
    """Return the fields of a dataclass or a pydantic model. Any other value stays as it is."""
    if weights.is_record(value):
        return weights.fields_of(value)
    return value.model_dump(by_alias=True) if hasattr(value, "model_dump") else value


def merge_fields(merged: dict[str, Any], fields: dict[str, Any]) -> None:
    """Merge a stream's items into one reply. Lists are joined, and of other values the last counts."""
    for name, value in fields.items():
        if isinstance(value, list) and isinstance(merged.get(name), list):
            merged[name] += value
        elif value is not None or name not in merged:
            merged[name] = list(value) if isinstance(value, list) else value


async def in_slices(elements: Any, weight: int = 1) -> AsyncIterator[Any]:
    """Other requests get their turn between the slices. `weight` is how many values each element holds."""
    size = max(1, _ELEMENTS_AT_ONCE // max(1, weight))
    for start in range(0, len(elements), size):
        if start:
            await asyncio.sleep(0)
        yield elements[start : start + size]


class BufferedItems:
    """Counts the items of streams that are kept for one reply, because a stream may have no end."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._size = context.held_bytes

    def add(self, item: Any) -> None:
        self._size += weights.size_of(item)
        try:
            self._context.hold(self._size)
        except Problem:
            limit = self._context.tracker.settings.max_queued_bytes
            detail = f"the items that wait for a stream's end have reached the limit of {limit} bytes: ask for a stream"
            raise Problem(429, detail, started=True) from None
