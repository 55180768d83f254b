"""A request for chat or text completions runs the graph once for each choice, and gives a reply or its chunks."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from aiodag_server.http.context import RequestContext
from aiodag_server.http.payloads import formats
from aiodag_server.http.problems import Problem
from aiodag_server.protocols.base import BufferedItems
from aiodag_server.protocols.openai import bodies, contents, shapes
from aiodag_server.protocols.openai.choices import Choice, Delta, Whole
from aiodag_server.protocols.openai.fields import Fields


class Completion:
    options: bodies.Generation

    def __init__(self, context: RequestContext, model: str, fields: Fields, is_chat: bool) -> None:
        self._context = context
        self._fields = fields
        self._is_chat = is_chat
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._choices: list[Choice] = []
        self._keywords: dict[Choice, dict[str, Any]] = {}
        """A choice's keywords are kept until its run starts. The run then has its own copy."""

    async def prepare(self, body: dict[str, Any]) -> None:
        """Checks the inputs of every run before any starts."""
        shared, starts = await (self._read_chat(body) if self._is_chat else self._read_prompts(body))
        options, served = self.options, self._fields.served
        stops = options.stops
        if options.stop is not None and "stop" in served.keywords:
            is_one = isinstance(options.stop, str) and not shapes.admits(self._fields.schema("stop"), list)
            shared["stop"], stops = options.stop if is_one else stops, []
        if len(starts) * options.n > 1:
            self._hold_copies(shared, starts)
        for start in starts:
            for index in range(options.n):
                if self._choices:
                    await asyncio.sleep(0)  # Converting a run's inputs takes as long as a whole request's.
                seed = {"seed": options.seed + index} if options.seed is not None and "seed" in shared else {}
                self._choices.append(choice := Choice(served.name, stops, self._is_chat))
                self._keywords[choice] = await self._context.compute(self._fields.checked, shared | start | seed)

    async def _read_chat(self, body: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        self.options = bodies.read(body, bodies.Chat)
        self.options.messages = []  # Only checked, and they can be large.
        shared = self._fields.keywords(body)
        return shared, [
            {"messages": await contents.messages_for(self._fields.schema("messages"), shared.pop("messages"))}
        ]

    async def _read_prompts(self, body: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        if body.get("prompt", "") is None:
            body["prompt"] = ""  # The start of a document.
        self.options = options = bodies.read(body, bodies.Completion)
        options.prompt = None
        shared = self._fields.keywords(body)
        if "max_tokens" in self._fields.served.keywords and shared.get("max_tokens") is None:
            shared["max_tokens"] = options.max_tokens
        prompts = await contents.texts_or_tokens("prompt", shared.pop("prompt"), bodies.MOST_CHOICES)
        if len(prompts) * options.n > bodies.MOST_CHOICES:
            raise Problem(400, f"prompt: prompts times n may be at most {bodies.MOST_CHOICES}")
        if not shapes.admits(self._fields.schema("prompt"), list) and any(type(each) is list for each in prompts):
            raise Problem(400, "prompt: this model takes text, not tokens")
        return shared, [{"prompt": each} for each in prompts]

    def _hold_copies(self, shared: dict[str, Any], starts: list[dict[str, Any]]) -> None:
        """Each run has a copy of its inputs, so a request is as large as all of them."""
        limit, n = self._context.tracker.largest_body, self.options.n
        size = n * (len(starts) * len(formats.encode_json(shared)) + len(formats.encode_json(starts)))
        if size > limit:
            raise Problem(
                413,
                f"{'n' if n > 1 else 'prompt'}: the inputs of its {n * len(starts)} choices come to {size} bytes, "
                f"and the limit is {limit} bytes",
            )
        self._context.hold(size)

    def _start(self, choice: Choice) -> contextlib.aclosing[AsyncGenerator[Delta, None]]:
        items = self._fields.served.stream(self._context, (), self._keywords.pop(choice))
        return contextlib.aclosing(choice.deltas(items))

    async def whole(self) -> dict[str, Any]:
        buffered = BufferedItems(self._context)

        async def run(choice: Choice, turn: int) -> Whole:
            for _ in range(turn):
                await asyncio.sleep(0)  # One run's inputs are copied in each turn of the loop.
            whole = Whole()
            async with self._start(choice) as deltas:
                async for delta in deltas:
                    buffered.add(delta.text)
                    if delta.tool_calls or delta.logprobs or delta.further:
                        buffered.add([delta.tool_calls, delta.logprobs, delta.further])
                    whole.add(delta)
            return whole

        tasks = [asyncio.create_task(run(choice, turn)) for turn, choice in enumerate(self._choices)]
        try:
            wholes = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        choices = []
        for index, (choice, whole) in enumerate(zip(self._choices, wholes, strict=True)):
            content = {"message": whole.message()} if self._is_chat else {"text": whole.text()}
            entry = {"index": index, **content, "logprobs": whole.logprobs or None}
            entry["finish_reason"] = choice.finish_reason
            # The reply has room for only one choice's further fields.
            choices.append(self._fields.extended(entry, whole.further) if len(wholes) > 1 else entry)
        kind = "chat.completion" if self._is_chat else "text_completion"
        reply = self._head | {"object": kind, "choices": choices, "usage": self._usage()}
        return self._fields.extended(reply, wholes[0].further)

    async def chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        """Choices run one after another, so that none holds resources while it waits to be read."""
        head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        for index, choice in enumerate(self._choices):
            # The role comes with the first content, so that it does not pass for a first token.
            role = {"role": "assistant"}
            async with self._start(choice) as deltas:
                async for delta in deltas:
                    said: dict[str, Any] = {"content": delta.text} if delta.text else {}
                    if delta.tool_calls:
                        said["tool_calls"] = delta.tool_calls
                    if said:
                        said, role = role | said, {}
                    yield self._fields.extended(head | self._chunk(index, said, delta.logprobs, None), delta.further)
            yield head | self._chunk(index, role and role | {"content": ""}, None, choice.finish_reason)
        if self.options.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _chunk(self, index: int, said: dict[str, Any], logprobs: Any, finish_reason: str | None) -> dict[str, Any]:
        content = {"delta": said} if self._is_chat else {"text": said.get("content", "")}
        return {"choices": [{"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}]}

    def _usage(self) -> dict[str, int]:
        prompt = sum(choice.prompt_tokens for choice in self._choices[:: self.options.n])
        completion = sum(choice.completion_tokens for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
