"""Puts a request's messages, prompts or texts into the form that the graph's input takes."""

import functools
from collections.abc import Callable
from typing import Any

from aiodag_server.http.problems import Problem
from aiodag_server.protocols.base import in_slices
from aiodag_server.protocols.openai import shapes

_MOST_PARTS = 50_000
"""All messages together may have this many parts."""
_MOST_FIELDS = 64
_MOST_TOKENS = 1 << 21
_PART_OF_THE_CONVERSATION = ("tool_calls", "function_call", "audio")
"""Without these, a message would say something else."""
_TEXT_PARTS = ("text", "refusal")


async def messages_for(schema: shapes.Schema, sent: list[dict[str, Any]]) -> list[dict[str, Any]]:
    parts = sum(len(each["content"]) for each in sent if type(each.get("content")) is list)
    if parts > _MOST_PARTS:
        raise Problem(400, f"messages: they have {parts} parts, and the limit is {_MOST_PARTS}")
    convert = _Messages(shapes.items_of(schema)).convert
    messages: list[dict[str, Any]] = []
    async for some in in_slices(sent, weight=_MOST_FIELDS):
        messages += [convert(f"messages[{index}]", each) for index, each in enumerate(some, len(messages))]
    return messages


class _Messages:
    def __init__(self, schema: shapes.Schema) -> None:
        @functools.lru_cache
        def takes(name: str, kind: type) -> bool:
            return (field := shapes.field_of(schema, name)) is not None and shapes.admits(field, kind)

        parts = shapes.items_of(shapes.field_of(schema, "content") or {})
        self._takes: Callable[[str, Any], bool] = takes
        # A part holds its data under the name of its type.
        self._takes_part = functools.lru_cache(lambda kind: shapes.field_of(parts, kind) is not None)

    def convert(self, path: str, sent: dict[str, Any]) -> dict[str, Any]:
        if len(sent) > _MOST_FIELDS:
            raise Problem(400, f"{path}: it has {len(sent)} fields, and the limit is {_MOST_FIELDS}")
        others = {}
        for name, value in sent.items():
            if name in ("role", "content") or value is None or value == []:
                continue
            if self._takes(name, type(value)):
                others[name] = value
            elif name in _PART_OF_THE_CONVERSATION:
                raise Problem(400, f"{path}.{name}: this model takes only text in its messages")
        content = sent.get("content")
        if content is not None:
            content = self._content(f"{path}.content", content)
        elif not (others.keys() & _PART_OF_THE_CONVERSATION and self._takes("content", type(None))):
            content = self._content(f"{path}.content", "")
        return {"role": "system" if sent["role"] == "developer" else sent["role"], "content": content} | others

    def _content(self, path: str, content: Any) -> Any:
        takes_parts = self._takes("content", list)
        needs_parts = takes_parts and not self._takes("content", str)
        if type(content) is str:
            return [{"type": "text", "text": content}] if needs_parts else content
        if type(content) is not list:
            raise Problem(400, f"{path}: it must be a string, a list of parts or null")
        texts = []
        for index, part in enumerate(content):
            if type(part) is not dict or type(kind := part.get("type")) is not str:
                raise Problem(400, f"{path}[{index}]: a part must be an object with a type")
            if kind in _TEXT_PARTS:
                if type(part.get(kind)) is not str:
                    raise Problem(400, f"{path}[{index}].{kind}: it is required, and must be a string")
                texts.append(part[kind])
            elif not (takes_parts and self._takes_part(kind)):
                raise Problem(400, f"{path}: this model takes no part of the type {kind[:100]!r}")
        return content if needs_parts or len(texts) < len(content) else "\n".join(texts)


async def texts_or_tokens(field: str, sent: Any, most: int) -> list[Any]:
    """Take one text, one list of tokens, or up to `most` of those, and return a list of them."""
    if type(sent) is str:
        return [sent]
    if type(sent) is not list or not sent:
        raise Problem(400, f"{field}: it must be a text, a list of tokens, or a list of one or more of those")
    entries = [sent] if type(sent[0]) is int else sent
    if len(entries) > most:
        raise Problem(400, f"{field}: it has {len(entries)} entries, and the limit is {most}")
    token_lists = [each for each in entries if type(each) is not str]
    if any(type(each) is not list for each in token_lists):
        raise Problem(400, f"{field}: each entry must be a text or a list of tokens")
    if (tokens := sum(map(len, token_lists))) > _MOST_TOKENS:
        raise Problem(400, f"{field}: too long at {tokens} tokens; the limit is {_MOST_TOKENS}")
    for each in token_lists:
        async for some in in_slices(each):
            if set(map(type, some)) != {int}:
                raise Problem(400, f"{field}: a token must be a whole number")
    return entries
