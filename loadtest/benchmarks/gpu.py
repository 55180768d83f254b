"""`python -m benchmarks.gpu` measures the GPU paths beside their baselines. One GPU is enough."""

import asyncio
import json
import random
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import uvloop

import aiodag
from aiodag_server.models import LanguageModel
from benchmarks import tensors
from benchmarks.random_model import save_random_model, text_of, tokens_of
from benchmarks.turns import medians_in_turns
from benchmarks.work import Figures

MEGABYTES = 64
CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 16, 128, 64
ONE_BILLION = {
    "vocab_size": 32_000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


async def generation(device: str, sizes: dict[str, Any], new_tokens: int, turns: int) -> Figures:
    """Tokens a second. `generate()` gets all the prompts as one batch of equal lengths, which is its best case."""
    chance = random.Random(0)

    def prompts(count: int) -> list[list[int]]:
        """They are new each time, so that the engine finds none in its cache."""
        return [chance.choices(range(sizes["vocab_size"]), k=PROMPT_TOKENS) for _ in range(count)]

    # `generate()` too would build a cuDNN plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(Path(folder), device, **sizes)

        async def in_one_process(clients: int) -> float:
            started, inputs = perf_counter(), torch.tensor(prompts(clients), device=device)
            outputs = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=new_tokens)
            return _rate(outputs[:, PROMPT_TOKENS:].tolist(), new_tokens, started)

        async with aiodag.compile(LanguageModel(folder, dtype="bfloat16").generate, launcher="local") as dag:

            async def served(clients: int) -> float:
                started = perf_counter()
                texts = await asyncio.gather(*(dag.execute(text_of(each), new_tokens) for each in prompts(clients)))
                return _rate([tokens_of("".join(each)) for each in texts], new_tokens, started)

            work = {
                "alone": lambda: served(1),
                "alone_baseline": lambda: in_one_process(1),
                "loaded": lambda: served(CLIENTS),
                "loaded_baseline": lambda: in_one_process(CLIENTS),
            }
            return await medians_in_turns(work, turns, 1)


def _rate(answers: list[list[int]], new_tokens: int, started: float) -> float:
    if any(len(each) != new_tokens for each in answers):
        raise AssertionError(f"an answer does not have {new_tokens} tokens")
    return len(answers) * new_tokens / (perf_counter() - started)


async def main() -> Figures:
    figures = await tensors.cuda_ipc(MEGABYTES, turns=3) | await tensors.beside_bare("cuda", MEGABYTES, turns=5)
    return figures | await generation("cuda", ONE_BILLION, NEW_TOKENS, turns=2)


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
