"""Reads a stage's share of a checkpoint, as transformers would read the whole."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

import aiodag
from aiodag_server.models.checkpoints import weight_files

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_weights(folder: Path, model: Any, first_layer: int, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Read only the tensors that `model` has a place for. Its layers are numbered from 0."""
    with contextlib.ExitStack() as stack:
        holders: dict[str, list[Any]] = {}
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                raise aiodag.GraphError(f"{path} cannot be read: {error}") from None
            for stored in file.keys():  # noqa: SIM118 (it is no dict)
                holders.setdefault(stored, []).append(file)
        names = {name: _stored_name(name, first_layer) for name in model.state_dict()}
        if model.config.tie_word_embeddings:
            # Either stands in for the other if that is absent. If the files hold both, each is used.
            for name, other in ((_HEAD, _EMBEDDING), (_EMBEDDING, _HEAD)):
                if name in names and name not in holders and other in holders:
                    names[name] = other
        if missing := set(names.values()) - holders.keys():
            raise aiodag.GraphError(f"the weights in {folder} lack {min(missing)} and {len(missing) - 1} more tensors")
        tensors = {stored: _read(stored, holders[stored]).to(device, dtype) for stored in set(names.values())}
    if model.config.tie_word_embeddings and tensors.keys() >= {_HEAD, _EMBEDDING}:
        names[_HEAD] = _EMBEDDING if torch.equal(tensors[_HEAD], tensors[_EMBEDDING]) else _HEAD
    return {name: tensors[stored] for name, stored in names.items()}


def _stored_name(name: str, first_layer: int) -> str:
    return re.sub(r"(?<=^model\.layers\.)\d+", lambda found: str(int(found[0]) + first_layer), name)


def _read(name: str, files: list[Any]) -> Any:
    tensor = files[0].get_tensor(name)
    if not all(torch.equal(tensor, file.get_tensor(name)) for file in files[1:]):
        raise aiodag.GraphError(f"the model's shards hold {len(files)} versions of {name}, which differ")
    if not tensor.is_floating_point():
        raise aiodag.GraphError(f"the model is not supported: {name} is quantized, as {tensor.dtype}")
    return tensor
