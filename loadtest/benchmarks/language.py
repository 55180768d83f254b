"""`python -m benchmarks.language` measures a real language model beside its peers, in float32."""

import contextlib
import functools
import itertools
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import aiohttp
import torch
import uvloop
from transformers import AutoModelForCausalLM, AutoTokenizer

from aiodag_server.models.hardware import usable_cores
from benchmarks.corpus import LANGUAGE, TOPICS
from benchmarks.peers import llama_cpp
from benchmarks.servers import server
from benchmarks.turns import medians_in_turns, rate_of
from benchmarks.work import Figures

CLIENTS, TOKENS, SEEN_TOKENS = 16, 48, 1000

OURS = ["aiodag_server.cli", "serve", f"--model={LANGUAGE}", "--dtype=float32"]
THEIRS = ["transformers.cli.transformers", "serve", LANGUAGE, "--continuous-batching", "--dtype=float32"]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TUNING = ["--cb-block-size=32", "--cb-num-blocks=96", "--cb-max-batch-tokens=1024"]

Messages = list[dict[str, str]]


def _conversations() -> Iterator[Messages]:
    """No two are the same, so a cache of prefixes holds only the template's system message."""
    for number, topic in enumerate(itertools.cycle(TOPICS), 10):
        yield [{"role": "user", "content": f"{number}. Write a long essay about {topic}."}]


async def _post(url: str, route: str, **body: Any) -> Any:
    body |= {"model": LANGUAGE, "temperature": 0}
    async with aiohttp.request("POST", url + route, json=body, raise_for_status=True) as response:
        return await response.json()


class _Served:
    def __init__(self, url: str) -> None:
        self._url, self._conversations = url, _conversations()

    async def _chat(self, messages: Messages) -> Any:
        return await _post(self._url, "/v1/chat/completions", messages=messages, max_tokens=TOKENS)

    async def check(self, expected: str) -> None:
        text = (await self._chat(next(self._conversations)))["choices"][0]["message"]["content"]
        if text.strip() != expected.strip():
            raise AssertionError(f"{self._url} gave {text!r}, not {expected!r}")

    async def rate(self, clients: int, requests: int) -> float:
        async def send(messages: Messages) -> int:
            return int((await self._chat(messages))["usage"]["completion_tokens"])

        return await rate_of(clients, itertools.islice(self._conversations, requests), send)


@contextlib.contextmanager
def _llama_server(model: Any, tokenizer: Any) -> Iterator[str | None]:
    if llama_cpp.PROGRAM is None:
        print("llama.cpp is left out, because llama-server was not found", file=sys.stderr)
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp.save_gguf(path := Path(folder, "model.gguf"), model, tokenizer)
        command = [llama_cpp.PROGRAM, "--model", str(path), "--offline", "--threads", str(usable_cores())]
        command += ["--parallel", str(CLIENTS), "--ctx-size", str(256 * CLIENTS), "--flash-attn", "on"]
        with server(command, "/health", python=None) as (url, _):
            yield url


async def _first_tokens(url: str) -> Figures:
    """Each prompt is sent unseen, and then again with another question at its end."""
    chance = random.Random(0)
    prompt: list[int] = []

    async def milliseconds(is_new: bool) -> float:
        if is_new:
            prompt[:] = chance.choices(range(100, 40_000), k=SEEN_TOKENS)
        tokens, started = prompt + chance.choices(range(100, 40_000), k=8), perf_counter()
        await _post(url, "/v1/completions", prompt=tokens, max_tokens=1)
        return (perf_counter() - started) * 1e3

    return await medians_in_turns({"unseen": lambda: milliseconds(True), "seen": lambda: milliseconds(False)}, 3, 1)


async def main() -> Figures:
    tokenizer: Any = AutoTokenizer.from_pretrained(LANGUAGE)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32).to(device)
    conversations = _conversations()

    def generate(messages: Messages) -> Any:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
        return model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, len(inputs.input_ids[0]) :]

    async def in_one_process(messages: Messages) -> int:
        return len(generate(messages))

    expected = tokenizer.decode(generate(next(conversations)), skip_special_tokens=True)
    with (
        server(OURS, "/health") as (ours, _),
        server([*OURS, "--stages=2"], "/health") as (staged, _),
        server(THEIRS + TUNING, "/health", os.environ | _OFFLINE) as (theirs, _),
        _llama_server(model, tokenizer) as llama,
    ):
        served = {
            name: _Served(url)
            for name, url in {"": ours, "_staged": staged, "_llama": llama, "_transformers": theirs}.items()
            if url
        }
        for each in served.values():
            await each.check(expected)
        alone: dict[str, Any] = {"alone_generate": lambda: rate_of(1, [next(conversations)], in_one_process)}
        alone |= {
            f"alone{name}": functools.partial(served[name].rate, 1, 1) for name in served.keys() - {"_transformers"}
        }
        loaded = {f"loaded{name}": functools.partial(each.rate, CLIENTS, 2 * CLIENTS) for name, each in served.items()}
        return await medians_in_turns(loaded, 1, 1) | await medians_in_turns(alone, 3, 1) | await _first_tokens(ours)


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main())))
