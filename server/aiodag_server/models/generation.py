"""The `generate` flow: a causal language model whose layers are shared among actors."""

import asyncio
import itertools
import math
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import aiodag
from aiodag_server.models import checkpoints
from aiodag_server.models.sampling import Sampling
from aiodag_server.models.stage import Memory, Stage
from aiodag_server.models.text import TextStream

Stop = Annotated[str, Field(min_length=1, max_length=1000)]

_MOST_THREADS = 16
_LONG_PROMPT = 2000
"""From this many characters, tokenizing would hold up the other requests."""


def generation_flow(model: str, stages: int = 1, dtype: str = "auto") -> Any:
    folder = checkpoints.fetch(model)
    config = AutoConfig.from_pretrained(folder)
    prompts = _Prompts(folder, config.max_position_embeddings)
    has_defaults = (folder / "generation_config.json").is_file()
    defaults = GenerationConfig.from_pretrained(folder) if has_defaults else GenerationConfig.from_model_config(config)
    ends = set(defaults.eos_token_id) if isinstance(defaults.eos_token_id, list) else {defaults.eos_token_id}

    @aiodag.flow(step=_step_graph(folder, config, stages, dtype))
    async def generate(
        step: aiodag.Dag,
        prompt: str,
        max_tokens: Annotated[int, Field(ge=1)] = 64,
        temperature: Annotated[float, Field(ge=0, le=100)] = 0.0,
        top_p: Annotated[float, Field(gt=0, le=1)] = 1.0,
        seed: int | None = None,
        stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None,
    ) -> AsyncIterator[str]:
        tokens = await prompts.encode(prompt, max_tokens)
        text = TextStream(prompts.tokenizer.backend_tokenizer, tokens, [stop] if isinstance(stop, str) else stop or [])
        sampling: Sampling | None = Sampling(temperature, top_p, seed, defaults.repetition_penalty or 1.0)
        async with step.sequence() as sequence:
            for _ in range(max_tokens):
                token = await sequence.execute(tokens=tokens, sampling=sampling)
                tokens, sampling = [token], None
                if piece := text.add(token):
                    yield piece
                if text.stopped or token in ends:
                    break
        if piece := text.finish():
            yield piece

    return generate


def _step_graph(folder: Path, config: Any, count: int, dtype: str) -> Any:
    layers = config.num_hidden_layers
    if not 1 <= count <= layers:
        raise aiodag.GraphError(f"the model has {layers} layers, so it cannot be split into {count} stages")
    gpus = torch.cuda.device_count()
    own_dtype = config.dtype if gpus and config.dtype else torch.float32
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    options = {
        "num_gpus": 1 / math.ceil(count / gpus) if gpus else 0,
        "threads": 1 if gpus else max(1, min(cores // count, _MOST_THREADS)),
    }
    cuts = [layers * index // count for index in range(count + 1)]
    stages = [
        Stage.options(name=f"stage{index}", **options).bind(  # type: ignore[attr-defined]
            folder, range(*cut), own_dtype if dtype == "auto" else getattr(torch, dtype), "cuda" if gpus else "cpu"
        )
        for index, cut in enumerate(itertools.pairwise(cuts))
    ]
    memory = aiodag.State(Memory)
    with aiodag.InputNode() as inp:
        hidden = inp.tokens
        for stage in stages:
            hidden = stage.forward.bind(hidden, memory)
        return stages[-1].sample.bind(hidden, inp.tokens, inp.sampling, memory)


class _Prompts:
    def __init__(self, folder: Path, context: int) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise aiodag.GraphError(f"the tokenizer in {folder} cannot be loaded: {error}") from None
        self._context = context
        self._most_characters = context * max(map(len, self.tokenizer.get_vocab()))

    async def encode(self, prompt: str, max_tokens: int) -> list[int]:
        limit = f"the model's context is {self._context} tokens"
        if len(prompt) > self._most_characters:
            raise aiodag.InvalidInputError(f"prompt: too long at {len(prompt)} characters; {limit}")
        if len(prompt) < _LONG_PROMPT:
            tokens: list[int] = self.tokenizer.encode(prompt, verbose=False)
        else:
            tokens = await asyncio.to_thread(self.tokenizer.encode, prompt, verbose=False)
        if not tokens:
            raise aiodag.InvalidInputError("prompt: it is empty, and the model needs a token to continue from")
        if len(tokens) + max_tokens > self._context:
            raise aiodag.InvalidInputError(
                f"prompt: too long at {len(tokens)} tokens, with max_tokens={max_tokens}; {limit}"
            )
        return tokens
