"""Finds a model's task, and says what kind of value that task takes."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import transformers

import aiodag
from aiodag import mistakes
from aiodag_server.models.checkpoints import read_json

SPEECH = "automatic-speech-recognition"
SEQUENCE_TO_SEQUENCE = "text2text-generation"
"""transformers has no pipeline for this one, so aiodag adds it."""


class Task(NamedTuple):
    takes: Literal["text", "image", "audio"]
    is_batched: bool = True
    is_padded: bool = False
    """Texts of different lengths may share a pass, because the pipeline leaves the padding out of its results."""


TASKS = {
    SPEECH: Task("audio"),
    "audio-classification": Task("audio"),
    "image-text-to-text": Task("image", is_batched=False),
    SEQUENCE_TO_SEQUENCE: Task("text", is_padded=True),
    "text-generation": Task("text", is_padded=True),
    "text-classification": Task("text", is_padded=True),
    "token-classification": Task("text", is_padded=True),
    "fill-mask": Task("text", is_padded=True),
    "table-question-answering": Task("text", is_batched=False),
    "text-to-audio": Task("text", is_batched=False),
    "image-classification": Task("image"),
    "object-detection": Task("image"),
    "image-segmentation": Task("image", is_batched=False),
    "depth-estimation": Task("image", is_batched=False),
    "document-question-answering": Task("image", is_batched=False),
    "zero-shot-image-classification": Task("image", is_batched=False),
    "zero-shot-object-detection": Task("image", is_batched=False),
    "mask-generation": Task("image", is_batched=False),
    "any-to-any": Task("text", is_batched=False),
    "image-feature-extraction": Task("image"),
    "feature-extraction": Task("text"),
    "zero-shot-classification": Task("text", is_padded=True),
    "zero-shot-audio-classification": Task("audio", is_batched=False),
    "decision": Task("text", is_batched=False),
}
"""A model that has several tasks gets the first. Those that take a video or a pair of images are left out."""


def auto_classes(task: str) -> tuple[Any, ...]:
    if task == SEQUENCE_TO_SEQUENCE:
        return (transformers.AutoModelForSeq2SeqLM,)
    return tuple(transformers.pipelines.SUPPORTED_TASKS.get(task, {}).get("pt", ()))


def class_names(auto_class: Any, model_type: str | None) -> tuple[str, ...]:
    """Return the names of its classes for that type of model, without importing them."""
    names = auto_class._model_mapping._model_mapping.get(model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


def find_task(model: str, folder: Path, asked: str | None) -> str:
    """It goes by the model's own files, so a folder needs no tag on the Hub."""
    config = read_json(folder / "config.json")
    model_type, architectures = config.get("model_type"), set(config.get("architectures") or ())
    # The class of a bare model stands for tasks of every kind, so its processor says which of those it can have.
    processor = str([read_json(folder / f"{each}_config.json") for each in ("preprocessor", "processor")])
    kinds = {"text": True, "image": "image" in processor, "audio": "sampling_rate" in processor}
    classes = {
        name: {each for auto_class in auto_classes(name) for each in class_names(auto_class, model_type)}
        for name, task in TASKS.items()
        if kinds[task.takes]
    }
    if asked is not None:
        task = str(transformers.pipelines.TASK_ALIASES.get(asked, asked))
        if not classes.get(task):
            able = [each for each in classes if classes[each]]
            raise aiodag.GraphError(
                f"{model} cannot be served for the task {asked!r}{mistakes.candidates(asked, able)}"
            )
        return task
    for task in classes:
        if classes[task] & architectures:
            return task
    raise aiodag.GraphError(
        f"{model} is not supported: it is a {model_type} model ({', '.join(architectures) or 'of no named class'}), "
        "and transformers has no pipeline for that which takes a text, an image or audio"
    )
