"""The OpenAI routes choose the graph that answers a request, and give errors their shape."""

from __future__ import annotations

import copy
import inspect
import re
import time
from typing import Any

from fastapi import APIRouter, Response

from aiodag_server.http.context import RequestContext
from aiodag_server.http.fields import takes_audio
from aiodag_server.http.payloads import examples, formats
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import endpoint, json_reply, result_reply, stream_reply
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.service import Service
from aiodag_server.protocols.base import error_reply_with, json_object, status_of
from aiodag_server.protocols.openai import bodies, transcriptions
from aiodag_server.protocols.openai.completions import Completion
from aiodag_server.protocols.openai.embeddings import embed
from aiodag_server.protocols.openai.fields import Fields
from aiodag_server.protocols.openai.reranking import rerank

_NEEDS = {name: {name} for name in ("messages", "prompt", "texts", "audio")} | {"documents": {"query", "documents"}}
"""A route is known here by its main input. It serves the graphs that have all of these."""


def error_body(problem: Problem) -> dict[str, Any]:
    status, message = status_of(problem), problem.body["detail"]
    field = re.match(r"(\w+)[\w.\[\]-]*: ", message)
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    code = problem.body.get("code") or ("context_length_exceeded" if ": too long at " in message else None)
    return {
        "error": {"message": message, "type": kind, "param": field[1] if field and status < 500 else None, "code": code}
    }


def error_reply(problem: Problem) -> Response:
    return error_reply_with(error_body(problem), problem)


_CHUNKS = formats.data_events(end=b"data: [DONE]\n\n", error=error_body)


def _routes_of(served: ServedGraph) -> set[str]:
    routes = {route for route, inputs in _NEEDS.items() if inputs <= served.keywords}
    # A transcriber has a `prompt` too, which does not make it a language model.
    return routes - {"prompt"} if takes_audio(served.arguments.schemas.get("audio", {})) else routes


def _fits(served: ServedGraph, needed: str) -> bool:
    return needed in served.derive(_routes_of)


class OpenAI:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())

    @property
    def _models(self) -> dict[str, ServedGraph]:
        """An update may change which graphs have the inputs of a model."""
        graphs = {name: served for name, served in self._service.graphs.items() if served.derive(_routes_of)}
        aliased = {alias: graphs[name] for alias, name in self._service.aliases.items() if name in graphs}
        return aliased | {name: served for name, served in graphs.items() if name not in aliased}

    def add_routes(self, router: APIRouter) -> None:
        guarded = self._service.guard.route_class(error_reply)
        named = {"parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]}
        for method, path, handle, operation in (
            ("GET", "/v1/models", self._list_models, {}),
            ("GET", "/v1/models/{name:path}", self._describe_model, named),
            ("POST", "/v1/chat/completions", self._chat, self._operation("messages")),
            ("POST", "/v1/completions", self._complete, self._operation("prompt")),
            ("POST", "/v1/embeddings", self._embed, self._operation("texts")),
            ("POST", "/v1/rerank", self._rerank, self._operation("documents")),
            ("POST", "/v2/rerank", self._rerank_v2, self._operation("documents")),
            ("POST", "/v1/audio/transcriptions", self._transcribe, self._operation("audio")),
        ):
            router.add_api_route(
                path,
                endpoint(handle, self._service.tracker, error_reply),
                methods=[method],
                name=handle.__name__.lstrip("_"),
                description=inspect.getdoc(handle),
                tags=["OpenAI"],
                openapi_extra=operation,
                route_class_override=guarded,
            )

    def _operation(self, needed: str) -> dict[str, Any]:
        schema = copy.deepcopy(bodies.SCHEMAS[needed])
        if names := [name for name, served in self._models.items() if _fits(served, needed)]:
            schema["properties"]["model"]["enum"] = names
        content = {"schema": schema}
        media_type = formats.FORM if needed == "audio" else formats.JSON
        if media_type == formats.JSON and (example := examples.request(schema, {})):
            content["example"] = example["body"]
        operation: dict[str, Any] = {"requestBody": {"required": True, "content": {media_type: content}}}
        if "stream" in schema["properties"]:
            operation["responses"] = {"200": {"content": {formats.EVENTS: {}}}}
        return operation

    def _find(self, name: Any, needed: str | None = None) -> tuple[str, ServedGraph]:
        able = {model: served for model, served in self._models.items() if needed is None or _fits(served, needed)}
        if name is None and able:
            name = next(iter(able))
        if isinstance(name, str) and name in able:
            return name, able[name]
        inputs = " and one named ".join(sorted(_NEEDS[needed or "messages"]))
        others = f"these are: {', '.join(able)}" if able else f"no served graph has an input named {inputs}"
        if isinstance(name, str) and name in self._models:
            raise Problem(400, f"model: {name!r} is not one for this route; {others}")
        raise Problem(404, f"model: {str(name)[:200]!r} is not served; {others}", code="model_not_found")

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "aiodag"}

    async def _list_models(self, context: RequestContext) -> Response:
        """Lists the graphs that any of the OpenAI routes can serve."""
        return json_reply({"object": "list", "data": [self._card(name) for name in self._models]})

    async def _describe_model(self, context: RequestContext) -> Response:
        """Describes one of those graphs."""
        return json_reply(self._card(self._find(context.scope["path_params"]["name"])[0]))

    def _admit(self, context: RequestContext, needed: str) -> None:
        self._service.tracker.check_open()
        able = [served for served in self._models.values() if _fits(served, needed)]
        if able and not context.may_state_priority and all(served.is_full(context) for served in able):
            able[0].admit(context)  # Whichever the body names, it need not be read.

    def _choose(self, context: RequestContext, needed: str, name: Any, priority: Any) -> tuple[str, Fields]:
        model, served = self._find(name, needed)
        context.metrics = served.metrics
        served.admit_at_priority(context, priority)
        return model, served.derive(Fields)

    async def _read(self, context: RequestContext, needed: str) -> tuple[str, Fields, dict[str, Any]]:
        """Return the model's name, its graph and the body."""
        self._admit(context, needed)
        body = await json_object(context, await context.read_body())
        return *self._choose(context, needed, body.get("model"), body.get("priority")), body

    async def _chat(self, context: RequestContext) -> Response:
        """Runs a graph that has an input named `messages`."""
        return await self._generate(context, "messages")

    async def _complete(self, context: RequestContext) -> Response:
        """Runs a graph that has an input named `prompt`."""
        return await self._generate(context, "prompt")

    async def _generate(self, context: RequestContext, needed: str) -> Response:
        model, fields, body = await self._read(context, needed)
        completion = Completion(context, model, fields, is_chat=needed == "messages")
        await completion.prepare(body)
        del body  # Fields that are ignored can be large.
        if completion.options.stream:
            return await stream_reply(context, completion.chunks(), _CHUNKS)
        return await result_reply(context, await context.wait(completion.whole()))

    async def _embed(self, context: RequestContext) -> Response:
        """Runs a graph that has an input named `texts`."""
        return await result_reply(context, await embed(context, *await self._read(context, "texts")))

    async def _rerank(self, context: RequestContext) -> Response:
        """Runs a graph that has inputs named `query` and `documents`."""
        asked = await self._read(context, "documents")
        return await result_reply(context, await rerank(context, *asked, returns_documents=True))

    async def _rerank_v2(self, context: RequestContext) -> Response:
        """Does what `/v1/rerank` does, but by default leaves the documents out of the reply."""
        asked = await self._read(context, "documents")
        return await result_reply(context, await rerank(context, *asked, returns_documents=False))

    async def _transcribe(self, context: RequestContext) -> Response:
        """Runs a graph that has an input named `audio`."""
        self._admit(context, "audio")
        form = await transcriptions.read_form(context)
        name, priority = (transcriptions.own_field(context, form, each) for each in ("model", "priority"))
        _, fields = self._choose(context, "audio", name, priority)
        return await transcriptions.transcribe(context, fields, form, _CHUNKS)
