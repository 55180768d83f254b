"""Runs a batch of calls through a transformers pipeline, so that each gets what it would get alone."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

import aiodag
from aiodag_server.models.checkpoints import BUILDING, check_loaded, load_tokenizer, read_json
from aiodag_server.models.hardware import Hardware, avoid_cudnn_attention
from aiodag_server.models.pipelines.parameters import Generation, check_parameters
from aiodag_server.models.pipelines.seq2seq import SequenceToSequence
from aiodag_server.models.pipelines.tasks import SEQUENCE_TO_SEQUENCE, TASKS, auto_classes, class_names

logger = logging.getLogger("aiodag")


class Call(NamedTuple):
    value: Any
    parameters: dict[str, Any]


class BasePipeline:
    def __init__(self, folder: Path, hardware: Hardware, task: str, parameters: dict[str, Any]) -> None:
        """`parameters` are the defaults of every call."""
        avoid_cudnn_attention(hardware)
        self._task, self._defaults = task, parameters
        with BUILDING:
            self._pipeline = _load(folder, hardware, task)
        self._model = self._pipeline.model

    def _prepare(self, call: Call) -> Call:
        """Check the value, and put it into the form that the pipeline takes."""
        raise NotImplementedError

    def _passes(self, calls: list[Call]) -> Iterable[list[int]]:
        """Divide calls with equal parameters into those that can share a forward pass."""
        raise NotImplementedError

    def _prepare_all(self, values: list[Any], parameters: Any) -> list[Call | Exception]:
        calls: list[Call | Exception] = []
        for value, given in zip(values, parameters, strict=True):
            try:
                call = Call(value, self._defaults | check_parameters(given))
                if self._task.startswith("zero-shot") and "candidate_labels" not in call.parameters:
                    raise aiodag.InvalidInputError("parameters.candidate_labels: this model requires it")
                calls.append(self._prepare(call))
            except aiodag.InvalidInputError as error:
                calls.append(error)
        return calls

    def _run(self, calls: list[Any]) -> list[Any]:
        """An exception among the calls stays as its result."""
        results, alike = list(calls), grouped(repr(each.parameters) if type(each) is Call else None for each in calls)
        for indexes in (each for each in alike if type(calls[each[0]]) is Call):
            is_batched = len(indexes) > 1 and TASKS[self._task].is_batched
            passes = self._passes([calls[at] for at in indexes]) if is_batched else grouped(indexes)
            for places in passes:
                for place, result in zip(places, self._together([calls[indexes[at]] for at in places]), strict=True):
                    results[indexes[place]] = result
        return results

    def _together(self, calls: list[Call]) -> list[Any]:
        if len(calls) > 1:
            try:
                return self._call_with_list(calls)
            except Exception as error:  # One of them is at fault, or their tensors do not stack.
                logger.debug("a batch failed, so its calls run one by one: %r", error)
        return list(map(self._alone, calls))

    def _call_with_list(self, calls: list[Call]) -> list[Any]:
        values, keywords = [each.value for each in calls], self._keywords(calls)
        return list(self._pipeline(values, batch_size=len(calls), **keywords))

    def _alone(self, call: Call) -> Any:
        try:
            return self._pipeline(call.value, **self._keywords([call]))
        except aiodag.InvalidInputError as error:
            return error
        except (ValueError, TypeError, transformers.pipelines.PipelineException) as error:
            return aiodag.InvalidInputError(f"the model's {self._task} pipeline refuses this call: {str(error)[:500]}")
        except Exception as error:
            return error

    def _keywords(self, calls: list[Call]) -> dict[str, Any]:
        """The pipelines that generate from more than a text take the settings for that apart."""
        parameters = calls[0].parameters
        if self._task in ("text-generation", SEQUENCE_TO_SEQUENCE) or not self._model.can_generate():
            return parameters
        settings = {name: value for name, value in parameters.items() if name in Generation.__annotations__}
        others = {name: value for name, value in parameters.items() if name not in settings}
        return others | {"generate_kwargs": others.get("generate_kwargs", {}) | settings} if settings else others


def grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indexes of the equal keys."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity, shows_progress = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if shows_progress:
            transformers.logging.enable_progress_bar()


def _load(folder: Path, hardware: Hardware, task: str) -> Any:
    model_type = read_json(folder / "config.json").get("model_type")
    auto_class = next(each for each in auto_classes(task) if class_names(each, model_type))
    try:
        # `pipeline` does not say which weights it has left random. In their stored dtype, they are only mapped here.
        with _quietly():
            report = auto_class.from_pretrained(folder, dtype="auto", output_loading_info=True)[1]
        # What is not a layer's is for training, as the embedding of a masked frame is.
        check_loaded(folder, [name for name in report["missing_keys"] if name.endswith((".weight", ".bias"))])
        if task != SEQUENCE_TO_SEQUENCE:
            return transformers.pipeline(task, str(folder), device=hardware.device, dtype=hardware.dtype)
        model = auto_class.from_pretrained(folder, dtype=hardware.dtype)
        return SequenceToSequence(model, load_tokenizer(folder), task=task, device=hardware.device)
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise aiodag.GraphError(f"transformers cannot load {folder}: {' '.join(str(error).split())[:500]}") from None
