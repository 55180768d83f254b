"""From the bodies of OpenAI requests to the keywords of a graph.

A standard field goes to the graph's input of that name. If there is none it is refused, unless it changes nothing.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec

from aiodag_server import schemas
from aiodag_server.problems import Problem
from aiodag_server.protocols.base import converted

MOST_CHOICES = 128

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "max_tokens": (),
    "temperature": (1,),
    "top_p": (1,),
    "seed": (),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "ignore_eos": (False,),
    "logit_bias": ({},),
    "logprobs": (),
    "top_logprobs": (0,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "dimensions": (),
}
_NEEDS_MORE_THAN_TEXT = {"logprobs", "top_logprobs", "tools", "functions", "audio", "modalities"}

StopText = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Generation(msgspec.Struct, kw_only=True):
    n: Annotated[int, msgspec.Meta(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    stop: StopText | Annotated[list[StopText], msgspec.Meta(max_length=64)] | None = None
    seed: int | None = None
    # The rest are here to be checked, whatever the graph checks.
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 1
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] = 1
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1
    presence_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0
    ignore_eos: bool = False


class _Part(msgspec.Struct):
    type: str
    text: str = ""


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[Any] | None = None


class _Chat(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1, max_length=10_000)]


class _Completion(msgspec.Struct):
    prompt: str | Annotated[list[str | int | list[int]], msgspec.Meta(min_length=1)]


class Embedding(msgspec.Struct):
    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"


def _body_schema(*parts: type) -> dict[str, Any]:
    described, definitions = msgspec.json.schema_components(parts, ref_template="{name}")
    properties: dict[str, Any] = {"model": {"type": "string"}}
    required = []
    for part in schemas.inlined(list(described), definitions):
        properties |= part["properties"]
        required += part["required"]
    return {"type": "object", "properties": properties, "required": required}


BODY_SCHEMAS = {
    "messages": _body_schema(_Chat, Generation),
    "prompt": _body_schema(_Completion, Generation),
    "texts": _body_schema(Embedding),
}
"""For OpenAPI, by the input that a route's graphs have."""


def settings_for(body: dict[str, Any], inputs: Collection[str]) -> dict[str, Any]:
    if "max_completion_tokens" in body:
        body = body | {"max_tokens": body["max_completion_tokens"]}
    settings = {}
    for name, neutral in _NEUTRAL.items():
        if name not in body or (name == "logprobs" and body[name] is False):
            continue
        if name in inputs and name not in _NEEDS_MORE_THAN_TEXT:
            settings[name] = body[name]
        elif body[name] not in neutral:
            field = "max_completion_tokens" if name == "max_tokens" and "max_completion_tokens" in body else name
            raise Problem(400, f"{field}: this model does not support it")
    return settings


def messages_of(body: dict[str, Any]) -> list[dict[str, str]]:
    messages = []
    for index, message in enumerate(converted(body, _Chat).messages):
        field = f"messages[{index}]"
        if message.tool_calls:
            raise Problem(400, f"{field}.tool_calls: tools are not supported")
        if message.content is None:
            raise Problem(400, f"{field}.content: it is required")
        parts = [_Part("text", message.content)] if isinstance(message.content, str) else message.content
        if other := next((part.type for part in parts if part.type != "text"), None):
            raise Problem(400, f"{field}.content: only text is supported, not {other[:100]!r}")
        role = "system" if message.role == "developer" else message.role
        messages.append({"role": role, "content": "\n".join(part.text for part in parts)})
    return messages


def prompts_of(body: dict[str, Any]) -> list[Any]:
    """Each is a text or a list of tokens."""
    prompt = converted(body, _Completion).prompt
    if isinstance(prompt, str) or all(isinstance(each, int) for each in prompt):
        return [prompt]
    return prompt
