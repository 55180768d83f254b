"""These are the actors for pipelines that take text or images. Each kind has its own, so that HTTP knows an upload.

A pipeline takes a text that stands for an image as a path or a URL to read. None ever reaches it.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

import aiodag
from aiodag_server.models.hardware import Hardware
from aiodag_server.models.padding import MOST_PADDING, by_length, ignores_padding
from aiodag_server.models.pipelines.base import BasePipeline, Call, grouped
from aiodag_server.models.pipelines.parameters import Parameters
from aiodag_server.models.pipelines.tasks import TASKS

OTHER_FORMS: dict[str, Any] = {
    "text-classification": dict[str, str],
    "table-question-answering": dict[str, Any],
    "text-generation": list[dict[str, str]],
}
"""Besides a text, these tasks take a pair of texts, a table with a query, and messages."""

_TRUNCATING: dict[str, dict[str, Any]] = {
    "text-generation": {"handle_long_generation": "hole"},
    "fill-mask": {"tokenizer_kwargs": {"truncation": True}},
    "token-classification": {},
}
"""These pipelines have their own words for `truncation`. A prompt loses its start, so that the answer fits."""
_MOST_CHARACTERS = 200_000
_MOST_TOKENS = 8192
"""It holds for a model whose positions have no end."""
_NEW_TOKENS = 256
"""The text-generation pipeline makes this many by default."""
_READS_THE_PADDING = ("repetition_penalty", "no_repeat_ngram_size", "min_length", "max_length")
"""These settings of `generate()` take the padding for a part of the prompt."""


@aiodag.actor
class TextPipeline(BasePipeline):
    def __init__(self, folder: Path, hardware: Hardware, task: str, parameters: dict[str, Any]) -> None:
        super().__init__(folder, hardware, task, parameters)
        self._tokenizer = tokenizer = self._pipeline.tokenizer
        self._continues = task == "text-generation"
        if self._continues and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        positions = getattr(self._model.config, "max_position_embeddings", None) or -1
        own_limit = min(positions, getattr(tokenizer, "model_max_length", positions))
        self._most_tokens = own_limit if positions > 0 else _MOST_TOKENS
        self._forward, self._pipeline.forward = self._pipeline.forward, self._checked_forward

    @aiodag.batch(max_size=32)
    def run(
        self,
        value: list[str | dict[str, Any] | list[dict[str, str]]],
        parameters: list[Parameters | None] | None = None,
    ) -> list[Any]:
        return self._run(self._prepare_all(value, parameters))

    def _prepare(self, call: Call) -> Call:
        other = getattr(OTHER_FORMS.get(self._task), "__origin__", str)
        is_conversation = isinstance(call.value, list) and call.value and all(map(_is_message, call.value))
        if not isinstance(call.value, str | other) or (isinstance(call.value, list) and not is_conversation):
            raise aiodag.InvalidInputError(f"inputs: it must be a text, not this {type(call.value).__name__}")
        if self._task == "text-classification" and isinstance(call.value, dict) and not _is_pair(call.value):
            raise aiodag.InvalidInputError("inputs: a pair has a `text` and a `text_pair`, and nothing else")
        if (length := len(str(call.value))) > _MOST_CHARACTERS:
            raise aiodag.InvalidInputError(f"inputs: too long at {length} characters; the limit is {_MOST_CHARACTERS}")
        return call

    def _keywords(self, calls: list[Call]) -> dict[str, Any]:
        keywords = dict(super()._keywords(calls))
        if self._task in _TRUNCATING and keywords.pop("truncation", False):
            keywords |= _TRUNCATING[self._task]
        return keywords

    def _checked_forward(self, inputs: Any, **settings: Any) -> Any:
        """A position past the model's last would trip an assertion on a GPU, which the actor does not survive."""
        if hasattr(tokens := inputs.get("input_ids"), "shape"):
            length, limit = tokens.shape[-1], self._most_tokens
            own = self._model.generation_config.max_new_tokens if self._continues else None
            new = settings.get("max_new_tokens", own or _NEW_TOKENS) if self._continues else 0
            if length + new > limit:
                advice = f", with max_new_tokens={new}" if new else ""
                raise aiodag.InvalidInputError(f"inputs: too long at {length} tokens{advice}; the model takes {limit}")
        return self._forward(inputs, **settings)

    def _passes(self, calls: list[Call]) -> Iterable[list[int]]:
        if not all(isinstance(each.value, str) and each.value for each in calls):
            return grouped(range(len(calls)))
        lengths = list(map(len, self._tokenizer([each.value for each in calls], verbose=False)["input_ids"]))
        if not (TASKS[self._task].is_padded and ignores_padding(self._model.config)):
            return by_length(lengths, 0)
        if not self._model.can_generate():
            return by_length(lengths)
        settings = self._model.generation_config.to_diff_dict() | calls[0].parameters
        reads_it = self._continues and settings.keys() & _READS_THE_PADDING
        # Here a pass is many steps, so far more padding is worth it.
        return by_length(lengths, 0 if reads_it else 32 * MOST_PADDING)

    def _call_with_list(self, calls: list[Call]) -> list[Any]:
        results = super()._call_with_list(calls)
        # For one text this pipeline gives a list of its label, and for a list of texts it gives the bare labels.
        is_bare = self._task == "text-classification" and "top_k" not in calls[0].parameters
        return [[each] for each in results] if is_bare else results


def _is_pair(value: dict[str, Any]) -> bool:
    """The tokenizer takes the keys as its arguments, and ignores one that is misspelt."""
    return {"text"} <= value.keys() <= {"text", "text_pair"} and all(isinstance(each, str) for each in value.values())


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), str) for name in ("role", "content"))


@aiodag.actor
class ImagePipeline(BasePipeline):
    @aiodag.batch(max_size=16)
    def run(self, value: list[Image.Image], parameters: list[Parameters | None] | None = None) -> list[Any]:
        return self._run(self._prepare_all(value, parameters))

    def _prepare(self, call: Call) -> Call:
        if not isinstance(call.value, Image.Image):
            raise aiodag.InvalidInputError(f"inputs: it must be a PIL image, not {type(call.value).__name__}")
        if max(call.value.size) > 200 * min(call.value.size):  # Scaled up by its short side, it would fill the memory.
            raise aiodag.InvalidInputError("inputs: one side of the image is more than 200 times as long as the other")
        return call

    def _passes(self, calls: list[Call]) -> Iterable[list[int]]:
        # A classifier scales every image to one size, and a detector keeps its shape.
        return grouped(each.value.size if self._task == "object-detection" else None for each in calls)
