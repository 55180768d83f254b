"""Turns the items of one run of a graph into the deltas of a choice, and those into a whole choice."""

import contextlib
import logging
import operator
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiodag_server.http.payloads import formats
from aiodag_server.http.payloads.results import Items
from aiodag_server.protocols.base import as_dict, merge_fields, without_nulls
from aiodag_server.stops import StopFilter

logger = logging.getLogger("aiodag.server")

_KEYS_LOGGED = 20


@dataclass(slots=True)
class Delta:
    text: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has an `index`. One whose index has come before continues that call."""
    logprobs: dict[str, Any] | None = None
    further: dict[str, Any] = field(default_factory=dict)


class Choice:
    def __init__(self, graph: str, stops: Sequence[str], is_chat: bool) -> None:
        self.prompt_tokens = self.completion_tokens = 0
        self._graph = graph
        self._stops = StopFilter(stops)
        self._is_chat = is_chat
        self._reason: str | None = None
        self._calls = 0
        self._has_text = False
        self._further_keys: list[str] = []

    @property
    def finish_reason(self) -> str:
        given = None if self._stops.stopped else self._reason
        return given or ("tool_calls" if self._calls else "stop")

    async def deltas(self, items: Items) -> AsyncGenerator[Delta, None]:
        async with contextlib.aclosing(items):
            async for item in items:
                delta = self._read(item)
                if delta.text:
                    self._has_text = True
                    delta.text = self._stops.release(delta.text)
                if delta.text or delta.tool_calls or delta.logprobs or delta.further:
                    yield delta
                if self._stops.stopped:
                    return
        if self._stops.held:
            yield Delta(self._stops.held)
        if not (self._has_text or self._calls):
            keys = f"; it has the keys {self._further_keys}, and text goes under 'text'" if self._further_keys else ""
            logger.warning("%s: a result has no text and no tool call, so its answer is empty%s", self._graph, keys)

    def _read(self, item: Any) -> Delta:
        if isinstance(item, str) or not isinstance(item := as_dict(item), dict):
            self.completion_tokens += item is not None
            return Delta(_text(item))
        fields = dict(item)
        delta = Delta(_text(fields.pop("text", None)), further=fields)
        self.completion_tokens += bool(delta.text)
        self._reason = fields.pop("finish_reason", None) or self._reason
        for name in ("prompt_tokens", "completion_tokens"):
            if (count := fields.pop(name, None)) is not None:
                setattr(self, name, operator.index(count))
        if self._is_chat:
            delta.tool_calls = [self._tool_call(each) for each in fields.pop("tool_calls", None) or ()]
        if (logprobs := as_dict(fields.pop("logprobs", None))) is not None:
            entries = "content" if self._is_chat else "token_logprobs"
            delta.logprobs = logprobs if isinstance(logprobs, dict) else {entries: list(logprobs)}
        self._further_keys = list(fields)[:_KEYS_LOGGED] or self._further_keys
        return delta

    def _tool_call(self, given: Any) -> dict[str, Any]:
        """A call's first delta gets all that clients need: its index, an id, a type, and arguments as text."""
        if not isinstance(call := as_dict(given), dict):
            raise TypeError(f"tool_calls must be a list of dicts, but it holds a {type(given).__name__}")
        call = without_nulls(call)
        if function := as_dict(call.get("function")):
            call["function"] = function = without_nulls(function)
            if not isinstance(arguments := function.get("arguments", ""), str):
                arguments = formats.encode_json(arguments).decode()
            function["arguments"] = arguments
        if not 0 <= call.setdefault("index", self._calls) <= self._calls:
            raise ValueError(f"tool calls are numbered from 0, so the next cannot have the index {call['index']}")
        if call["index"] < self._calls:
            return call
        if call.setdefault("type", "function") == "function" and "name" not in (function or ()):
            raise TypeError('a tool call must have a name, as in {"function": {"name": ..., "arguments": ...}}')
        self._calls += 1
        return {"id": f"call_{uuid.uuid4().hex[:24]}"} | call


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"a graph behind the OpenAI routes gives text, not {type(value).__name__}")
    return value or ""


class Whole:
    """This is the sum of a choice's deltas."""

    def __init__(self) -> None:
        self.logprobs: dict[str, Any] = {}
        self.further: dict[str, Any] = {}
        self._texts: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self._arguments: list[list[str]] = []

    def add(self, delta: Delta) -> None:
        self._texts.append(delta.text)
        merge_fields(self.logprobs, delta.logprobs or {})
        merge_fields(self.further, delta.further)
        for call in delta.tool_calls:
            if call["index"] == len(self._calls):
                self._calls.append({name: value for name, value in call.items() if name != "index"})
                self._arguments.append([])
            self._arguments[call["index"]].append(call.get("function", {}).get("arguments", ""))

    def text(self) -> str:
        return "".join(self._texts)

    def message(self) -> dict[str, Any]:
        if not self._calls:
            return {"role": "assistant", "content": self.text()}
        calls = [
            call | {"function": call["function"] | {"arguments": "".join(pieces)}} if "function" in call else call
            for call, pieces in zip(self._calls, self._arguments, strict=True)
        ]
        return {"role": "assistant", "content": self.text() or None, "tool_calls": calls}
