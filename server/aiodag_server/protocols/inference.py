"""The Open Inference Protocol v2, which KServe and Triton speak. Every graph is a model, of version 1."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from fastapi.routing import APIRoute

import aiodag
from aiodag_server import formats
from aiodag_server.access import PROBES
from aiodag_server.exchange import Exchange
from aiodag_server.problems import Problem
from aiodag_server.protocols import inference_tensors as tensors
from aiodag_server.protocols.base import Handler, converted, endpoint, json_object, status_of
from aiodag_server.replies import Reply, json_reply, stream_reply
from aiodag_server.service import ServedGraph, Service

_HEADER_LENGTH = b"inference-header-content-length"
_VERSION = "1"
_OUTPUT = "output"
"""The name of a result that is not a dict."""
_UNSUPPORTED = ("shared_memory_region", "classification", "sequence_id")


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[tensors.Input]
    id: str | None = None
    outputs: list[_Output] = msgspec.field(default_factory=list)
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)


class _TextRequest(msgspec.Struct):
    id: str | None = None
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)


def error_body(problem: Problem) -> dict[str, Any]:
    return {"error": problem.body["detail"]}


def error_reply(problem: Problem) -> Response:
    reply = json_reply(error_body(problem), status_of(problem))
    reply.raw_headers += problem.headers()
    return reply


_EVENTS = formats.data_events(end=b"", error=error_body)


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._outputs = {name: _declared_outputs(served) for name, served in service.graphs.items()}

    def add_routes(self, router: APIRouter) -> None:
        routes: list[tuple[str, str, Handler]] = [("GET", "/v2", self._server), ("GET", "/v2/health/live", self._live)]
        routes += [("GET", "/v2/health/ready", self._ready)]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [("GET", model, self._metadata), ("GET", f"{model}/ready", self._model_ready)]
            routes += [("POST", f"{model}/infer", self._infer), ("POST", f"{model}/generate", self._generate)]
            routes += [("POST", f"{model}/generate_stream", self._generate_stream)]
        guarded = self._service.guard.route_class(error_reply)
        for method, path, handle in routes:
            run = endpoint(handle, self._service.traffic, error_reply)
            kind = APIRoute if path in PROBES else guarded
            router.add_api_route(path, run, methods=[method], include_in_schema=False, route_class_override=kind)

    def _find(self, exchange: Exchange) -> ServedGraph:
        asked = exchange.scope["path_params"]
        served = self._service.find(asked["name"])
        if asked.get("version", _VERSION) != _VERSION:
            raise Problem(404, f"{served.name} has only version {_VERSION}")
        return served

    async def _server(self, exchange: Exchange) -> Response:
        extensions = ["binary_tensor_data", "generate"]
        return json_reply({"name": "aiodag", "version": version("aiodag-serve"), "extensions": extensions})

    async def _live(self, exchange: Exchange) -> Response:
        return json_reply({"live": True})

    async def _ready(self, exchange: Exchange) -> Response:
        self._service.check_ready()
        return json_reply({"ready": True})

    async def _model_ready(self, exchange: Exchange) -> Response:
        self._service.traffic.check_open()
        if not (served := self._find(exchange)).dag.stats().ready:
            raise Problem(503, f"not ready: {served.name}")
        return json_reply({"name": served.name, "ready": True})

    async def _metadata(self, exchange: Exchange) -> Response:
        served = self._find(exchange)
        inputs = [tensors.describe(name, served.arguments.schemas[each.name]) for name, each in _inputs(served).items()]
        outputs = list(self._outputs[served.name].values())
        return json_reply(
            {"name": served.name, "versions": [_VERSION], "platform": "aiodag", "inputs": inputs, "outputs": outputs}
        )

    async def _infer(self, exchange: Exchange) -> Response:
        served = self._find(exchange)
        served.admit(exchange)
        request, future = _start_inference(served, exchange, await exchange.read_body())
        with exchange:
            result = await future
        declared, is_stream = self._outputs[served.name], served.dag.plan.streams
        named = {name: [] for name in declared} if is_stream and declared and not result else _named(result, is_stream)
        return _reply(_head(served, request.id), request, named, declared)

    async def _generate(self, exchange: Exchange) -> Response:
        served, head, args, kwargs = await self._text_request(exchange)
        future = served.open_dag().execute(*args, **kwargs)
        del args, kwargs  # The request has its own copy.
        with exchange:
            result = await future
        if not served.dag.plan.streams:
            return json_reply(_text_fields(result) | head)
        if not all(isinstance(item, str | dict) for item in result):
            return json_reply(head | {"text_output": result})
        fields = [_text_fields(item) for item in result]
        text = "".join(str(each.get("text_output", "")) for each in fields)
        return json_reply({key: value for each in fields for key, value in each.items()} | {"text_output": text} | head)

    async def _generate_stream(self, exchange: Exchange) -> Response:
        served, head, args, kwargs = await self._text_request(exchange)
        events = _events(served.open_dag().stream(*args, **kwargs), head)
        del args, kwargs
        return await stream_reply(exchange, events, _EVENTS)

    async def _text_request(self, exchange: Exchange) -> tuple[ServedGraph, dict[str, Any], Any, Any]:
        served = self._find(exchange)
        served.admit(exchange)
        body = json_object(exchange, await exchange.read_body())
        request, inputs = converted(body, _TextRequest), _inputs(served)
        _set_deadline(exchange, request.parameters)
        given = {key: value for key, value in (request.parameters | body).items() if value is not None}
        values = {k: v for k, v in given.items() if k in inputs or k not in ("id", "parameters", "stream", "timeout")}
        if "text_input" not in inputs:
            others = [name for name, each in inputs.items() if each.required and name not in values]
            if "text_input" not in values:
                raise Problem(400, "text_input: it is required")
            if "prompt" not in inputs and len(others) != 1:
                raise Problem(400, f"text_input: {served.name} has no one input for it among {', '.join(inputs)}")
            values["prompt" if "prompt" in inputs else others[0]] = values.pop("text_input")
        return served, _head(served, request.id), *_arguments(served, values)


def _start_inference(served: ServedGraph, exchange: Exchange, body: bytes) -> tuple[_Request, asyncio.Future[Any]]:
    """Gives the request without its inputs, so that they are in memory once while it waits."""
    request, binary = _split(exchange, body)
    parts: list[Any] = [request, *request.inputs, *request.outputs]
    for part in parts:
        _refuse_unsupported(part.parameters or {})
    _set_deadline(exchange, request.parameters)
    args, kwargs = _arguments(served, _read_inputs(served, request, binary))
    request.inputs = []
    return request, served.open_dag().execute(*args, **kwargs)


async def _events(items: aiodag.Stream, head: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
    async with contextlib.aclosing(items):
        async for item in items:
            yield _text_fields(item) | head


def _inputs(served: ServedGraph) -> dict[str, Any]:
    """By their names as tensors."""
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


def _set_deadline(exchange: Exchange, parameters: dict[str, Any]) -> None:
    if microseconds := parameters.get("timeout"):
        if type(microseconds) is not int or not 0 < microseconds < 2**63:
            raise Problem(400, "parameters.timeout: it must be a whole number of microseconds")
        exchange.shorten_deadline(microseconds / 1e6)


def _split(exchange: Exchange, body: bytes) -> tuple[_Request, memoryview]:
    length = exchange.headers.get(_HEADER_LENGTH, b"%d" % len(body))
    if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
        raise Problem(
            400, f"Inference-Header-Content-Length: it must be a number of bytes, up to the body's {len(body)}"
        )
    return converted(json_object(exchange, body[: int(length)]), _Request), memoryview(body)[int(length) :]


def _read_inputs(served: ServedGraph, request: _Request, binary: memoryview) -> dict[str, Any]:
    inputs, values, decoder = _inputs(served), {}, served.traffic.decoder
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
        values[name] = tensors.to_argument(name, tensors.read_input(given, own, decoder), schema, decoder)
    if binary:
        raise Problem(400, f"inputs: {len(binary)} bytes of binary data belong to none of them")
    return values


def _arguments(served: ServedGraph, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    inputs = _inputs(served)
    if missing := [name for name, each in inputs.items() if each.required and name not in values]:
        raise Problem(400, f"{missing[0]}: it is required")
    args = [values.pop(name, each.default) for name, each in inputs.items() if each.keyword is None]
    return served.arguments.checked(args, values)


def _as_dict(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(value, "model_dump") else value


def _named(result: Any, is_stream: bool) -> dict[str, Any]:
    """A stream's items are stacked. A skipped output is left out."""
    result = _as_dict(result)
    if is_stream and (items := [_as_dict(item) for item in result]) and all(isinstance(item, dict) for item in items):
        keys = dict.fromkeys(key for item in items for key in item)
        result = {key: [item[key] for item in items if key in item] for key in keys}
    named = result if isinstance(result, dict) else {_OUTPUT: result}
    return {str(name): value for name, value in named.items() if value is not None}


def _text_fields(value: Any) -> dict[str, Any]:
    value = _as_dict(value)
    return value if isinstance(value, dict) else {"text_output": value}


def _reply(head: dict[str, Any], request: _Request, named: dict[str, Any], declared: dict[str, Any]) -> Response:
    outputs: list[dict[str, Any]] = []
    binaries = []
    for wanted in request.outputs or [_Output(name) for name in named]:
        if wanted.name not in named:
            raise Problem(400, f"outputs: there is none named {wanted.name[:200]!r}; these are: {', '.join(named)}")
        if any(each["name"] == wanted.name for each in outputs):
            raise Problem(400, f"outputs: {wanted.name!r} is asked for twice")
        tensor = tensors.from_result(named[wanted.name], declared.get(wanted.name, {}).get("datatype"))
        output = {"name": wanted.name, "datatype": tensor.datatype, "shape": tensor.array.shape}
        if (wanted.parameters or {}).get("binary_data", request.parameters.get("binary_data_output")):
            binaries.append(tensor.binary())
            outputs.append(output | {"parameters": {"binary_data_size": len(binaries[-1])}})
        else:
            outputs.append(output | {"data": tensor.json(wanted.name)})
    if not binaries:
        return json_reply(head | {"outputs": outputs})
    header = formats.encode_json(head | {"outputs": outputs})
    reply = Reply(200, formats.RAW, b"".join([header, *binaries]))
    reply.raw_headers.append((_HEADER_LENGTH, b"%d" % len(header)))
    return reply
