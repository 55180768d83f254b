"""Finds a model's files, fetching them if need be, and refuses models that cannot be split."""

import json
from pathlib import Path

import huggingface_hub

import aiodag

LAYOUTS = ("llama", "mistral", "qwen2", "qwen3")
"""Model types whose forward pass is an embedding, a run of layers, a norm and a head, and nothing else."""

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = "model*.safetensors"


def fetch(model: str) -> Path:
    """The folder that holds the model. Its weights are fetched only once its layout is known to be supported."""
    folder = _download(model, ["config.json"])
    if not (folder / "config.json").is_file():
        raise aiodag.GraphError(f"{model} has no config.json, so it is not a transformers model")
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise aiodag.GraphError(f"the config.json of {model} cannot be read: {error}") from None
    causal = all(name.endswith("ForCausalLM") for name in config.get("architectures") or [])
    if config.get("model_type") not in LAYOUTS or not causal:
        raise aiodag.GraphError(
            f"{model} is not supported: it is a {config.get('model_type')} model ({config.get('architectures')}), "
            f"and --model takes causal language models of these types: {', '.join(LAYOUTS)}"
        )
    if config.get("quantization_config"):
        raise aiodag.GraphError(f"{model} is not supported: its weights are quantized")
    folder = _download(model, [*_SMALL_FILES, _WEIGHTS])
    if not weight_files(folder):
        raise aiodag.GraphError(f"{model} is not supported: it has no weights in safetensors files")
    return folder


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(_WEIGHTS))


def _download(model: str, patterns: list[str]) -> Path:
    if Path(model).is_dir():
        return Path(model).absolute()
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise aiodag.GraphError(
            f"the model {model!r} was not found: it is no folder here, and the Hugging Face Hub did not give it. "
            f"Check its name and, for a gated model, HF_TOKEN. ({cause})"
        ) from None
