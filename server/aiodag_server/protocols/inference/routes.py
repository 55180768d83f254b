"""These are the routes of the Open Inference Protocol."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Response
from fastapi.routing import APIRoute

from aiodag import hosting
from aiodag_server.http.access import PROBES
from aiodag_server.http.context import RequestContext
from aiodag_server.http.payloads import formats
from aiodag_server.http.payloads.results import Items
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import Handler, Reply, endpoint, json_reply, result_reply, stream_reply
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.service import Service
from aiodag_server.protocols.base import (
    BufferedItems,
    as_dict,
    converted,
    error_reply_with,
    in_slices,
    json_object,
    merge_fields,
    without_nulls,
)
from aiodag_server.protocols.inference import tensors
from aiodag_server.protocols.inference.inputs import Input, read_input, to_argument
from aiodag_server.protocols.inference.outputs import from_result

_HEADER_LENGTH = b"inference-header-content-length"
_VERSION = "1"
_OUTPUT = "output"
"""A result that is not a dict gets this name."""
_UNSUPPORTED = ("shared_memory_region", "classification", "sequence_id")
_OWN_PARAMETERS = ("timeout", "binary_data_output")
_OWN_FIELDS = ("id", "parameters", "stream", "timeout", "priority")
_MOST_TENSORS = 1024


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: Annotated[list[Input], msgspec.Meta(max_length=_MOST_TENSORS)]
    id: str | None = None
    outputs: Annotated[list[_Output], msgspec.Meta(max_length=_MOST_TENSORS)] = msgspec.field(default_factory=list)
    parameters: Annotated[dict[str, Any], msgspec.Meta(max_length=_MOST_TENSORS)] = msgspec.field(default_factory=dict)


class _TextRequest(msgspec.Struct):
    id: str | None = None
    parameters: Annotated[dict[str, Any], msgspec.Meta(max_length=_MOST_TENSORS)] = msgspec.field(default_factory=dict)


def error_body(problem: Problem) -> dict[str, Any]:
    return {"error": problem.body["detail"]}


def error_reply(problem: Problem) -> Response:
    return error_reply_with(error_body(problem), problem)


_EVENTS = formats.data_events(end=b"", error=error_body)


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service

    def add_routes(self, router: APIRouter) -> None:
        routes: list[tuple[str, str, Handler]] = [("GET", "/v2", self._server), ("GET", "/v2/health/live", self._live)]
        routes += [("GET", "/v2/health/ready", self._ready)]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [("GET", model, self._metadata), ("GET", f"{model}/ready", self._model_ready)]
            routes += [("POST", f"{model}/infer", self._infer), ("POST", f"{model}/generate", self._generate)]
            routes += [("POST", f"{model}/generate_stream", self._generate_stream)]
        guarded = self._service.guard.route_class(error_reply)
        for method, path, handle in routes:
            run = endpoint(handle, self._service.tracker, error_reply)
            kind = APIRoute if path in PROBES else guarded
            router.add_api_route(
                path,
                run,
                methods=[method],
                description=inspect.getdoc(handle),
                include_in_schema=False,
                route_class_override=kind,
            )

    def _find(self, context: RequestContext) -> ServedGraph:
        asked = context.scope["path_params"]
        served = self._service.find(asked["name"])
        if asked.get("version", _VERSION) != _VERSION:
            raise Problem(404, f"{served.name} has only version {_VERSION}")
        return served

    async def _server(self, context: RequestContext) -> Response:
        """Gives the server's name, its version and its extensions."""
        extensions = ["binary_tensor_data", "generate"]
        return json_reply({"name": "aiodag", "version": version("aiodag-serve"), "extensions": extensions})

    async def _live(self, context: RequestContext) -> Response:
        """Answers as `/healthz` does."""
        await self._service.check_alive()
        return json_reply({"live": True})

    async def _ready(self, context: RequestContext) -> Response:
        """Answers as `/readyz` does."""
        await self._service.check_ready()
        return json_reply({"ready": True})

    async def _model_ready(self, context: RequestContext) -> Response:
        """Answers 200 while this graph can take requests."""
        self._service.tracker.check_open()
        served = self._find(context)
        if not (await hosting.current_stats(served.dag)).ready:
            raise Problem(503, f"not ready: {served.name}")
        return json_reply({"name": served.name, "ready": True})

    async def _metadata(self, context: RequestContext) -> Response:
        """Describes the graph's inputs and outputs as tensors."""
        served = self._find(context)
        inputs = [tensors.describe(name, served.arguments.schemas[each.name]) for name, each in _inputs(served).items()]
        outputs = list(served.derive(_declared_outputs).values())
        return json_reply(
            {"name": served.name, "versions": [_VERSION], "platform": "aiodag", "inputs": inputs, "outputs": outputs}
        )

    async def _infer(self, context: RequestContext) -> Response:
        """Runs the graph on tensors, which are sent as JSON or in binary."""
        served = self._find(context)
        served.admit(context)
        request, outcome = await _start_inference(served, context, *await _split(context, await context.read_body()))
        result = await context.wait(outcome)
        declared = served.derive(_declared_outputs)
        if served.dag.plan.streams:
            result = {name: [] for name in declared} if declared and not result else await _stacked(result)
        return await _reply(context, _head(served, request.id), request, _named(result), declared)

    async def _generate(self, context: RequestContext) -> Response:
        """Runs the graph on a text, and gives its whole text."""
        served, head, args, kwargs = await self._text_request(context)
        outcome = _start(served, context, args, kwargs)
        del args, kwargs  # The request has its own copy.
        result = await context.wait(outcome)
        fields = await _joined(result) if served.dag.plan.streams else _text_fields(result)
        return await result_reply(context, fields | head)

    async def _generate_stream(self, context: RequestContext) -> Response:
        """Runs the graph on a text, and sends an event for each item."""
        served, head, args, kwargs = await self._text_request(context)
        events = _events(served.stream(context, args, kwargs), head)
        del args, kwargs
        return await stream_reply(context, events, _EVENTS)

    async def _text_request(self, context: RequestContext) -> tuple[ServedGraph, dict[str, Any], Any, Any]:
        served = self._find(context)
        served.admit(context)
        body = await json_object(context, await context.read_body())
        fields, inputs = without_nulls(body), _inputs(served)
        request = converted(fields, _TextRequest)
        _set_deadline(context, request.parameters)
        served.admit_at_priority(context, request.parameters.get("priority", body.get("priority")))
        parameters = without_nulls(request.parameters)
        for name in fields.keys() & parameters.keys() & inputs.keys():
            if fields[name] != parameters[name]:
                raise Problem(400, f"{name}: it is given twice, as a field and as a parameter")
        nulls = {name: None for name in body | request.parameters if name in inputs and inputs[name].required}
        given = nulls | parameters | fields
        values = {name: each for name, each in given.items() if name in inputs or name not in _OWN_FIELDS}
        if "text_input" not in inputs:
            others = [name for name, each in inputs.items() if each.required and name not in values]
            if "text_input" not in values:
                raise Problem(400, "text_input: it is required")
            if "prompt" not in inputs and len(others) != 1:
                raise Problem(400, f"text_input: {served.name} has no one input for it among {', '.join(inputs)}")
            if "prompt" in inputs and values.get("prompt") is not None:
                raise Problem(400, "prompt: it is given twice, because text_input goes to it")
            values["prompt" if "prompt" in inputs else others[0]] = values.pop("text_input")
        return served, _head(served, request.id), *await context.compute(_arguments, served, values)


async def _start_inference(
    served: ServedGraph, context: RequestContext, request: _Request, binary: memoryview
) -> tuple[_Request, Awaitable[Any]]:
    """Gives the request without its inputs, so that they are in memory once while it waits."""
    parts: list[Any] = [request, *request.inputs, *request.outputs]
    for part in parts:
        _refuse_unsupported(part.parameters or {})
    _set_deadline(context, request.parameters)
    served.admit_at_priority(context, request.parameters.get("priority"))
    values = await _read_inputs(served, request, binary)
    for name in (without_nulls(request.parameters).keys() & served.keywords).difference(_OWN_PARAMETERS):
        if name in values:
            raise Problem(400, f"{name}: it is given twice, as a tensor and as a parameter")
        values[name] = request.parameters[name]
    request.inputs = []
    return request, _start(served, context, *await context.compute(_arguments, served, values))


def _start(served: ServedGraph, context: RequestContext, args: Any, kwargs: Any) -> Awaitable[Any]:
    """Start a request, which gives the result, or the list of a stream's items."""
    if served.dag.plan.streams:
        return _gather(served.stream(context, args, kwargs), context)
    return served.execute(context, args, kwargs)


async def _gather(stream: Items, context: RequestContext) -> list[Any]:
    items, buffered = [], BufferedItems(context)
    async with contextlib.aclosing(stream):
        async for item in stream:
            buffered.add(item)
            items.append(as_dict(item))
    return items


async def _events(items: Items, head: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
    async with contextlib.aclosing(items):
        async for item in items:
            yield _text_fields(item) | head


def _inputs(served: ServedGraph) -> dict[str, Any]:
    """Return the graph's inputs by their names as tensors."""
    return {each.keyword or f"input_{each.position}": each for each in served.dag.plan.inputs}


def _declared_outputs(served: ServedGraph) -> dict[str, dict[str, Any]]:
    """The keys of a plain dict are known only once there is a result."""
    result = served.result_schema()
    named = result.get("properties", {} if result.get("type") in ("object", None) else {_OUTPUT: result})
    as_output = (lambda each: {"type": "array", "items": each}) if served.dag.plan.streams else dict
    return {name: tensors.describe(name, as_output(schema)) for name, schema in named.items()}


def _head(served: ServedGraph, request_id: str | None) -> dict[str, Any]:
    return {"model_name": served.name, "model_version": _VERSION} | ({} if request_id is None else {"id": request_id})


def _refuse_unsupported(parameters: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if parameters.get(name):
            raise Problem(400, f"parameters.{name}: it is not supported")


def _set_deadline(context: RequestContext, parameters: dict[str, Any]) -> None:
    if microseconds := parameters.get("timeout"):
        if type(microseconds) is not int or not 0 < microseconds < 2**63:
            raise Problem(400, "parameters.timeout: it must be a whole number of microseconds")
        context.shorten_deadline(microseconds / 1e6)


async def _split(context: RequestContext, body: bytes) -> tuple[_Request, memoryview]:
    length = context.headers.get(_HEADER_LENGTH, b"%d" % len(body))
    if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
        raise Problem(
            400, f"Inference-Header-Content-Length: it must be a number of bytes, up to the body's {len(body)}"
        )
    head = await json_object(context, body[: int(length)])
    return converted(without_nulls(head), _Request), memoryview(body)[int(length) :]


async def _read_inputs(served: ServedGraph, request: _Request, binary: memoryview) -> dict[str, Any]:
    inputs, values, decoder = _inputs(served), {}, served.tracker.decoder
    for given in request.inputs:
        name = "input_0" if served.dag.plan.inputs.bare and given.name not in inputs else given.name
        if name not in inputs or name in values:
            problem = "it is given twice" if name in values else f"it is not an input; these are: {', '.join(inputs)}"
            raise Problem(400, f"{given.name[:200]}: {problem}")
        own = None
        if (size := (given.parameters or {}).get("binary_data_size")) is not None:
            if type(size) is not int or not 0 <= size <= len(binary):
                raise Problem(400, f"{name}: its binary_data_size must be within the {len(binary)} bytes that are left")
            own, binary = binary[:size], binary[size:]
        schema = served.arguments.schemas[inputs[name].name]
        values[name] = await to_argument(name, await read_input(given, own, decoder), schema, decoder)
    if binary:
        raise Problem(400, f"inputs: {len(binary)} bytes of binary data belong to none of them")
    return values


def _arguments(served: ServedGraph, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    inputs = _inputs(served)
    if missing := [name for name, each in inputs.items() if each.required and name not in values]:
        raise Problem(400, f"{missing[0]}: it is required")
    args = [values.pop(name, each.default) for name, each in inputs.items() if each.keyword is None]
    return served.arguments.checked(args, values)


async def _stacked(items: list[Any]) -> Any:
    """Dicts become one dict, with a list of the values that each key had."""
    columns: dict[Any, list[Any]] = {}
    async for some in in_slices(items, weight=16):
        for item in some:
            if not isinstance(item, dict):
                return items
            for key, value in item.items():
                columns.setdefault(key, []).append(value)
    return columns if items else items


def _named(result: Any) -> dict[str, Any]:
    """A skipped output is left out."""
    named = fields if isinstance(fields := as_dict(result), dict) else {_OUTPUT: result}
    return {str(name): value for name, value in named.items() if value is not None}


def _text_fields(value: Any) -> dict[str, Any]:
    value = as_dict(value)
    return value if isinstance(value, dict) else {"text_output": value}


async def _joined(items: list[Any]) -> dict[str, Any]:
    """Items that are not all text are given as they are."""
    merged: dict[str, Any] = {}
    texts = []
    async for some in in_slices(items, weight=16):
        for fields in (_text_fields(each) for each in some):
            if not isinstance(text := fields.get("text_output"), str | None):
                return {"text_output": items}
            texts.append(text or "")
            merge_fields(merged, fields)
    return merged | {"text_output": "".join(texts)}


async def _reply(
    context: RequestContext, head: dict[str, Any], request: _Request, named: dict[str, Any], declared: dict[str, Any]
) -> Response:
    outputs: list[dict[str, Any]] = []
    binaries: list[bytes] = []
    for wanted in request.outputs or [_Output(name) for name in named]:
        if wanted.name not in named:
            raise Problem(400, f"outputs: there is none named {wanted.name[:200]!r}; these are: {', '.join(named)}")
        if request.outputs and any(each["name"] == wanted.name for each in outputs):
            raise Problem(400, f"outputs: {wanted.name!r} is asked for twice")
        tensor = await from_result(named[wanted.name], declared.get(wanted.name, {}).get("datatype"))
        output = {"name": wanted.name, "datatype": tensor.datatype, "shape": tensor.array.shape}
        if (wanted.parameters or {}).get("binary_data", request.parameters.get("binary_data_output")):
            parts = await tensor.binary()
            binaries += parts or [b""]
            outputs.append(output | {"parameters": {"binary_data_size": sum(map(len, parts))}})
        else:
            outputs.append(output | {"data": await tensor.json(wanted.name)})
    reply = await result_reply(context, head | {"outputs": outputs})
    if not binaries:
        return reply
    header = reply.body
    reply = Reply(200, formats.RAW, b"".join([header, *binaries]))
    reply.raw_headers.append((_HEADER_LENGTH, b"%d" % len(header)))
    return reply
