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
        """Declares an embedding model. Its batched method `embed(text)` gives a vector.

        Args:
            model: This is a name on the Hugging Face Hub, or a folder.
            dtype: This is `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is float32 on a CPU, and the model's own
                type on a GPU.
            device: This is `"cpu"` or `"cuda"`. `"auto"` takes the GPUs if there are any.
            actors_in_all: This counts the processes of all your models, so that each gets an equal share of the cores
                or the GPUs.
        """
        folder = fetch(model, "embedding")
        config = read_embedding_config(model, folder)
        return self._declare(encoders.Embedder, folder, dtype, device, actors_in_all, config)


class RerankerClass(ModelClass):
    def bind(
        self, model: str, dtype: str = "auto", *, device: Device = "auto", actors_in_all: int | None = None
    ) -> Any:
        """Declares a reranker. Its batched method `score(query, documents)` gives a score for each document.

        Args:
            model: This is a name on the Hugging Face Hub, or a folder.
            dtype: This is `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is float32 on a CPU, and the model's own
                type on a GPU.
            device: This is `"cpu"` or `"cuda"`. `"auto"` takes the GPUs if there are any.
            actors_in_all: This counts the processes of all your models, so that each gets an equal share of the cores
                or the GPUs.
        """
        folder = fetch(model, "reranking")
        config = read_reranking_config(model, folder)
        return self._declare(encoders.Reranker, folder, dtype, device, actors_in_all, *config)


Embedder, Reranker = EmbedderClass(), RerankerClass()


def embedding_flow(model: str, dtype: str = "auto", *, actors_in_all: int = 1) -> Any:
    """Gives the flow that `--model` serves as `embed`.

    It takes up to 2,048 `texts`, and optionally `dimensions`. It gives a dict of `embeddings`, with a row for each
    text, and `prompt_tokens`.

    Args:
        model: This is a name on the Hugging Face Hub, or a folder.
        dtype: This is `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is float32 on a CPU, and the model's own type
            on a GPU.
        actors_in_all: This counts the processes of all your models, so that each gets an equal share of the cores or
            the GPUs.
    """
    return flow_of_embedder(Embedder.bind(model, dtype, actors_in_all=actors_in_all))


def reranking_flow(model: str, dtype: str = "auto", *, actors_in_all: int = 1) -> Any:
    """Gives the flow that `--model` serves as `rerank`.

    It takes a `query` and up to 2,048 `documents`. It gives a dict of `scores`, with one for each document, and
    `order`, which lists their indexes from the best.

    Args:
        model: This is a name on the Hugging Face Hub, or a folder.
        dtype: This is `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is float32 on a CPU, and the model's own type
            on a GPU.
        actors_in_all: This counts the processes of all your models, so that each gets an equal share of the cores or
            the GPUs.
    """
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
