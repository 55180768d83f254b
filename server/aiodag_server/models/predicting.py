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
from aiodag_server.models.pipelines.speech import Audio, AudioPipeline
from aiodag_server.models.pipelines.tasks import TASKS, find_task

_ACTORS = {"text": actors.TextPipeline, "image": actors.ImagePipeline, "audio": AudioPipeline}
_Texts = Annotated[list[str], Field(min_length=1, max_length=2048, fail_fast=True)]
_PAUSE_SECONDS, _PHRASE_CHARACTERS = 0.7, 70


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
        """Declares any model that has a transformers pipeline.

        Its batched method `run(value, parameters=None)` gives what that pipeline gives for the value.

        Args:
            model: This is a name on the Hugging Face Hub, or a folder.
            task: This is the pipeline's task. By default it follows from the model's class.
            dtype: This is `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is float32 on a CPU, and the model's own
                type on a GPU.
            parameters: These arguments are passed to the pipeline with every call.
            device: This is `"cpu"` or `"cuda"`. `"auto"` takes the GPUs if there are any.
            actors_in_all: This counts the processes of all your models, so that each gets an equal share of the cores
                or the GPUs.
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
    predict.__annotations__["inputs"] = {"text": text, "image": Image.Image, "audio": Audio}[TASKS[task].takes]
    return aiodag.flow(predict, step=one_value)


def flow_of_transcriber(pipeline: Any) -> Any:
    with aiodag.InputNode() as inp:
        one_file = pipeline.transcribe.bind(inp[0], inp[1])

    @aiodag.flow(step=one_file)
    async def transcribe(
        step: aiodag.Dag,
        audio: Audio,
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
        result = {"text": heard["text"].strip(), "duration": heard["duration"]}
        if not is_timed:
            return result
        spans = [_span(each, heard["duration"]) for each in heard.get("chunks", ())]
        if by_word:
            result["words"] = [{"word": each["text"], "start": each["start"], "end": each["end"]} for each in spans]
        segments = [{"id": at} | each for at, each in enumerate(_phrases(spans) if heard["are_words"] else spans)]
        return result | {"language": heard["language"] or "unknown", "segments": segments}

    return transcribe


def _span(chunk: dict[str, Any], duration: float) -> dict[str, Any]:
    """A model gives no end for speech that is cut off, and may give times that are outside the file."""
    start, end = chunk["timestamp"]
    start = max(0.0, min(float(start or 0), duration))
    end = duration if end is None else max(start, min(float(end), duration))
    return {"text": chunk["text"].strip(), "start": start, "end": end}


def _phrases(words: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A phrase ends with its sentence, at a pause, or when it is as long as a subtitle can be."""
    phrases: list[dict[str, Any]] = []
    for word in words:
        last = phrases[-1] if phrases else None
        if (
            last is None
            or last["text"].endswith((".", "?", "!"))
            or word["start"] > last["end"] + _PAUSE_SECONDS
            or len(last["text"]) > _PHRASE_CHARACTERS
        ):
            phrases.append(dict(word))
        else:
            last |= {"text": f"{last['text']} {word['text']}", "end": word["end"]}
    return phrases
