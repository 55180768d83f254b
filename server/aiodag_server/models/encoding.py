"""Declares embedding models and rerankers, as actors and as flows."""

from typing import Annotated, Any

import numpy
from pydantic import Field

import aiodag
from aiodag_server.models import encoders
from aiodag_server.models.checkpoints import fetch
from aiodag_server.models.declaring import ModelClass
from aiodag_server.models.encoder_configs import read_embedding_config, read_reranking_config
from aiodag_server.models.fan_out import for_each
from aiodag_server.models.hardware import Device

Texts = Annotated[list[str], Field(min_length=1, max_length=2048, examples=[["Cats purr.", "Paris is in France."]])]
Query = Annotated[str, Field(max_length=10_000, examples=["Where is Paris?"])]


class EmbedderClass(ModelClass):
    def bind(
        self, model: str, dtype: str = "auto", *, device: Device = "auto", actors_in_all: int | None = None
    ) -> Any:
        """Declare an embedding model. Its `embed` takes a text and gives a vector."""
        folder = fetch(model, "embedding")
        config = read_embedding_config(model, folder)
        return self._declare(encoders.Embedder, folder, dtype, device, actors_in_all, config)


class RerankerClass(ModelClass):
    def bind(
        self, model: str, dtype: str = "auto", *, device: Device = "auto", actors_in_all: int | None = None
    ) -> Any:
        """Declare a reranker. Its `score` takes a query and a list of documents, and gives a score for each."""
        folder = fetch(model, "reranking")
        config = read_reranking_config(model, folder)
        return self._declare(encoders.Reranker, folder, dtype, device, actors_in_all, *config)


Embedder, Reranker = EmbedderClass(), RerankerClass()


def embedding_flow(model: str, dtype: str = "auto", *, actors_in_all: int = 1) -> Any:
    """`embed(texts)` gives `embeddings`, with a row for each text, and `prompt_tokens`. A long text is truncated."""
    return flow_of_embedder(Embedder.bind(model, dtype, actors_in_all=actors_in_all))


def reranking_flow(model: str, dtype: str = "auto", *, actors_in_all: int = 1) -> Any:
    """`rerank(query, documents)` gives `scores`, one for each document, and `order`: their indexes, best first."""
    return flow_of_reranker(Reranker.bind(model, dtype, actors_in_all=actors_in_all))


def flow_of_embedder(embedder: Any) -> Any:
    with aiodag.InputNode() as inp:
        one_text = embedder.embed_and_count.bind(inp[0], inp[1])

    @aiodag.flow(step=one_text)
    async def embed(step: aiodag.Dag, texts: Texts, dimensions: encoders.Dimensions = None) -> dict[str, Any]:
        vectors, lengths = zip(*await for_each(texts, lambda text: step.execute(text, dimensions)), strict=True)
        return {"embeddings": numpy.stack(vectors), "prompt_tokens": sum(lengths)}

    return embed


def flow_of_reranker(reranker: Any) -> Any:
    with aiodag.InputNode() as inp:
        one_pair = reranker.score.bind(inp[0], [inp[1]])[0]

    @aiodag.flow(step=one_pair)
    async def rerank(step: aiodag.Dag, query: Query, documents: Texts) -> dict[str, Any]:
        scores = await for_each(documents, lambda document: step.execute(query, document))
        return {"scores": scores, "order": sorted(range(len(scores)), key=lambda index: -scores[index])}

    return rerank
