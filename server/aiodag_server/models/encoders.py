"""Embedding models and rerankers are actors that read a text, or a pair of texts, once."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import normalizers
from transformers import AutoModel, AutoModelForSequenceClassification

import aiodag
from aiodag_server.models.checkpoints import BUILDING
from aiodag_server.models.encoder_configs import EmbeddingConfig, TextConfig
from aiodag_server.models.hardware import Hardware, avoid_cudnn_attention
from aiodag_server.models.prompts import load_tokenizer
from aiodag_server.models.rotary import depends_on_length

BATCH_TEXTS = 64
_BATCH_CHARACTERS = 1 << 20
"""A tokenizer needs some hundred bytes for each."""
_CHARACTERS_READ = 200_000
_CHARACTERS_PER_TOKEN = 16
"""Only so much of a long text is tokenized, by whichever of these allows more."""
_PASS_TOKENS = 2048
"""One forward pass takes at most this many tokens, padding included."""
_MOST_PADDING = 48
"""A pass of its own costs about as much as this many tokens."""
_MIXES_PADDING_IN = ("fnet", "convbert", "funnel", "mobilebert", "nystromformer", "yoso", "canine", "big_bird")
"""Their convolutions, transforms or blocks do not heed the mask, so a vector would depend on its batch."""


def _mean(hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mean": _mean,
    "cls": lambda hidden, mask: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "lasttoken": lambda hidden, mask: hidden[torch.arange(len(hidden)), mask.sum(1) - 1],
}


def by_length(lengths: list[int], most_padding: int = _MOST_PADDING) -> Iterator[list[int]]:
    """Groups of indexes, each of texts so alike in length that padding them costs less than another pass."""
    group: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if group:
            longest = lengths[group[0]]
            padding += longest - lengths[index]
            if padding > most_padding or longest * (len(group) + 1) > _PASS_TOKENS:
                yield group
                group, padding = [], 0
        group.append(index)
    if group:
        yield group


class _Encoder:
    def __init__(self, auto_class: Any, folder: Path, hardware: Hardware, text_config: TextConfig) -> None:
        avoid_cudnn_attention(hardware)
        self._tokenizer = tokenizer = load_tokenizer(folder)
        if text_config.lowercases:
            # Not on the text itself, where it would also change special tokens.
            own = tokenizer.backend_tokenizer.normalizer
            tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [own])]
            )
        with BUILDING:
            model, report = auto_class.from_pretrained(folder, dtype=hardware.dtype, output_loading_info=True)
        # They would be random. Only an embedding model's pooler has this prefix, and it is not used.
        if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
            raise aiodag.GraphError(f"the weights in {folder} lack {min(missing)} and {len(missing) - 1} more tensors")
        self._model, config = model.to(hardware.device).eval(), model.config
        positions = getattr(config, "max_position_embeddings", -1)
        self._max_tokens = text_config.max_tokens or min(
            tokenizer.model_max_length, positions if positions > 0 else 1 << 20
        )
        self._characters = max(_CHARACTERS_READ, _CHARACTERS_PER_TOKEN * self._max_tokens)
        self._prompt = text_config.prompt
        # A decoder finds the end of a text by the model's own padding token.
        own_padding = getattr(config, "pad_token_id", None)
        self._padding = own_padding if own_padding is not None and own_padding >= 0 else tokenizer.pad_token_id or 0
        self._most_padding = 0 if depends_on_length(config) or config.model_type in _MIXES_PADDING_IN else _MOST_PADDING

    @torch.inference_mode()
    def _encode(self, field: str, columns: list[list[str]], read: Callable[[Any, torch.Tensor], Any]) -> list[Any]:
        """For each row, return what `read` makes of its output with its count of tokens, or why it is refused."""
        columns = [[self._prompt + text for text in columns[0]], *columns[1:]]
        cut = [list(map(self._cut, column)) for column in columns]
        encoded = self._tokenizer(*cut, truncation=True, max_length=self._max_tokens, return_attention_mask=True)
        lengths = [len(each) for each in encoded["input_ids"]]
        results: dict[int, Any] = {}
        for index, length in enumerate(lengths):
            if not length:
                results[index] = aiodag.InvalidInputError(f"{field}: one has no tokens, and the model needs some")
            elif length < self._max_tokens and len(columns[-1][index]) > self._characters:
                results[index] = aiodag.InvalidInputError(
                    f"{field}: one is too long at {len(columns[-1][index])} characters; "
                    f"the model would read more than the limit of {self._characters}"
                )
        sound = [index for index in range(len(lengths)) if index not in results]
        for places in by_length([lengths[index] for index in sound], self._most_padding):
            group = [sound[place] for place in places]
            inputs = {name: self._padded(name, [rows[index] for index in group]) for name, rows in encoded.items()}
            outputs = read(self._model(**inputs), inputs["attention_mask"]).float().cpu().numpy()
            results.update((index, (output, lengths[index])) for index, output in zip(group, outputs, strict=True))
        return [results[index] for index in range(len(lengths))]

    def _cut(self, text: str) -> str:
        return text[-self._characters :] if self._tokenizer.truncation_side == "left" else text[: self._characters]

    def _padded(self, name: str, rows: list[list[int]]) -> torch.Tensor:
        """The first row is the longest."""
        filler = self._padding if name == "input_ids" else 0
        return torch.tensor([row + [filler] * (len(rows[0]) - len(row)) for row in rows], device=self._model.device)


def _characters(*texts: str) -> int:
    return sum(map(len, texts))


@aiodag.actor
class Embedder(_Encoder):
    def __init__(self, folder: Path, hardware: Hardware, embedding: EmbeddingConfig) -> None:
        super().__init__(AutoModel, folder, hardware, embedding.text_config)
        self._embedding = embedding

    @aiodag.batch(max_size=BATCH_TEXTS, max_cost=_BATCH_CHARACTERS, cost=_characters)
    def embed(self, texts: list[str]) -> list[tuple[Any, int] | Exception]:
        return self._encode("texts", [texts], self._pool)

    def _pool(self, output: Any, mask: torch.Tensor) -> torch.Tensor:
        vectors = POOLINGS[self._embedding.pooling](output.last_hidden_state.float(), mask)
        vectors = torch.nn.functional.normalize(vectors) if self._embedding.normalizes else vectors
        return vectors[:, : self._embedding.dimensions]


@aiodag.actor
class Reranker(_Encoder):
    def __init__(self, folder: Path, hardware: Hardware, text_config: TextConfig, with_sigmoid: bool) -> None:
        super().__init__(AutoModelForSequenceClassification, folder, hardware, text_config)
        self._activation = torch.nn.Sigmoid() if with_sigmoid else torch.nn.Identity()

    @aiodag.batch(max_size=BATCH_TEXTS, max_cost=_BATCH_CHARACTERS, cost=_characters)
    def score(self, queries: list[str], documents: list[str]) -> list[float | Exception]:
        scored = self._encode(
            "documents", [queries, documents], lambda output, _: self._activation(output.logits[:, 0].float())
        )
        return [each if isinstance(each, Exception) else float(each[0]) for each in scored]
