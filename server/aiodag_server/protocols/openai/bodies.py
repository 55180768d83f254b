"""These are the bodies of OpenAI requests, with the ranges of the published schema."""

from typing import Annotated, Any, Literal

import msgspec

from aiodag_server.http.payloads import schemas
from aiodag_server.protocols.base import Body, converted, without_nulls

MOST_CHOICES = 128
MOST_TEXTS = 2048

_WHOLE_NUMBERS = ("n", "seed", "max_tokens", "max_completion_tokens", "best_of", "top_logprobs", "dimensions", "top_n")

StopText = Annotated[str, msgspec.Meta(max_length=1000)]
Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Generation(msgspec.Struct, kw_only=True):
    n: Annotated[int, msgspec.Meta(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    stop: StopText | Annotated[list[StopText], msgspec.Meta(max_length=64)] | None = None
    seed: int | None = None
    # The rest are here to be checked, whatever the graph checks.
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    ignore_eos: bool = False

    @property
    def stops(self) -> list[str]:
        """An empty string stops nothing."""
        return [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if each]


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None


class Chat(Generation, kw_only=True):
    messages: Annotated[
        list[Message],
        msgspec.Meta(min_length=1, max_length=10_000, examples=[[{"role": "user", "content": "Hello"}]]),
    ]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0


class Completion(Generation, kw_only=True):
    prompt: Annotated[Any, msgspec.Meta(examples=["Once upon a time"])]
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] = 16
    best_of: Annotated[int, msgspec.Meta(ge=0)] = 1


class Embedding(msgspec.Struct):
    input: Annotated[Any, msgspec.Meta(examples=["Once upon a time"])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Reranking(msgspec.Struct):
    query: Annotated[str, msgspec.Meta(examples=["Where is Paris?"])]
    documents: Annotated[
        list[Any], msgspec.Meta(min_length=1, max_length=MOST_TEXTS, examples=[["Cats purr.", "Paris is in France."]])
    ]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool | None = None


class Transcription(msgspec.Struct):
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False


def read(body: dict[str, Any], kind: type[Body]) -> Body:
    """JSON Schema takes 2.0 for an integer, so such a field becomes one in `body` too."""
    for name in _WHOLE_NUMBERS:
        if type(value := body.get(name)) is float and value.is_integer():
            body[name] = int(value)
    return converted(without_nulls(body), kind)


def _schema(kind: type) -> dict[str, Any]:
    (described,), definitions = msgspec.json.schema_components([kind], ref_template="{name}")
    schema = schemas.inlined(described, definitions)
    properties = {"model": {"type": "string"}} | schema["properties"]
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


_TEXT = {"type": "string"}
_TOKENS = {"type": "array", "items": {"type": "integer"}}
_TEXTS = {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}, _TOKENS, {"type": "array", "items": _TOKENS}]}

SCHEMAS = {
    "messages": _schema(Chat),
    "prompt": _schema(Completion),
    "texts": _schema(Embedding),
    "documents": _schema(Reranking),
    "audio": _schema(Transcription) | {"required": ["file"]},
}
"""OpenAPI shows these. They are kept by the input that a route's graphs have."""
# These are checked apart, where their sizes are bounded first.
SCHEMAS["prompt"]["properties"]["prompt"] |= _TEXTS
SCHEMAS["documents"]["properties"]["documents"]["items"] = {
    "anyOf": [_TEXT, {"type": "object", "properties": {"text": _TEXT}, "required": ["text"]}]
}
SCHEMAS["audio"]["properties"]["file"] = {"type": "string", "format": "binary"}
SCHEMAS["texts"]["properties"]["input"] |= _TEXTS
SCHEMAS["messages"]["properties"]["messages"]["items"]["properties"]["content"] |= {
    "anyOf": [_TEXT, {"type": "array", "items": {"type": "object"}}, {"type": "null"}]
}
