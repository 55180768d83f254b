"""Embedding models and rerankers are actors that read a text, or a pair of texts, once."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy
import torch
from numpy.typing import NDArray
from pydantic import Field
from tokenizers import normalizers
from transformers import AutoModel, AutoModelForSequenceClassification

import aiodag
from aiodag_server.models.checkpoints import BUILDING, check_loaded, load_tokenizer
from aiodag_server.models.encoder_configs import EmbeddingConfig, TextConfig
from aiodag_server.models.hardware import Hardware, avoid_cudnn_attention
from aiodag_server.models.linear import pack_linear_layers
from aiodag_server.models.padding import MOST_PADDING, by_length, ignores_padding

Dimensions = Annotated[int | None, Field(ge=1)]

BATCH_TEXTS = 64
_BATCH_CHARACTERS = 1 << 20
"""A tokenizer needs some hundred bytes of memory for each character."""
_CHARACTERS_READ = 200_000
_CHARACTERS_PER_TOKEN = 16
"""Only so much of a long text is tokenized, by whichever of these allows more."""


def _mean(hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mean": _mean,
    "cls": lambda hidden, mask: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "lasttoken": lambda hidden, mask: hidden[torch.arange(len(hidden)), mask.sum(1) - 1],
}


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
        check_loaded(folder, report["missing_keys"])
        self._model, config = model.to(hardware.device).eval(), model.config
        pack_linear_layers(model)
        positions = getattr(config, "max_position_embeddings", -1)
        self._max_tokens = text_config.max_tokens or min(
            tokenizer.model_max_length, positions if positions > 0 else 1 << 20
        )
        self._characters = max(_CHARACTERS_READ, _CHARACTERS_PER_TOKEN * self._max_tokens)
        self._prompt = text_config.prompt
        # A decoder finds the end of a text by the model's own padding token.
        own_padding = getattr(config, "pad_token_id", None)
        self._padding = own_padding if own_padding is not None and own_padding >= 0 else tokenizer.pad_token_id or 0
        self._most_padding = MOST_PADDING if ignores_padding(config) else 0

    @torch.inference_mode()
    def _encode(self, field: str, columns: list[Any], read: Callable[[Any, torch.Tensor], Any]) -> list[Any]:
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


def _check_text(field: str, text: Any) -> None:
    if not isinstance(text, str):
        raise aiodag.InvalidInputError(f"{field}: it must be a text, not {type(text).__name__}")


def _characters(text: str, dimensions: int | None = None) -> int:
    """An error in a batch's `cost` fails only its own call, so the inputs are checked here."""
    _check_text("text", text)
    if not (dimensions is None or (type(dimensions) is int and dimensions >= 1)):
        raise aiodag.InvalidInputError(f"dimensions: it must be a whole number from 1, not {dimensions!r}")
    return len(text)


def _share_of_a_batch(query: str, documents: list[str]) -> float:
    _check_text("query", query)
    if not isinstance(documents, list | tuple):
        raise aiodag.InvalidInputError(f"documents: it must be a list of texts, not {type(documents).__name__}")
    for document in documents:
        _check_text("documents", document)
    characters = len(query) * len(documents) + sum(map(len, documents))
    return max(len(documents) / BATCH_TEXTS, characters / _BATCH_CHARACTERS)


@aiodag.actor
class Embedder(_Encoder):
    def __init__(self, folder: Path, hardware: Hardware, embedding: EmbeddingConfig) -> None:
        super().__init__(AutoModel, folder, hardware, embedding.text_config)
        self._embedding = embedding

    @aiodag.batch(max_size=BATCH_TEXTS, max_cost=_BATCH_CHARACTERS, cost=_characters)
    def embed(self, text: list[str]) -> list[NDArray[numpy.float32] | Exception]:
        return [each if isinstance(each, Exception) else each[0] for each in self._encode("text", [text], self._pool)]

    @aiodag.batch(max_size=BATCH_TEXTS, max_cost=_BATCH_CHARACTERS, cost=_characters)
    def embed_and_count(self, text: list[str], dimensions: list[Dimensions]) -> list[tuple[Any, int] | Exception]:
        """Give each text's vector, with its first `dimensions` numbers, and its count of tokens."""
        return list(map(self._shortened, self._encode("texts", [text], self._pool), dimensions))

    def _pool(self, output: Any, mask: torch.Tensor) -> torch.Tensor:
        vectors = POOLINGS[self._embedding.pooling](output.last_hidden_state.float(), mask)
        vectors = torch.nn.functional.normalize(vectors) if self._embedding.normalizes else vectors
        return vectors[:, : self._embedding.dimensions]

    def _shortened(self, result: Any, dimensions: int | None) -> Any:
        if isinstance(result, Exception) or dimensions in (None, len(result[0])):
            return result
        vector, tokens = result[0][:dimensions], result[1]
        if len(vector) != dimensions:
            return aiodag.InvalidInputError(f"dimensions: this model's vectors have only {len(vector)}")
        return vector / (numpy.linalg.norm(vector) or 1) if self._embedding.normalizes else vector, tokens


@aiodag.actor
class Reranker(_Encoder):
    def __init__(self, folder: Path, hardware: Hardware, text_config: TextConfig, with_sigmoid: bool) -> None:
        super().__init__(AutoModelForSequenceClassification, folder, hardware, text_config)
        self._activation = torch.nn.Sigmoid() if with_sigmoid else torch.nn.Identity()

    @aiodag.batch(max_size=BATCH_TEXTS, max_cost=1, cost=_share_of_a_batch)
    def score(self, query: list[str], documents: list[list[str]]) -> list[list[float] | Exception]:
        pairs = [(asked, each) for asked, own in zip(query, documents, strict=True) for each in own]
        # One call may bring more than a batch's worth.
        parts = (pairs[at : at + BATCH_TEXTS] for at in range(0, len(pairs), BATCH_TEXTS))
        scored = (each for part in parts for each in self._encode("documents", [*zip(*part, strict=True)], self._read))
        results: list[Any] = []
        for own in (list(itertools.islice(scored, len(each))) for each in documents):
            errors = [each for each in own if isinstance(each, Exception)]
            results.append(errors[0] if errors else [float(score) for score, _ in own])
        return results

    def _read(self, output: Any, _: torch.Tensor) -> Any:
        return self._activation(output.logits[:, 0].float())
