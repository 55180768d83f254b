"""Actors that read a text, or a pair of them, once: embedding models and rerankers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification

import aiodag
from aiodag_server.models.hardware import Hardware
from aiodag_server.models.prompts import load_tokenizer

_PASS_TOKENS = 2048
"""The most that one forward pass takes, padding included."""
_MOST_PADDING = 48
"""A pass of its own costs about as much as this many tokens."""


def _mean(hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mean": _mean,
    "cls": lambda hidden, mask: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "lasttoken": lambda hidden, mask: hidden[torch.arange(len(hidden)), mask.sum(1) - 1],
}


@dataclass(frozen=True)
class Recipe:
    """How a sentence-transformers model gets from tokens to a vector."""

    max_tokens: int | None
    pooling: str
    normalizes: bool


def by_length(lengths: list[int]) -> Iterator[list[int]]:
    """Groups of indexes, each of texts so alike in length that padding them costs less than another pass."""
    group: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if group:
            longest = lengths[group[0]]
            padding += longest - lengths[index]
            if padding > _MOST_PADDING or longest * (len(group) + 1) > _PASS_TOKENS:
                yield group
                group, padding = [], 0
        group.append(index)
    yield group


class _Encoder:
    def __init__(self, auto_class: Any, folder: Path, hardware: Hardware, max_tokens: int | None) -> None:
        self._tokenizer = load_tokenizer(folder)
        self._model = auto_class.from_pretrained(folder, dtype=hardware.dtype).to(hardware.device).eval()
        self._max_tokens = max_tokens or min(
            self._tokenizer.model_max_length, self._model.config.max_position_embeddings
        )

    @torch.inference_mode()
    def _encode(self, columns: list[list[str]], read: Callable[[Any, torch.Tensor], Any]) -> list[tuple[Any, int]]:
        """What `read` makes of each row's output, and its count of tokens."""
        encoded = self._tokenizer(*columns, truncation=True, max_length=self._max_tokens)
        lengths = [len(each) for each in encoded["input_ids"]]
        results: dict[int, Any] = {}
        for group in by_length(lengths):
            inputs = {name: self._padded(name, [rows[index] for index in group]) for name, rows in encoded.items()}
            outputs = read(self._model(**inputs), inputs["attention_mask"]).float().cpu().numpy()
            results.update(zip(group, outputs, strict=True))
        return [(results[index], length) for index, length in enumerate(lengths)]

    def _padded(self, name: str, rows: list[list[int]]) -> torch.Tensor:
        """The first row is the longest."""
        filler = (self._tokenizer.pad_token_id or 0) if name == "input_ids" else 0
        return torch.tensor([row + [filler] * (len(rows[0]) - len(row)) for row in rows], device=self._model.device)


@aiodag.actor
class Embedder(_Encoder):
    def __init__(self, folder: Path, hardware: Hardware, recipe: Recipe) -> None:
        super().__init__(AutoModel, folder, hardware, recipe.max_tokens)
        self._recipe = recipe

    @aiodag.batch(max_size=64)
    def embed(self, texts: list[str]) -> list[tuple[Any, int]]:
        return self._encode([texts], self._pool)

    def _pool(self, output: Any, mask: torch.Tensor) -> torch.Tensor:
        vectors = POOLINGS[self._recipe.pooling](output.last_hidden_state.float(), mask)
        return torch.nn.functional.normalize(vectors) if self._recipe.normalizes else vectors


@aiodag.actor
class Reranker(_Encoder):
    def __init__(self, folder: Path, hardware: Hardware, max_tokens: int | None, with_sigmoid: bool) -> None:
        super().__init__(AutoModelForSequenceClassification, folder, hardware, max_tokens)
        self._activation = torch.nn.Sigmoid() if with_sigmoid else torch.nn.Identity()

    @aiodag.batch(max_size=64)
    def score(self, queries: list[str], documents: list[str]) -> list[float]:
        scored = self._encode([queries, documents], lambda output, _: self._activation(output.logits[:, 0].float()))
        return [float(score) for score, _ in scored]
