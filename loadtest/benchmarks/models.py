"""`python -m benchmarks.models` measures real models beside their peers, in float32."""

import asyncio
import json
import os
import random
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any

import aiohttp
import torch
import uvloop
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import aiodag
from aiodag_server.models import checkpoints, embedding_flow
from aiodag_server.models.encoder_configs import read_embedding_config
from aiodag_server.models.encoders import BATCH_TEXTS, Embedder
from aiodag_server.models.hardware import choose_hardware
from benchmarks.servers import server
from benchmarks.turns import medians_in_turns

LANGUAGE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS, TOKENS = 16, 48
TOPICS = ["rivers", "trains", "bread", "music", "planets", "chess", "forests", "bridges"]
TOPICS += ["coffee", "winter", "bees", "maps", "glass", "ships", "clocks", "rain"]

OURS = ["aiodag_server.cli", "serve", f"--model={LANGUAGE}", "--stages=2", "--dtype=float32"]
THEIRS = ["transformers.cli.transformers", "serve", LANGUAGE, "--continuous-batching", "--dtype=float32"]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TUNING = ["--cb-block-size=32", "--cb-num-blocks=48", "--cb-max-batch-tokens=1024"]


def _messages(topic: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Write a long essay about {topic}."}]


async def _chat(session: aiohttp.ClientSession, topic: str) -> tuple[str, int]:
    body = {"model": LANGUAGE, "messages": _messages(topic), "max_tokens": TOKENS, "temperature": 0}
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        answer = await response.json()
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


async def _rate(clients: int, requests: Sequence[Any], send: Callable[[Any], Awaitable[int]]) -> float:
    """Units of work a second, with each client taking the next request as it becomes free."""
    waiting = iter(requests)

    async def client() -> int:
        return sum([await send(each) for each in waiting])

    started = perf_counter()
    return sum(await asyncio.gather(*(client() for _ in range(clients)))) / (perf_counter() - started)


async def under_load(url: str, expected: str) -> float:
    async with aiohttp.ClientSession(url) as session:

        async def send(topic: str) -> int:
            text, tokens = await _chat(session, topic)
            if topic == TOPICS[0] and text.strip() != expected.strip():
                raise AssertionError(f"{url} gave {text!r}, not {expected!r}")
            return tokens

        await send(TOPICS[0])
        return await _rate(CLIENTS, TOPICS * 2, send)


async def generation() -> dict[str, float]:
    tokenizer: Any = AutoTokenizer.from_pretrained(LANGUAGE)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32).to(device)
    inputs = tokenizer.apply_chat_template(_messages(TOPICS[0]), add_generation_prompt=True, return_tensors="pt")

    def generate() -> Any:
        return model.generate(**inputs.to(device), max_new_tokens=TOKENS, do_sample=False)[
            0, len(inputs.input_ids[0]) :
        ]

    async def in_one_process(_: Any) -> int:
        return len(generate())

    expected = tokenizer.decode(generate(), skip_special_tokens=True)
    with server(OURS, "/health") as (url, _):
        async with aiohttp.ClientSession(url) as session:

            async def served(topic: str) -> int:
                return (await _chat(session, topic))[1]

            work = {
                "alone": lambda: _rate(1, TOPICS[:1], served),
                "alone_baseline": lambda: _rate(1, TOPICS[:1], in_one_process),
            }
            figures = await medians_in_turns(work, 3, 1)
        figures["loaded"] = await under_load(url, expected)
    with server(THEIRS + TUNING, "/health", os.environ | _OFFLINE) as (url, _):
        return figures | {"loaded_baseline": await under_load(url, expected)}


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
            "embeddings": lambda: _rate(32, texts, lambda text: send(batched.execute([text]))),
            "embeddings_baseline": lambda: _rate(32, texts, lambda text: send(unbatched.execute(text))),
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


async def main() -> dict[str, float]:
    return await generation() | await embeddings()


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
