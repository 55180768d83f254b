"""Reads one rank's share of a checkpoint, as transformers would read the whole."""

import contextlib
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

import aiodag
from aiodag_server.models.checkpoints import weight_files
from aiodag_server.models.hardware import Hardware

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weights(contextlib.ExitStack):
    """It keeps the checkpoint's files open while it is entered."""

    def __init__(self, folder: Path, is_tied: bool, hardware: Hardware, rank: int, ranks: int) -> None:
        super().__init__()
        self.rank, self.ranks = rank, ranks
        self.bytes_read = 0
        self._folder, self._is_tied, self._hardware = folder, is_tied, hardware
        self._holders: dict[str, list[Any]] = {}

    def __enter__(self) -> Self:
        for path in weight_files(self._folder):
            try:
                file = self.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                self.close()
                raise aiodag.GraphError(f"{path} cannot be read: {error}") from None
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                self._holders.setdefault(name, []).append(file)
        return self

    def read(self, name: str, split: int | None = None) -> torch.Tensor:
        """With `split`, the ranks share that dimension among them."""
        tensor = self._stored(name)
        if split is not None:
            tensor = tensor.tensor_split(self.ranks, split)[self.rank]
        # A copy, because a view would keep the file mapped, and would change if someone saved over it.
        tensor = tensor.to(self._hardware.device, self._hardware.dtype, copy=True).contiguous()
        self.bytes_read += tensor.nbytes
        return tensor

    def embedding(self) -> torch.Tensor:
        return self.read(self._tied(_EMBEDDING, _HEAD))

    def head(self, embedding: torch.Tensor | None) -> torch.Tensor:
        """It is the stage's `embedding` itself, if that is the same."""
        name = self._tied(_HEAD, _EMBEDDING)
        if embedding is not None and self._is_tied:
            other = self._tied(_EMBEDDING, _HEAD)
            if name == other or torch.equal(self._stored(name), self._stored(other)):
                return embedding
        return self.read(name)

    def _tied(self, name: str, other: str) -> str:
        """Either stands in for the other if that is absent. If the files hold both, each is used."""
        return other if self._is_tied and name not in self._holders and other in self._holders else name

    def _stored(self, name: str) -> torch.Tensor:
        if not (files := self._holders.get(name)):
            raise aiodag.GraphError(f"the weights in {self._folder} lack {name}")
        tensor: torch.Tensor = files[0].get_tensor(name)
        if not all(torch.equal(tensor, file.get_tensor(name)) for file in files[1:]):
            raise aiodag.GraphError(f"the model's shards hold {len(files)} versions of {name}, which differ")
        if not tensor.is_floating_point():
            raise aiodag.GraphError(f"the model is not supported: {name} is quantized, as {tensor.dtype}")
        return tensor
