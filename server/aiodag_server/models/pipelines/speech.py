"""This is the actor for the pipelines that take audio."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy
import torch
from pydantic import Field

import aiodag
from aiodag_server.models.hardware import Hardware
from aiodag_server.models.pipelines.audio import decode_audio
from aiodag_server.models.pipelines.base import BasePipeline, Call, grouped
from aiodag_server.models.pipelines.parameters import Parameters
from aiodag_server.models.pipelines.tasks import SPEECH

Audio = Annotated[bytes, Field(json_schema_extra={"contentMediaType": "audio/*"})]

_LEAST_SECONDS, _MOST_SECONDS, _MOST_SECONDS_AT_ONCE = 0.1, 3600, 300
_PROMPT_TOKENS = 220
"""A prompt keeps this many of its last tokens, which leaves half of Whisper's positions to the transcript."""
_TOKENS_A_SECOND = 25
"""Nobody speaks this quickly. On silence a model can repeat a word until its limit, while its whole batch waits."""
_LOUDEST = 16
"""A model hears nonsense in samples that were not scaled. Those that were may still overshoot 1."""


@aiodag.actor
class AudioPipeline(BasePipeline):
    def __init__(self, folder: Path, hardware: Hardware, task: str, parameters: dict[str, Any]) -> None:
        super().__init__(folder, hardware, task, parameters)
        self._rate = self._pipeline.feature_extractor.sampling_rate
        self._window = getattr(self._pipeline.feature_extractor, "n_samples", 0)
        """If it is not 0, the model always hears this many samples at once."""
        self._takes_prompts = hasattr(self._pipeline.tokenizer, "get_prompt_ids")

    @aiodag.batch(max_size=8)
    def run(self, value: list[Audio], parameters: list[Parameters | None] | None = None) -> list[Any]:
        return self._run(self._prepare_all(value, parameters))

    @aiodag.batch(max_size=8)
    def transcribe(self, audio: list[Audio], parameters: list[Parameters]) -> list[Any]:
        """As `run`, but it leaves out the parameters that the model has no use for.

        It adds the `duration` in seconds, the `language` if that is known, and whether the chunks `are_words`.
        """
        calls = self._prepare_all(audio, list(map(self._usable, parameters)))
        results = zip(calls, self._run(calls), strict=True)
        return [
            self._described(call, each) if type(call) is Call and type(each) is dict else each for call, each in results
        ]

    def _usable(self, parameters: Any) -> Any:
        if not self._model.can_generate():
            return {"return_timestamps": "word"} if parameters.get("return_timestamps") else {}
        has_languages = getattr(self._model.generation_config, "is_multilingual", False)
        unusable = (() if has_languages else ("language", "return_language")) + (
            () if self._takes_prompts else ("prompt",)
        )
        return {name: each for name, each in parameters.items() if name not in unusable}

    def _described(self, call: Call, result: dict[str, Any]) -> dict[str, Any]:
        heard = (each["language"] for each in result.get("chunks", ()) if each.get("language"))
        return result | {
            "duration": len(call.value) / self._rate,
            "language": next(heard, call.parameters.get("language")),
            "are_words": call.parameters.get("return_timestamps") == "word",
        }

    def _prepare(self, call: Call) -> Call:
        samples, parameters = call
        limit = _MOST_SECONDS if self._window or "chunk_length_s" in parameters else _MOST_SECONDS_AT_ONCE
        if isinstance(samples, bytes | bytearray):
            samples = decode_audio(bytes(samples), self._rate, limit)
        elif not (isinstance(samples, numpy.ndarray) and samples.ndim == 1 and samples.dtype.kind == "f"):
            raise aiodag.InvalidInputError(f"the audio must be a file's bytes, or floats at {self._rate} Hz")
        elif not numpy.abs(samples).max(initial=0) <= _LOUDEST:
            raise aiodag.InvalidInputError("the audio's floats must be from -1 to 1: divide 16-bit samples by 32768")
        if len(samples) < _LEAST_SECONDS * self._rate:
            raise aiodag.InvalidInputError(f"the audio is shorter than {_LEAST_SECONDS} s")
        if self._task == SPEECH and len(samples) > self._window > 0 and "chunk_length_s" not in parameters:
            # The model finds where its next window starts by its own timestamps.
            parameters = parameters | {"return_timestamps": parameters.get("return_timestamps") or True}
        return Call(samples, parameters)

    def _keywords(self, calls: list[Call]) -> dict[str, Any]:
        keywords = dict(super()._keywords(calls))
        settings = dict(keywords.get("generate_kwargs", {}))
        if prompt := keywords.pop("prompt", None):
            if not self._takes_prompts:
                raise aiodag.InvalidInputError("prompt: this model takes none")
            start, *tokens = self._pipeline.tokenizer.get_prompt_ids(prompt).tolist()
            settings["prompt_ids"] = torch.tensor([start, *tokens[-_PROMPT_TOKENS:]], device=self._model.device)
        most = int(_TOKENS_A_SECOND * (1 + max(len(each.value) for each in calls) / self._rate))
        if self._model.can_generate() and most < _PROMPT_TOKENS and "max_new_tokens" not in settings:
            settings.setdefault("max_length", most)  # It does not count the prompt.
        return keywords | {"generate_kwargs": settings} if settings else keywords

    def _passes(self, calls: list[Call]) -> Iterable[list[int]]:
        # In a batch, the pipeline reports the first file's language for all, and times words by the longest file.
        if calls[0].parameters.get("return_language") or calls[0].parameters.get("return_timestamps"):
            return grouped(range(len(calls)))
        return grouped(max(len(each.value), self._window) for each in calls)
