"""Computes rotary position embeddings for a batch, with the frequencies that transformers would use."""

from typing import Any

import numpy
import torch

from aiodag_server.models.language.attention import to_device
from aiodag_server.models.language.spec import Spec


class Rotary:
    def __init__(self, embedding: Any, spec: Spec, dtype: torch.dtype, device: str) -> None:
        """`embedding` is transformers' module. It chooses its frequencies by the furthest position that it is given."""
        frequencies = []
        for position in (0, spec.context - 1):
            embedding(torch.zeros(1), torch.tensor([[position]]))
            frequencies.append(embedding.inv_freq.float().clone())
        self._frequencies = torch.stack(frequencies).to(device)
        self._scale = embedding.attention_scaling
        self._long_after = spec.long_after or spec.context
        self._dtype, self._device = dtype, device

    def __call__(self, positions: Any, prompt_lengths: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token gets what it would if its sequence ran alone, with its prompt in one pass.

        The first half of the sines is negated, so that `rotate` need not negate half of each head.
        """
        is_long = (numpy.maximum(positions + 1, prompt_lengths) > self._long_after).astype(numpy.int64)
        frequencies = self._frequencies.index_select(0, to_device(is_long, self._device))
        angles = (to_device(positions, self._device).float()[:, None] * frequencies)[:, None]
        cosines, sines = (angles.cos() * self._scale).to(self._dtype), (angles.sin() * self._scale).to(self._dtype)
        return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)


def rotate(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> None:
    swapped = heads.roll(heads.shape[-1] // 2, -1)
    heads.mul_(cosines).addcmul_(swapped, sines)
