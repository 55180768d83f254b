"""There is one actor for each kind of value, so that HTTP knows a text from an upload.

A pipeline takes a text that stands for an image or for audio as a path or a URL to read. None ever reaches it.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
from PIL import Image

import aiodag
from aiodag_server.models.hardware import Hardware
from aiodag_server.models.padding import MOST_PADDING, by_length, ignores_padding
from aiodag_server.models.pipelines.audio import decode_audio
from aiodag_server.models.pipelines.base import BasePipeline, Call, grouped
from aiodag_server.models.pipelines.parameters import Parameters
from aiodag_server.models.pipelines.tasks import SPEECH, TASKS

OTHER_FORMS: dict[str, Any] = {
    "text-classification": dict[str, str],
    "table-question-answering": dict[str, Any],
    "text-generation": list[dict[str, str]],
}
"""Besides a text, these tasks take a pair of texts, a table with a query, and messages."""

_MOST_CHARACTERS = 200_000
_MOST_TOKENS = 8192
"""It holds for a model whose positions have no end."""
_NEW_TOKENS = 256
"""The text-generation pipeline makes this many by default."""
_READS_THE_PADDING = ("repetition_penalty", "no_repeat_ngram_size", "min_length", "max_length")
"""These settings of `generate()` take the padding for a part of the prompt."""
_MOST_SECONDS, _MOST_SECONDS_AT_ONCE = 3600, 300


@aiodag.actor
class TextPipeline(BasePipeline):
    def __init__(self, folder: Path, hardware: Hardware, task: str, parameters: dict[str, Any]) -> None:
        super().__init__(folder, hardware, task, parameters)
        self._tokenizer = tokenizer = self._pipeline.tokenizer
        self._continues = task == "text-generation"
        if self._continues and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        positions = getattr(self._model.config, "max_position_embeddings", None) or -1
        self._most_tokens = min(positions, getattr(tokenizer, "model_max_length", positions)) if positions > 0 else None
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
        if (length := len(str(call.value))) > _MOST_CHARACTERS:
            raise aiodag.InvalidInputError(f"inputs: too long at {length} characters; the limit is {_MOST_CHARACTERS}")
        return call

    def _checked_forward(self, inputs: Any, **settings: Any) -> Any:
        """A position past the model's last would trip an assertion on a GPU, which the actor does not survive."""
        if hasattr(tokens := inputs.get("input_ids"), "shape"):
            length, limit = tokens.shape[-1], self._most_tokens or _MOST_TOKENS
            own = self._model.generation_config.max_new_tokens if self._continues else None
            new = settings.get("max_new_tokens", own or _NEW_TOKENS) if self._continues else 0
            if length + new > limit:
                advice = f", with max_new_tokens={new}" if new else ', and "truncation" is not set'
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


@aiodag.actor
class AudioPipeline(BasePipeline):
    def __init__(self, folder: Path, hardware: Hardware, task: str, parameters: dict[str, Any]) -> None:
        super().__init__(folder, hardware, task, parameters)
        self._rate = self._pipeline.feature_extractor.sampling_rate
        self._window = getattr(self._pipeline.feature_extractor, "n_samples", 0)
        """If it is not 0, the model always hears this many samples at once."""

    @aiodag.batch(max_size=8)
    def run(self, value: list[bytes], parameters: list[Parameters | None] | None = None) -> list[Any]:
        return self._run(self._prepare_all(value, parameters))

    @aiodag.batch(max_size=8)
    def transcribe(self, audio: list[bytes], parameters: list[Parameters | None]) -> list[Any]:
        """As `run`, with each file's `duration` in seconds. Timestamps and the language come as the model has them."""
        calls = self._prepare_all(audio, list(map(self._within_reach, parameters)))
        return [
            result | {"duration": len(call.value) / self._rate}
            if type(call) is Call and type(result) is dict
            else result
            for call, result in zip(calls, self._run(calls), strict=True)
        ]

    def _within_reach(self, parameters: Any) -> Any:
        if self._model.can_generate():
            has_languages = getattr(self._model.generation_config, "is_multilingual", False)
            return {name: each for name, each in parameters.items() if has_languages or "language" not in name}
        return {"return_timestamps": "word"} if parameters.get("return_timestamps") else {}

    def _prepare(self, call: Call) -> Call:
        samples, parameters = call
        limit = _MOST_SECONDS if self._window or "chunk_length_s" in parameters else _MOST_SECONDS_AT_ONCE
        if isinstance(samples, bytes | bytearray):
            samples = decode_audio("audio", bytes(samples), self._rate, limit)
        elif not (isinstance(samples, numpy.ndarray) and samples.ndim == 1 and samples.dtype.kind == "f"):
            raise aiodag.InvalidInputError(f"audio: it must be a file's bytes, or floats at {self._rate} Hz")
        if self._task == SPEECH and len(samples) > self._window > 0 and "chunk_length_s" not in parameters:
            # The model finds where its next window starts by its own timestamps.
            parameters = parameters | {"return_timestamps": parameters.get("return_timestamps") or True}
        return Call(samples, parameters)

    def _keywords(self, parameters: dict[str, Any]) -> dict[str, Any]:
        keywords = dict(super()._keywords(parameters))
        if prompt := keywords.pop("prompt", None):
            if not hasattr(self._pipeline.tokenizer, "get_prompt_ids"):
                raise aiodag.InvalidInputError("prompt: this model takes none")
            tokens = self._pipeline.tokenizer.get_prompt_ids(prompt, return_tensors="pt").to(self._model.device)
            keywords["generate_kwargs"] = keywords.get("generate_kwargs", {}) | {"prompt_ids": tokens}
        return keywords

    def _passes(self, calls: list[Call]) -> Iterable[list[int]]:
        # In a batch, the pipeline reports the first file's language for all, and times words by the longest file.
        if calls[0].parameters.get("return_language") or calls[0].parameters.get("return_timestamps"):
            return grouped(range(len(calls)))
        return grouped(max(len(each.value), self._window) for each in calls)
