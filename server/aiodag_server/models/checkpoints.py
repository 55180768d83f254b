"""Finds a model's files, fetching them if need be, and says which kind of model it is."""

import glob
import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from transformers import AutoTokenizer

import aiodag

Kind = Literal["language", "embedding", "reranking", "pipeline"]

LAYOUTS = ("llama", "mistral", "qwen2", "qwen3")
"""In these models a forward pass is an embedding, a run of layers, a norm and a head, and nothing else."""

BUILDING = threading.Lock()
"""This lock is held while a model is built.

transformers patches its classes and torch's default dtype meanwhile, and inline actors that did so at once would leave
each other's patches in place.
"""

_NEEDS = {
    "language": f"a language model must be causal and of the type {', '.join(LAYOUTS)}",
    "embedding": "an embedding model must be one of sentence-transformers, with a modules.json",
    "reranking": "a reranker must be a cross-encoder with one score",
}
_DECLARED_BY = {"language": "LanguageModel", "embedding": "Embedder", "reranking": "Reranker", "pipeline": "Pipeline"}
_WHOLE = "model.safetensors"
_FILES = ["*.json", "*.txt", "*.model", "*.jinja", _WHOLE]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "runs/*", "coreml/*"]
_snapshots: dict[str, tuple[Path, set[str]]] = {}
"""It holds each model's folder, which is named after its commit, and the patterns that were fetched into it."""


def kind_of(model: str) -> Kind:
    """Fetches only what it takes to tell."""
    folder = _download(model, ["config.json", "modules.json", "adapter_config.json"])
    if (folder / "adapter_config.json").is_file():
        raise aiodag.GraphError(f"{model} is not supported: it holds an adapter, which must be merged into its weights")
    if not (folder / "config.json").is_file():
        raise aiodag.GraphError(f"{model} has no config.json, so it is not a transformers model")
    config = read_json(folder / "config.json")
    architectures = config.get("architectures") or []
    if config.get("quantization_config"):
        raise aiodag.GraphError(f"{model} is not supported: its weights are quantized")
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        if len(config.get("id2label", ())) == 1:
            return "reranking"
    elif (folder / "modules.json").is_file():
        return "embedding"
    elif config.get("model_type") in LAYOUTS and all(name.endswith("ForCausalLM") for name in architectures):
        return "language"
    return "pipeline"


def fetch(model: str, kind: Kind) -> Path:
    """Return the folder that holds the model. A model of any kind may be taken as a pipeline."""
    if (actual := kind_of(model)) != kind != "pipeline":
        config = read_json(_download(model, ["config.json"]) / "config.json")
        raise aiodag.GraphError(
            f"{model} is not supported: it is a {config.get('model_type')} model ({config.get('architectures')}), "
            f"and {_NEEDS[kind]}. Declare it with {_DECLARED_BY[actual]}"
        )
    folder = _download(model, _FILES)
    if not (files := weight_files(folder)):
        raise aiodag.GraphError(f"{model} is not supported: it has no weights in safetensors files")
    if missing := [each for each in files if not each.is_file()]:
        _download(model, [glob.escape(os.path.relpath(each, folder)) for each in missing])
    for path in files:
        if not path.is_file():
            raise aiodag.GraphError(f"{model} lacks its weights' file {path.name}")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers reads: the one that the config names, the whole one, or the shards."""
    named = read_json(folder / "config.json").get("transformers_weights")
    path = folder / (named or (_WHOLE if (folder / _WHOLE).is_file() else f"{_WHOLE}.index.json"))
    if path.suffix == ".safetensors":
        return [path]
    shards = read_json(path).get("weight_map", {}).values() if path.suffix == ".json" else ()
    return [folder / each for each in sorted(set(shards))]


def load_tokenizer(folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise aiodag.GraphError(f"the tokenizer in {folder} cannot be loaded: {error}") from None


def check_loaded(folder: Path, missing: Iterable[str]) -> None:
    """`missing` are the tensors that transformers did not find, and has left random."""
    # Only a bare encoder's pooler has such a name, and it is not used.
    if needed := [name for name in missing if not name.startswith(("pooler.", "encoder.pooler."))]:
        more = f" and {len(needed) - 1} more tensors" if len(needed) > 1 else ""
        raise aiodag.GraphError(f"the weights in {folder} lack {min(needed)}{more}")


def read_json(path: Path) -> Any:
    """Return an empty dict if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise aiodag.GraphError(f"{path} cannot be read: {error}") from None


def _snapshot(model: str, patterns: list[str]) -> Path:
    """A reload declares its models again. It must not need the Hub for that, nor get other weights under one name."""
    folder, fetched = _snapshots.get(model, (None, set()))
    if folder is None or not folder.is_dir():  # The Hub's cache may have been emptied.
        fetched = set()
    elif fetched.issuperset(patterns):
        return folder
    commit = folder.name if folder else None
    folder = Path(
        huggingface_hub.snapshot_download(
            model, revision=commit, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
        )
    )
    _snapshots[model] = folder, fetched.union(patterns)
    return folder


def _download(model: str, patterns: list[str]) -> Path:
    if Path(model).is_dir():
        return Path(model).absolute()
    try:
        return _snapshot(model, patterns)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise aiodag.GraphError(
            f"the model {model!r} was not found: it is no folder here, and the Hugging Face Hub did not give it. "
            f"Check its name and, for a gated model, HF_TOKEN. ({cause})"
        ) from None
