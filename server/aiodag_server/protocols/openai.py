"""The OpenAI API. A graph is a model if it has an input named `messages`, `prompt` or `texts`."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import copy
import re
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import numpy
from fastapi import APIRouter, Response

from aiodag_server import formats
from aiodag_server.exchange import Exchange
from aiodag_server.problems import Problem
from aiodag_server.protocols import openai_requests as requests
from aiodag_server.protocols.base import converted, endpoint, json_object, status_of
from aiodag_server.replies import json_reply, stream_reply
from aiodag_server.service import ServedGraph, Service
from aiodag_server.stops import StopFilter

_MAIN_INPUTS = {"messages", "prompt", "texts"}
_COMPLETION_TOKENS = 16
"""The API's default for /v1/completions."""


def error_body(problem: Problem) -> dict[str, Any]:
    status, message = status_of(problem), problem.body["detail"]
    field = re.match(r"(\w+)[\w.\[\]-]*: ", message)
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    code = problem.body.get("code") or ("context_length_exceeded" if ": too long at " in message else None)
    return {
        "error": {"message": message, "type": kind, "param": field[1] if field and status < 500 else None, "code": code}
    }


def error_reply(problem: Problem) -> Response:
    reply = json_reply(error_body(problem), status_of(problem))
    reply.raw_headers += problem.headers()
    return reply


_CHUNKS = formats.data_events(end=b"data: [DONE]\n\n", error=error_body)


@dataclass
class _Choice:
    """One run of the graph. Its items are pieces of text, and dicts that say how it ended."""

    keywords: dict[str, Any]
    stop: Any
    """Stop strings that the graph does not take itself."""
    finish_reason: str = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0

    async def pieces(self, items: Any) -> AsyncGenerator[str, None]:
        stops = StopFilter(self.stop)
        async with contextlib.aclosing(items):
            async for item in items:
                if isinstance(item, dict):
                    for name in ("finish_reason", "prompt_tokens", "completion_tokens"):
                        setattr(self, name, item.get(name, getattr(self, name)))
                    item = item.get("text")
                elif item is not None:
                    self.completion_tokens += 1
                if not isinstance(item, str | None):
                    raise TypeError(f"a graph behind the OpenAI routes gives text, not {type(item).__name__}")
                if item and (piece := stops.release(item)):
                    yield piece
                if stops.stopped:
                    self.finish_reason = "stop"
                    return
        if stops.held:
            yield stops.held


class _Completion:
    def __init__(self, model: str, served: ServedGraph, body: dict[str, Any], is_chat: bool) -> None:
        self._served = served
        self._is_chat = is_chat
        self.options = options = converted(body, requests.Generation)
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        settings = requests.settings_for(body, served.keywords)
        if not is_chat and "max_tokens" in served.keywords:
            settings.setdefault("max_tokens", _COMPLETION_TOKENS)
        stop = options.stop
        if stop and "stop" in served.keywords:
            settings["stop"], stop = [stop] if isinstance(stop, str) else stop, None
        starts = (
            [{"messages": requests.messages_of(body)}]
            if is_chat
            else [{"prompt": p} for p in requests.prompts_of(body)]
        )
        if len(starts) * options.n > requests.MOST_CHOICES:
            raise Problem(400, f"prompt: prompts times n may be at most {requests.MOST_CHOICES}")
        self._choices = []
        for start in starts:
            for index in range(options.n):
                seed = {} if options.seed is None else {"seed": options.seed + index}
                self._choices.append(_Choice(served.arguments.checked([], settings | start | seed)[1], stop))

    def _start(self, choice: _Choice) -> Any:
        stream = self._served.open_dag().stream(**choice.keywords)
        choice.keywords = {}  # The request has its own copy.
        return stream

    async def whole(self) -> dict[str, Any]:
        async def text_of(choice: _Choice) -> str:
            return "".join([piece async for piece in choice.pieces(self._start(choice))])

        tasks = [asyncio.create_task(text_of(choice)) for choice in self._choices]
        try:
            texts = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        choices = [
            {"index": index, "logprobs": None, "finish_reason": choice.finish_reason}
            | ({"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text})
            for index, (choice, text) in enumerate(zip(self._choices, texts, strict=True))
        ]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        """Choices run one after another, so that none holds resources while it waits to be read."""
        head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        for index, choice in enumerate(self._choices):
            # The role comes with the first content, so that it does not pass for a first token.
            role = {"role": "assistant"}
            async with contextlib.aclosing(choice.pieces(self._start(choice))) as pieces:
                async for piece in pieces:
                    yield head | self._chunk(index, role | {"content": piece}, None)
                    role = {}
            yield head | self._chunk(index, role and role | {"content": ""}, choice.finish_reason)
        if self.options.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _chunk(self, index: int, delta: dict[str, str], finish_reason: str | None) -> dict[str, Any]:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return {"choices": [{"index": index, **content, "logprobs": None, "finish_reason": finish_reason}]}

    def _usage(self) -> dict[str, int]:
        prompt = sum(choice.prompt_tokens for choice in self._choices[:: self.options.n])
        completion = sum(choice.completion_tokens for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class OpenAI:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())
        graphs = {name: served for name, served in service.graphs.items() if served.keywords & _MAIN_INPUTS}
        self._models = {alias: graphs[name] for alias, name in service.aliases.items() if name in graphs}
        self._models |= {name: served for name, served in graphs.items() if name not in self._models}

    def add_routes(self, router: APIRouter) -> None:
        guarded = self._service.guard.route_class(error_reply)
        named = {"parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]}
        for method, path, handle, operation in (
            ("GET", "/v1/models", self._list_models, {}),
            ("GET", "/v1/models/{name:path}", self._describe_model, named),
            ("POST", "/v1/chat/completions", self._chat, self._operation("messages")),
            ("POST", "/v1/completions", self._complete, self._operation("prompt")),
            ("POST", "/v1/embeddings", self._embed, self._operation("texts")),
        ):
            router.add_api_route(
                path,
                endpoint(handle, self._service.traffic, error_reply),
                methods=[method],
                name=handle.__name__.lstrip("_"),
                tags=["OpenAI"],
                openapi_extra=operation,
                route_class_override=guarded,
            )

    def _operation(self, needed: str) -> dict[str, Any]:
        schema = copy.deepcopy(requests.BODY_SCHEMAS[needed])
        if names := [name for name, served in self._models.items() if needed in served.keywords]:
            schema["properties"]["model"]["enum"] = names
        operation: dict[str, Any] = {"requestBody": {"required": True, "content": {formats.JSON: {"schema": schema}}}}
        if "stream" in schema["properties"]:
            operation["responses"] = {"200": {"content": {formats.EVENTS: {}}}}
        return operation

    def _find(self, name: Any, needed: str | None = None) -> tuple[str, ServedGraph]:
        able = {model: served for model, served in self._models.items() if needed is None or needed in served.keywords}
        if name is None and able:
            name = next(iter(able))
        if isinstance(name, str) and name in able:
            return name, able[name]
        others = (
            f"these are: {', '.join(able)}" if able else f"no served graph has an input named {needed or 'messages'}"
        )
        if isinstance(name, str) and name in self._models:
            raise Problem(400, f"model: {name!r} is not one for this route; {others}")
        raise Problem(404, f"model: {str(name)[:200]!r} is not served; {others}", code="model_not_found")

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "aiodag"}

    async def _list_models(self, exchange: Exchange) -> Response:
        return json_reply({"object": "list", "data": [self._card(name) for name in self._models]})

    async def _describe_model(self, exchange: Exchange) -> Response:
        return json_reply(self._card(self._find(exchange.scope["path_params"]["name"])[0]))

    async def _read(self, exchange: Exchange, needed: str) -> tuple[str, ServedGraph, dict[str, Any]]:
        """The model's name, its graph and the body."""
        self._service.traffic.check_open()
        able = [served for served in self._models.values() if needed in served.keywords]
        if able and all(served.dag.is_full for served in able):
            able[0].admit(exchange)  # Whichever the body names, it need not be read.
        body = json_object(exchange, await exchange.read_body())
        model, served = self._find(body.get("model"), needed)
        exchange.tally = served.tally
        return model, served, body

    async def _chat(self, exchange: Exchange) -> Response:
        return await self._generate(exchange, _Completion(*await self._read(exchange, "messages"), is_chat=True))

    async def _complete(self, exchange: Exchange) -> Response:
        return await self._generate(exchange, _Completion(*await self._read(exchange, "prompt"), is_chat=False))

    async def _generate(self, exchange: Exchange, completion: _Completion) -> Response:
        if completion.options.stream:
            return await stream_reply(exchange, completion.chunks(), _CHUNKS)
        with exchange:
            return json_reply(await completion.whole())

    async def _embed(self, exchange: Exchange) -> Response:
        model, served, body = await self._read(exchange, "texts")
        request = converted(body, requests.Embedding)
        texts = [request.input] if isinstance(request.input, str) else request.input
        _, keywords = served.arguments.checked([], requests.settings_for(body, served.keywords) | {"texts": texts})
        del body  # Fields that are ignored can be large.
        with exchange:
            result = await served.open_dag().execute(**keywords)
        vectors, tokens = (
            (result["embeddings"], result.get("prompt_tokens", 0)) if isinstance(result, dict) else (result, 0)
        )
        data = [
            {"object": "embedding", "index": index, "embedding": _embedding(vector, request.encoding_format)}
            for index, (_, vector) in enumerate(zip(texts, vectors, strict=True))
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_reply({"object": "list", "data": data, "model": model, "usage": usage})


def _embedding(vector: Any, encoding: str) -> Any:
    array = numpy.asarray(vector.float() if hasattr(vector, "float") else vector, "<f4")
    return base64.b64encode(array.tobytes()).decode() if encoding == "base64" else array.tolist()
