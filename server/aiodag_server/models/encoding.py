"""Flows for embedding models and rerankers. Each text is a request of its own, so batches form across callers."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import numpy
from pydantic import Field
from transformers import AutoConfig

import aiodag
from aiodag_server.models import checkpoints
from aiodag_server.models.encoders import POOLINGS, Embedder, Recipe, Reranker
from aiodag_server.models.hardware import choose_hardware

Texts = Annotated[list[str], Field(min_length=1, max_length=2048)]

_CHARACTERS_READ = 200_000
"""A model reads far fewer, and tokenizing the rest would hold up its batch."""
_OLD_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def embedding_flow(model: str, dtype: str = "auto", *, actors_in_all: int = 1) -> Any:
    """`embed(texts)` gives `embeddings`, with a row for each text, and `prompt_tokens`. A long text is truncated."""
    folder = checkpoints.fetch(model, "embedding")
    lowercases = checkpoints.read_json(folder / "sentence_bert_config.json").get("do_lower_case")
    prefix = _default_prompt(folder)
    embedder = _declare(Embedder, folder, dtype, actors_in_all, _recipe(model, folder))
    with aiodag.InputNode() as inp:
        one_text = embedder.embed.bind(inp)

    @aiodag.flow(step=one_text)
    async def embed(step: aiodag.Dag, texts: Texts) -> dict[str, Any]:
        texts = [prefix + text[:_CHARACTERS_READ] for text in texts]
        texts = [text.lower() for text in texts] if lowercases else texts
        vectors, lengths = zip(*await asyncio.gather(*map(step.execute, texts)), strict=True)
        return {"embeddings": numpy.stack(vectors), "prompt_tokens": sum(lengths)}

    return embed


def reranking_flow(model: str, dtype: str = "auto", *, actors_in_all: int = 1) -> Any:
    """`rerank(query, documents)` gives `scores`, one for each document, and `order`: their indexes, best first."""
    folder = checkpoints.fetch(model, "reranking")
    max_tokens = checkpoints.read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    prefix = _default_prompt(folder)
    reranker = _declare(Reranker, folder, dtype, actors_in_all, max_tokens, _has_sigmoid(model, folder))
    with aiodag.InputNode() as inp:
        one_pair = reranker.score.bind(inp[0], inp[1])

    @aiodag.flow(step=one_pair)
    async def rerank(
        step: aiodag.Dag, query: Annotated[str, Field(max_length=10_000)], documents: Texts
    ) -> dict[str, Any]:
        scores = await asyncio.gather(*(step.execute(prefix + query, each[:_CHARACTERS_READ]) for each in documents))
        return {"scores": scores, "order": sorted(range(len(scores)), key=lambda index: -scores[index])}

    return rerank


def _declare(actor_class: Any, folder: Path, dtype: str, actors_in_all: int, *arguments: Any) -> Any:
    hardware = choose_hardware(AutoConfig.from_pretrained(folder), dtype, actors_in_all)
    return actor_class.options(num_gpus=hardware.num_gpus, threads=hardware.cores).bind(folder, hardware, *arguments)


def _default_prompt(folder: Path) -> str:
    config = checkpoints.read_json(folder / "config_sentence_transformers.json")
    return str(config.get("prompts", {}).get(config.get("default_prompt_name"), ""))


def _recipe(model: str, folder: Path) -> Recipe:
    modules = {each["type"].rpartition(".")[2]: each["path"] for each in checkpoints.read_json(folder / "modules.json")}
    pooling = checkpoints.read_json(folder / modules.get("Pooling", "absent") / "config.json")
    flagged = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "_mode_" in key and on]
    mode = pooling.get("pooling_mode") or "+".join(_OLD_POOLING_KEYS.get(each, each) for each in flagged)
    if modules.keys() - {"Transformer", "Pooling", "Normalize"} or str(mode) not in POOLINGS:
        raise aiodag.GraphError(
            f"{model} is not supported: its modules are {', '.join(modules)}, with pooling {mode!r}. An embedding "
            f"model must be a Transformer, one Pooling of {', '.join(POOLINGS)}, and at most a Normalize"
        )
    if _default_prompt(folder) and not pooling.get("include_prompt", True):
        raise aiodag.GraphError(f"{model} is not supported: its pooling leaves its prompt out")
    max_tokens = checkpoints.read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    return Recipe(max_tokens, mode, "Normalize" in modules)


def _has_sigmoid(model: str, folder: Path) -> bool:
    config = checkpoints.read_json(folder / "config.json")
    named = (
        checkpoints.read_json(folder / "config_sentence_transformers.json").get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if not named.endswith(("Sigmoid", "Identity")):
        raise aiodag.GraphError(f"{model} is not supported: its scores go through {named}")
    return bool(named.endswith("Sigmoid"))
