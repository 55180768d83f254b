"""Flows for embedding models and rerankers. Each text is a request of its own, so batches form across callers."""

import asyncio
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy
from pydantic import Field
from transformers import AutoConfig

import aiodag
from aiodag_server.models.checkpoints import fetch
from aiodag_server.models.encoder_configs import read_embedding_config, read_reranking_config
from aiodag_server.models.encoders import BATCH_TEXTS, Embedder, Reranker
from aiodag_server.models.hardware import Allocation, choose_hardware

Texts = Annotated[list[str], Field(min_length=1, max_length=2048, examples=[["Cats purr.", "Paris is in France."]])]
Query = Annotated[str, Field(max_length=10_000, examples=["Where is Paris?"])]

_WINDOW = 2 * BATCH_TEXTS
"""One call has this many requests out at a time, which is enough to have the next batch ready."""


def embedding_flow(
    model: str, dtype: str = "auto", *, actors_in_all: int = 1, _allocation: Allocation | None = None
) -> Any:
    """`embed(texts)` gives `embeddings`, with a row for each text, and `prompt_tokens`. A long text is truncated."""
    folder = fetch(model, "embedding")
    embedder = _declare(Embedder, folder, dtype, actors_in_all, _allocation, read_embedding_config(model, folder))
    with aiodag.InputNode() as inp:
        one_text = embedder.embed.bind(inp)

    @aiodag.flow(step=one_text)
    async def embed(step: aiodag.Dag, texts: Texts) -> dict[str, Any]:
        vectors, lengths = zip(*await _for_each(texts, step.execute), strict=True)
        return {"embeddings": numpy.stack(vectors), "prompt_tokens": sum(lengths)}

    return embed


def reranking_flow(
    model: str, dtype: str = "auto", *, actors_in_all: int = 1, _allocation: Allocation | None = None
) -> Any:
    """`rerank(query, documents)` gives `scores`, one for each document, and `order`: their indexes, best first."""
    folder = fetch(model, "reranking")
    reranker = _declare(Reranker, folder, dtype, actors_in_all, _allocation, *read_reranking_config(model, folder))
    with aiodag.InputNode() as inp:
        one_pair = reranker.score.bind(inp[0], inp[1])

    @aiodag.flow(step=one_pair)
    async def rerank(step: aiodag.Dag, query: Query, documents: Texts) -> dict[str, Any]:
        scores = await _for_each(documents, lambda document: step.execute(query, document))
        return {"scores": scores, "order": sorted(range(len(scores)), key=lambda index: -scores[index])}

    return rerank


async def _for_each(texts: list[str], execute: Callable[[str], asyncio.Future[Any]]) -> list[Any]:
    if isinstance(texts, str):  # From another flow, which HTTP does not check.
        raise aiodag.InvalidInputError("a list of texts is needed, and each letter of this one would be taken for one")
    results = []
    running: deque[asyncio.Future[Any]] = deque()
    try:
        for text in texts:
            if len(running) == _WINDOW:
                results.append(await running.popleft())
            running.append(execute(text))
        while running:
            results.append(await running.popleft())
    finally:
        for future in running:
            if not (future.cancel() or future.cancelled()):
                future.exception()  # Only the first failure is reported.
    return results


def _declare(
    actor_class: Any, folder: Path, dtype: str, actors_in_all: int, allocation: Allocation | None, *arguments: Any
) -> Any:
    (hardware,) = choose_hardware(AutoConfig.from_pretrained(folder), dtype, actors_in_all, allocation=allocation)
    return actor_class.options(num_gpus=hardware.num_gpus, threads=hardware.threads).bind(folder, hardware, *arguments)
