"""Computes rotary position embeddings for a packed batch."""

from collections.abc import Sequence
from typing import Any

import torch

_FIXED_TYPES = ("default", "linear", "yarn", "llama3")


def depends_on_length(config: Any) -> bool:
    """Say whether transformers may choose the frequencies by the furthest position in a batch, as for longrope."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    return any(each.get("rope_type", "default") not in _FIXED_TYPES for each in (parameters, *by_layer_type))


class Rotary:
    def __init__(self, embedding: Any, config: Any) -> None:
        self._embedding = embedding
        self._depends_on_length = depends_on_length(config)

    def __call__(self, hidden: torch.Tensor, positions: Sequence[range], prompt_lengths: Sequence[int]) -> Any:
        """Return each sequence's new cosines and sines, as if it ran alone with its prompt in one pass."""
        if not self._depends_on_length:
            return self._at(hidden, [at for each in positions for at in each])
        # Each is given its prompt's last position too, which is then cut off.
        parts = [self._at(hidden, [*each, length - 1]) for each, length in zip(positions, prompt_lengths, strict=True)]
        return tuple(torch.cat([each[:, :-1] for each in half], 1) for half in zip(*parts, strict=True))

    def _at(self, hidden: torch.Tensor, positions: list[int]) -> Any:
        return self._embedding(hidden, torch.tensor([positions], device=hidden.device))
