"""The engine is the actor that takes a language model's requests. It holds the graphs of the model's stages."""

import asyncio
import contextlib
import contextvars
import logging
import math
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Self

from pydantic import Field

import aiodag
from aiodag_server.models.language import inputs, metrics
from aiodag_server.models.language.batches import Limits
from aiodag_server.models.language.forms import Forms
from aiodag_server.models.language.grammars import schema_of
from aiodag_server.models.language.logprobs import Logprobs
from aiodag_server.models.language.prompts import Prompts
from aiodag_server.models.language.replica import Replica
from aiodag_server.models.language.requests import Request, Sampling
from aiodag_server.models.language.rules import end_tokens, needs_histories, read_rules
from aiodag_server.models.language.spec import Spec
from aiodag_server.models.language.text import TextStream
from aiodag_server.models.language.tools import read_tools

_OPEN_ENDED_TOKENS = 2048
"""An answer with no `max_tokens` gets this many, because a model that repeats itself would fill its whole context."""


# Its calls mostly wait for their turn. `call_timeout` holds for the stages, which do the work.
@aiodag.actor(scalable=False, call_timeout=math.inf)
class Engine:
    def __init__(self, spec: Spec, step: list[aiodag.Dag], limits: list[aiodag.Dag]) -> None:
        """Each replica of the model has a graph that runs a batch, and one that gives its stages' limits."""
        self._spec, self._steps, self._limits = spec, step, limits
        self._rules = read_rules(spec.folder)
        self._ends = end_tokens(self._rules)
        self._prompts = Prompts(spec.folder, spec.context, spec.vocabulary)
        self._forms = Forms(self._prompts, spec.vocabulary, self._ends)
        self._replicas: list[Replica] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._stack = contextlib.ExitStack()

    async def __aenter__(self) -> Self:
        self._stack.enter_context(metrics.published(self._replicas))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stack.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @inputs.checked
    async def generate(
        self,
        prompt: inputs.Prompt,
        max_tokens: Annotated[int, Field(ge=1)] = 64,
        temperature: inputs.Temperature = 0.0,
        top_p: Annotated[float | None, Field(gt=0, le=1)] = None,
        seed: int | None = None,
        stop: inputs.Stop = None,
        top_k: inputs.TopK = None,
        min_p: inputs.MinP = None,
        repetition_penalty: inputs.RepetitionPenalty = None,
        response_format: inputs.Object | None = None,
    ) -> AsyncIterator[str]:
        """Streams the text that continues `prompt`, with no chat template. Each piece holds whole characters.

        At temperature 0 and in float32, the text equals that of transformers' `generate()`. The parameters mean what
        they do in `complete`.
        """
        async with contextlib.aclosing(self._text_of(dict(locals()))) as pieces:
            async for piece in pieces:
                yield piece

    @inputs.checked
    async def chat(
        self,
        messages: Annotated[inputs.Messages, inputs.CONVERSATION],
        max_tokens: inputs.AnyMaxTokens = None,
        temperature: inputs.Temperature | None = None,
        top_p: inputs.TopP = None,
        seed: int | None = None,
        stop: inputs.Stop = None,
        presence_penalty: inputs.Penalty = 0.0,
        frequency_penalty: inputs.Penalty = 0.0,
        ignore_eos: bool = False,
        top_k: inputs.TopK = None,
        min_p: inputs.MinP = None,
        repetition_penalty: inputs.RepetitionPenalty = None,
        response_format: inputs.Object | None = None,
        chat_template_kwargs: inputs.Object | None = None,
    ) -> AsyncIterator[str]:
        """Streams the text that answers `messages`. The parameters mean what they do in `complete`."""
        async with contextlib.aclosing(self._text_of(dict(locals()))) as pieces:
            async for piece in pieces:
                yield piece

    async def _text_of(self, arguments: dict[str, Any]) -> AsyncGenerator[str, None]:
        del arguments["self"]
        async with contextlib.aclosing(self.complete(**arguments)) as items:
            async for item in items:
                if isinstance(item, str):
                    yield item

    @inputs.checked
    async def complete(
        self,
        messages: inputs.Messages | None = None,
        prompt: str | inputs.Tokens | None = None,
        max_tokens: inputs.AnyMaxTokens = None,
        temperature: inputs.Temperature | None = None,
        top_p: inputs.TopP = None,
        seed: int | None = None,
        stop: inputs.Stop = None,
        presence_penalty: inputs.Penalty = 0.0,
        frequency_penalty: inputs.Penalty = 0.0,
        ignore_eos: bool = False,
        top_k: inputs.TopK = None,
        min_p: inputs.MinP = None,
        repetition_penalty: inputs.RepetitionPenalty = None,
        response_format: inputs.Object | None = None,
        chat_template_kwargs: inputs.Object | None = None,
        logit_bias: inputs.LogitBias = None,
        tools: inputs.Tools = None,
        tool_choice: inputs.ToolChoice = None,
        parallel_tool_calls: bool = True,
        logprobs: bool | inputs.Alternatives = False,
        top_logprobs: inputs.Alternatives = 0,
        echo: bool = False,
    ) -> AsyncGenerator[str | dict[str, Any], None]:
        """Streams pieces of text, with dicts of tool calls, log probabilities, counts of tokens and the finish reason.

        The OpenAI routes turn those items into replies. A sampling setting that neither the request nor the model sets
        has no effect. A request whose logits are NaN fails alone, with an error that says so.

        Args:
            messages: This is the conversation, with its texts and its tool calls. Give either this or `prompt`.
            prompt: This is a text or a list of tokens. An empty text stands for the tokenizer's start token.
            max_tokens: With the prompt, it must fit the model's context and the KV cache. None means 2,048, or what is
                left of the context.
            temperature: 0 always takes the likeliest token. None means the model's own setting, or else 1.
            top_p: Only the likeliest tokens whose probabilities add up to this are drawn. None means the model's own
                setting.
            seed: A request's draws depend on its seed alone, and not on the other requests.
            stop: This is a string or a list of them. The text ends before the first one, even if that spans tokens.
            presence_penalty: This is subtracted from the logit of each token that the answer has used.
            frequency_penalty: This is subtracted once for each use.
            ignore_eos: The answer goes on past the model's end token.
            top_k: Only this many of the likeliest tokens are drawn. 0 and -1 mean no limit, and None means the model's
                own setting.
            min_p: Tokens that are less likely than this share of the likeliest are not drawn. None means the model's
                own setting.
            repetition_penalty: It means what it does in transformers. None means the model's own setting.
            response_format: With `{"type": "json_object"}` or `{"type": "json_schema", ...}`, the model can choose only
                tokens that keep its answer valid.
            chat_template_kwargs: These are variables for the chat template, such as `{"enable_thinking": False}`.
            logit_bias: It maps tokens to numbers that are added to their logits.
            tools: These are the functions that the model may call, in OpenAI's shape.
            tool_choice: This is `"auto"`, `"required"`, `"none"` or a named function.
            parallel_tool_calls: If it is false, the answer has at most one call.
            logprobs: The items include the model's own log probabilities, before the temperature, the penalties or a
                schema. The end token is listed too.
            top_logprobs: Each token is listed with this many alternatives, which is at most 20.
            echo: The answer begins with the prompt. With `logprobs` the prompt is scored too, even if `max_tokens` is
                0.
        """
        functions, must_call = read_tools(tools, tool_choice)
        if messages is not None and prompt is None:
            if echo:
                raise aiodag.InvalidInputError("echo: it needs a prompt, not messages")
            variables = chat_template_kwargs or {}
            field, tokens = "messages", await self._prompts.from_messages(messages, functions, variables)
        elif prompt is not None and messages is None:
            field, tokens = "prompt", await self._prompts.from_prompt(prompt)
        else:
            raise aiodag.InvalidInputError("messages: give either them or a prompt")
        top_k = self._setting("top_k", top_k, 0)
        sampling = Sampling(
            self._setting("temperature", temperature, 1.0),
            self._setting("top_p", top_p, 1.0),
            top_k if top_k and 0 < top_k < self._spec.vocabulary else self._spec.vocabulary,
            self._setting("min_p", min_p, 0.0),
            self._setting("repetition_penalty", repetition_penalty, 1.0),
            seed,
            presence_penalty,
            frequency_penalty,
            self._known_tokens(logit_bias or {}),
        )
        # A continuation keeps its leading space, and an answer does not.
        text = TextStream(self._prompts.tokenizer.backend_tokenizer, [] if prompt is None else tokens, stop)
        allows_several = parallel_tool_calls and not isinstance(tool_choice, dict)
        ends = () if ignore_eos else self._ends
        answer = await self._forms.answer(text, ends, schema_of(response_format), functions, must_call, allows_several)
        wants_logprobs, said, described = logprobs is not False or top_logprobs > 0, "", None
        if prompt is not None and (echo or wants_logprobs):
            said = prompt if isinstance(prompt, str) else self._prompts.tokenizer.decode(tokens)
        if wants_logprobs:
            count = top_logprobs if isinstance(logprobs, bool) else max(logprobs, top_logprobs)
            described = Logprobs(
                (await self._forms.grammars()).bytes_of, count, prompt is None, 0 if echo else len(said)
            )
        max_tokens = await self._fitting(field, len(tokens), max_tokens)
        # The keys of a long prompt differ from those of the same tokens in a short one.
        salt = b"long" if len(tokens) > (self._spec.long_after or math.inf) else b""
        request = Request(tokens, salt, max_tokens, sampling, answer, described, echo and wants_logprobs)
        request.items.append({"prompt_tokens": len(tokens)})  # Also now, for a reader that leaves before the end.
        if echo:
            first = said if described is None else {"text": said, "logprobs": described.describe_first(tokens[0])}
            request.items.append(first)
        replica, *others = self._replicas
        if others:
            replica = min(self._replicas, key=lambda each: each.cost_of(request))
        async with contextlib.aclosing(replica.stream(request)) as items:
            async for item in items:
                yield item

    async def stats(self) -> list[dict[str, int]]:
        """Gives each replica's blocks, running and waiting requests, preemptions and reused tokens.

        Call it with `dag.call`. The list is empty until the first request has sized the caches.
        """
        return list(map(metrics.counts_of, self._replicas))

    def _setting(self, name: str, given: Any, neutral: Any) -> Any:
        """The request comes first, and then the model's generation config."""
        return next(each for each in (given, getattr(self._rules, name, None), neutral) if each is not None)

    def _known_tokens(self, biases: dict[int, float]) -> dict[int, float]:
        if not all(0 <= token < self._spec.vocabulary for token in biases):
            raise aiodag.InvalidInputError(f"logit_bias: the model's tokens are 0 to {self._spec.vocabulary - 1}")
        return biases

    async def _fitting(self, field: str, length: int, max_tokens: int | None) -> int:
        if not self._replicas:
            await self._start_replicas()
        capacity = self._replicas[0].scheduler.limits.cache_tokens
        room, limit = min((self._spec.context, "the model's context is"), (capacity, "the KV cache holds"))
        if length + (1 if max_tokens is None else max_tokens) > room:
            asked = f", with max_tokens={max_tokens}" if max_tokens else ""
            raise aiodag.InvalidInputError(f"{field}: too long at {length} tokens{asked}; {limit} {room} tokens")
        return min(room - length, _OPEN_ENDED_TOKENS) if max_tokens is None else max_tokens

    async def _start_replicas(self) -> None:
        """The first request does this, because by then all the models that share the memory have been loaded."""
        every = [limits for graph in self._limits for limits in await graph.execute()]
        if self._replicas:
            return
        limits = Limits(*map(min, zip(*every, strict=True)))
        if (asked := self._spec.kv_cache_tokens or limits.cache_tokens) > limits.cache_tokens:
            message = "kv_cache_tokens is %d, but the KV cache holds only the %d tokens that fit the memory"
            logging.getLogger("aiodag").warning(message, asked, limits.cache_tokens)
        limits = limits._replace(cache_tokens=min(asked, limits.cache_tokens))
        self._replicas += [Replica(step, self._spec, limits, needs_histories(self._rules)) for step in self._steps]
        self._tasks = [asyncio.create_task(each.run(), context=contextvars.Context()) for each in self._replicas]
