"""Flows for a causal language model whose layers are shared among actors."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, validate_call
from transformers import AutoConfig

import aiodag
from aiodag_server.models.block_allocator import BlockAllocator
from aiodag_server.models.checkpoints import fetch
from aiodag_server.models.hardware import Allocation, choose_hardware
from aiodag_server.models.prompts import Prompts
from aiodag_server.models.rules import end_tokens, read_rules
from aiodag_server.models.sampling import Sampling
from aiodag_server.models.stage import BATCH_TOKENS, KVCache, Stage, Step
from aiodag_server.models.text import TextStream

StopText = Annotated[str, Field(max_length=1000)]
Stop = StopText | Annotated[list[StopText], Field(max_length=64, fail_fast=True)] | None
MaxTokens = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopP = Annotated[float, Field(gt=0, le=1)]
Prompt = Annotated[str, Field(examples=["Once upon a time"])]
Messages = Annotated[list[Annotated[dict[str, str], Field(max_length=64)]], Field(max_length=10_000, fail_fast=True)]
Tokens = Annotated[list[int], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

_OPEN_ENDED_TOKENS = 2048
"""An answer with no `max_tokens` gets this many. All are reserved, so it cannot be the whole context."""


class LanguageModel:
    """Its two flows share their actors, batches and KV cache.

    `generate` streams pieces of text. `chat` also takes messages, and adds dicts of the finish reason and the
    counts of tokens, as the OpenAI routes want. `actors_in_all` counts other models' actors on this machine too.
    """

    def __init__(
        self,
        model: str,
        stages: int = 1,
        dtype: str = "auto",
        *,
        kv_cache_tokens: int | None = None,
        actors_in_all: int | None = None,
        _allocation: Allocation | None = None,
    ) -> None:
        folder = fetch(model, "language")
        config = AutoConfig.from_pretrained(folder)
        self._ends = set(end_tokens(read_rules(folder)))
        self._prompts = Prompts(folder, _context(model, config), config.vocab_size)
        self.budget = BlockAllocator()
        self.budget.total = kv_cache_tokens
        cuts = itertools.pairwise(_cuts(config, stages))
        each_stage = choose_hardware(config, dtype, actors_in_all or stages, stages, _allocation)
        self._stages = [
            Stage.options(num_gpus=hardware.num_gpus, threads=hardware.threads).bind(  # type: ignore[attr-defined]
                folder, range(*cut), hardware, actors_in_all or stages
            )
            for cut, hardware in zip(cuts, each_stage, strict=True)
        ]
        with aiodag.InputNode() as inp:
            hidden = inp.tokens
            for stage in self._stages:
                hidden = stage.forward.bind(hidden, inp.step, aiodag.State(KVCache))
        self.generate = aiodag.flow(_checking(self._generate_function()), step=hidden)
        self.chat = aiodag.flow(_checking(self._chat_function()), step=hidden)

    def _generate_function(self) -> Any:
        async def generate(
            step: aiodag.Dag,
            prompt: Prompt,
            max_tokens: MaxTokens = 64,
            temperature: Temperature = 0.0,
            top_p: TopP = 1.0,
            seed: int | None = None,
            stop: Stop = None,
        ) -> AsyncIterator[str]:
            tokens = await self._prompts.from_prompt(prompt)
            sampling = Sampling(temperature, top_p, seed)
            async with contextlib.aclosing(self._run(step, "prompt", tokens, max_tokens, sampling, stop)) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield item

        return generate

    def _chat_function(self) -> Any:
        # It takes one or the other, so only one has an example.
        converses = bool(self._prompts.tokenizer.chat_template)
        for_messages = Field(examples=[[{"role": "user", "content": "Name three colours."}]] if converses else None)
        for_prompt = Field(examples=None if converses else ["Once upon a time"])

        async def chat(
            step: aiodag.Dag,
            messages: Annotated[Messages | None, for_messages] = None,
            prompt: Annotated[str | Tokens | None, for_prompt] = None,
            max_tokens: Annotated[int | None, Field(ge=0, examples=[64])] = None,
            temperature: Temperature = 1.0,
            top_p: Annotated[float, Field(ge=0, le=1)] = 1.0,
            seed: int | None = None,
            stop: Stop = None,
            presence_penalty: Penalty = 0.0,
            frequency_penalty: Penalty = 0.0,
            ignore_eos: bool = False,
        ) -> AsyncIterator[str | dict[str, Any]]:
            if messages is not None and prompt is None:
                field, tokens = "messages", await self._prompts.from_messages(messages)
            elif prompt is not None and messages is None:
                field, tokens = "prompt", await self._prompts.from_prompt(prompt)
            else:
                raise aiodag.InvalidInputError("messages: give either them or a prompt")
            sampling = Sampling(temperature, top_p, seed, presence_penalty, frequency_penalty)
            async with contextlib.aclosing(
                self._run(step, field, tokens, max_tokens, sampling, stop, ignore_eos)
            ) as items:
                async for item in items:
                    yield item

        return chat

    async def _run(
        self,
        step: aiodag.Dag,
        field: str,
        prompt: list[int],
        max_tokens: int | None,
        sampling: Sampling,
        stop: Any,
        ignore_eos: bool = False,
    ) -> AsyncGenerator[str | dict[str, Any], None]:
        max_tokens = await self._fitting(step, field, len(prompt), max_tokens)
        # A continuation keeps its leading space, and an answer does not.
        text = TextStream(self._prompts.tokenizer.backend_tokenizer, prompt if field == "prompt" else [], stop)
        yield {"prompt_tokens": len(prompt)}  # Also now, for a reader that leaves before the end.
        capacity, made, has_ended = len(prompt) + max_tokens, 0, False
        async with self.budget.reserve(capacity), step.sequence() as sequence:
            *chunks, tokens = (prompt[at : at + BATCH_TOKENS] for at in range(0, len(prompt), BATCH_TOKENS))
            later = Step(1, 0, capacity, len(prompt))
            for chunk in chunks:
                unsampled = later._replace(count=len(chunk), peers=self._peers(), samples=False)
                await sequence.execute(tokens=chunk, step=unsampled)
            first = later._replace(count=len(tokens), sampling=sampling, prompt=prompt)
            while made < max_tokens and not has_ended:
                token = await sequence.execute(
                    tokens=tokens, step=(later if made else first)._replace(peers=self._peers())
                )
                tokens, made = [token], made + 1
                if piece := text.add(token):
                    yield piece
                has_ended = text.stopped or (token in self._ends and not ignore_eos)
        if piece := text.finish():
            yield piece
        reason = "stop" if has_ended or text.stopped else "length"
        yield {"finish_reason": reason, "prompt_tokens": len(prompt), "completion_tokens": made}

    def _peers(self) -> int:
        """Return how many sequences a batch should hold so that every stage has work, or 0 if this one is alone."""
        holders = self.budget.holders
        return 0 if holders == 1 else math.ceil(holders / len(self._stages))

    async def _fitting(self, step: aiodag.Dag, field: str, length: int, max_tokens: int | None) -> int:
        if self.budget.total is None:
            self.budget.total = min([(await step.call(stage.cache_room))[0] for stage in self._stages])
        room, limit = min((self._prompts.context, "the model's context is"), (self.budget.total, "the KV cache holds"))
        if length + (1 if max_tokens is None else max_tokens) > room:
            asked = f", with max_tokens={max_tokens}" if max_tokens else ""
            raise aiodag.InvalidInputError(f"{field}: too long at {length} tokens{asked}; {limit} {room} tokens")
        return min(room - length, _OPEN_ENDED_TOKENS) if max_tokens is None else max_tokens


def _checking(function: Any) -> Any:
    """A flow that another flow calls is not checked by HTTP, and a bad setting must not reach a shared batch."""
    checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)

    @functools.wraps(function)
    def start(*args: Any, **kwargs: Any) -> Any:
        try:
            return checked(**inspect.signature(function).bind(*args, **kwargs).arguments)
        except ValidationError as error:
            first = error.errors()[0]
            raise aiodag.InvalidInputError(f"{first['loc'][0]}: {first['msg']}") from None

    return start


def _context(model: str, config: Any) -> int:
    """Return the longest sequence for which the stages compute what transformers does."""
    if not getattr(config, "is_causal", True):
        raise aiodag.GraphError(f"{model} is not supported: its attention is not causal")
    if config.to_dict().get("per_layer_config"):
        raise aiodag.GraphError(f"{model} is not supported: its layers have configs of their own")
    limits = [config.max_position_embeddings, getattr(config, "attention_chunk_size", None)]
    if config.model_type == "llama":
        # Its attention has no window, but transformers' cache would drop the keys beyond one.
        limits.append(getattr(config, "sliding_window", None))
    return int(min(filter(None, limits)))


def _cuts(config: Any, stages: int) -> list[int]:
    """Return where the layers are cut so that the stages have equal work, counting the last one's head."""
    layers = config.num_hidden_layers
    if not 1 <= stages <= layers:
        raise aiodag.GraphError(f"the model has {layers} layers, so it cannot be split into {stages} stages")
    head = config.vocab_size / (3 * config.intermediate_size + 3 * config.hidden_size)
    even = [round((layers + head) * index / stages) for index in range(stages)]
    return [*(min(cut, layers - stages + index) for index, cut in enumerate(even)), layers]
