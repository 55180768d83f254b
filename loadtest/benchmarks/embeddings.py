"""`python -m benchmarks.embeddings` measures what batching gains a real embedding model, in float32."""

import asyncio
import json
import random
from collections.abc import Awaitable
from time import perf_counter
from typing import Any

import torch
import uvloop
from transformers import AutoConfig

import aiodag
from aiodag_server.models import checkpoints, embedding_flow
from aiodag_server.models.encoder_configs import read_embedding_config
from aiodag_server.models.encoders import BATCH_TEXTS, Embedder
from aiodag_server.models.hardware import choose_hardware
from benchmarks.corpus import EMBEDDING, TOPICS
from benchmarks.turns import medians_in_turns, rate_of


class Unbatched(Embedder):
    def one(self, text: str) -> Any:
        return self._encode("texts", [[text]], self._pool)[0][0]


async def embeddings() -> dict[str, float]:
    """Most texts are a sentence, some a paragraph, and a few fill the model."""
    chance = random.Random(0)
    lengths = [min(250, 3 + int(chance.lognormvariate(2.8, 1))) for _ in range(256)]
    texts = [" ".join(chance.choices(TOPICS, k=length)) for length in lengths]
    folder = checkpoints.fetch(EMBEDDING, "embedding")
    (hardware,) = choose_hardware(AutoConfig.from_pretrained(folder), "float32", 2)
    declared = Unbatched.options(num_gpus=hardware.num_gpus, threads=hardware.threads)  # type: ignore[attr-defined]
    with aiodag.InputNode() as inp:
        one = declared.bind(folder, hardware, read_embedding_config(EMBEDDING, folder)).one.bind(inp)
    flow = embedding_flow(EMBEDDING, "float32", actors_in_all=2)
    async with aiodag.compile(flow) as batched, aiodag.compile(one) as unbatched:
        torch.testing.assert_close((await batched.execute(texts))["embeddings"][0], await unbatched.execute(texts[0]))

        async def send(request: Awaitable[Any]) -> int:
            await request
            return 1

        work = {
            "embeddings": lambda: rate_of(32, texts, lambda text: send(batched.execute([text]))),
            "embeddings_baseline": lambda: rate_of(32, texts, lambda text: send(unbatched.execute(text))),
        }
        return await medians_in_turns(work, 3, 1) | await _beside_bulk(batched)


async def _beside_bulk(embed: aiodag.Dag) -> dict[str, float]:
    """A query's own batch is filled up with the others' texts, so its latency is one batch more than its wait."""
    bulk, latencies = [" ".join(TOPICS * 4)] * 1000, []
    started, running = perf_counter(), embed.execute(bulk)
    while not running.done():
        await asyncio.sleep(0.01)
        sent = perf_counter()
        await embed.execute(["Where do bees go in winter?"])
        latencies.append(perf_counter() - sent)
    await running
    return {"query": max(latencies) * 1e3, "query_baseline": (perf_counter() - started) * BATCH_TEXTS / len(bulk) * 1e3}


if __name__ == "__main__":
    print(json.dumps(uvloop.run(embeddings())))
