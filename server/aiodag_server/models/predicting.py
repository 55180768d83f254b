"""Declares a model that runs through a transformers pipeline, as an actor and as flows."""

from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import Field

import aiodag
from aiodag_server.models.checkpoints import fetch
from aiodag_server.models.declaring import ModelClass
from aiodag_server.models.fan_out import for_each
from aiodag_server.models.hardware import Device
from aiodag_server.models.pipelines import actors
from aiodag_server.models.pipelines.parameters import Parameters
from aiodag_server.models.pipelines.tasks import TASKS, find_task

_ACTORS = {"text": actors.TextPipeline, "image": actors.ImagePipeline, "audio": actors.AudioPipeline}
_Texts = Annotated[list[str], Field(min_length=1, max_length=2048, fail_fast=True)]


class PipelineClass(ModelClass):
    def bind(
        self,
        model: str,
        task: str | None = None,
        dtype: str = "auto",
        *,
        parameters: dict[str, Any] | None = None,
        device: Device = "auto",
        actors_in_all: int | None = None,
    ) -> Any:
        """Declare a model. Its `run` takes one value, and gives what transformers' `pipeline` gives for it.

        `parameters` are passed to the pipeline with every call.
        """
        task = find_task(model, folder := fetch(model, "pipeline"), task)
        return self._declare(_ACTORS[TASKS[task].takes], folder, dtype, device, actors_in_all, task, parameters or {})


Pipeline = PipelineClass()


def flow_of_pipeline(pipeline: Any, task: str) -> Any:
    with aiodag.InputNode() as inp:
        one_value = pipeline.run.bind(inp[0], inp[1])

    async def predict(step: aiodag.Dag, inputs: Any, parameters: Parameters | None = None) -> Any:
        if isinstance(inputs, list) and not any(isinstance(each, dict) for each in inputs):
            return await for_each(inputs, lambda each: step.execute(each, parameters))
        return await step.execute(inputs, parameters)

    example = "Paris is the capital of [MASK]." if task == "fill-mask" else "Maria lives in Paris, and she loves it."
    text = Annotated[str | _Texts | actors.OTHER_FORMS.get(task, str), Field(examples=[example])]  # type: ignore[valid-type]
    predict.__annotations__["inputs"] = {"text": text, "image": Image.Image, "audio": bytes}[TASKS[task].takes]
    return aiodag.flow(predict, step=one_value)


def flow_of_transcriber(pipeline: Any) -> Any:
    with aiodag.InputNode() as inp:
        one_file = pipeline.transcribe.bind(inp[0], inp[1])

    @aiodag.flow(step=one_file)
    async def transcribe(
        step: aiodag.Dag,
        audio: bytes,
        language: str | None = None,
        prompt: str | None = None,
        temperature: Annotated[float, Field(ge=0, le=1)] = 0,
        response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json",
        timestamp_granularities: list[Literal["segment", "word"]] | None = None,
    ) -> dict[str, Any]:
        is_timed, by_word = response_format not in ("json", "text"), "word" in (timestamp_granularities or ())
        asked = {"language": language, "prompt": prompt, "temperature": temperature >= 0.001 and temperature}
        asked |= {"return_timestamps": is_timed and ("word" if by_word else True), "return_language": is_timed}
        heard = await step.execute(audio, {name: value for name, value in asked.items() if value})
        text, duration, chunks = heard["text"].strip(), heard["duration"], heard.get("chunks", [])
        if not is_timed:
            return {"text": text, "duration": duration}
        spans = [(each["text"].strip(), _times(duration, *each["timestamp"])) for each in chunks]
        found = next((each["language"] for each in chunks if each.get("language")), language)
        result = {"text": text, "duration": duration, "language": found or "unknown"}
        if by_word:
            result["words"] = [{"word": word} | times for word, times in spans]
            spans = [(text, _times(duration))]
        return result | {"segments": [{"id": at, "text": said} | times for at, (said, times) in enumerate(spans)]}

    return transcribe


def _times(duration: float, start: float | None = None, end: float | None = None) -> dict[str, float]:
    """A model gives no end for speech that is cut off, and may give one that is past the file's."""
    return {"start": min(start or 0.0, duration), "end": duration if end is None else min(end, duration)}
