"""Turns a WebSocket's messages into the arguments of a graph, and into the items of its live input."""

from typing import Any

from aiodag.client import wire
from aiodag_server.http import fields
from aiodag_server.http.arguments import Arguments
from aiodag_server.http.context import RequestContext
from aiodag_server.http.payloads import formats
from aiodag_server.http.problems import Problem

_NO_LIVE_INPUT = "none. In a graph, wrap the input in aiodag.streamed. In a flow, annotate it AsyncIterator[...]"


def is_from_python_client(context: RequestContext) -> bool:
    """Its messages are MessagePack, and its first is `[args, kwargs, key]`, where the key is that of the live input."""
    return wire.ARGUMENTS_HEADER.encode() in context.headers


def read_first(arguments: Arguments, context: RequestContext, data: str | bytes, items: Any) -> tuple[Any, Any, Any]:
    """Return the checked arguments, and the live input that the message leaves out. `items` takes its place."""
    is_binary = is_from_python_client(context)
    if isinstance(data, bytes) != is_binary:
        raise Problem(400, "the first message must be text: a JSON object of the other inputs, even if that is {}")
    value = _decode(arguments, data)
    # A browser cannot set a header, so the console names it as a subprotocol.
    is_split = is_binary or wire.ARGUMENTS_HEADER in context.scope["subprotocols"]
    args, kwargs, missing = (_from_triple if is_split else _from_body)(arguments, value)
    if len(missing) > 1:
        names = " and ".join(each.name for each in missing)
        raise Problem(422, f"a WebSocket feeds one live input, so give all but one of {names} as lists")
    if missing:
        return *arguments.around_live(context, (args, kwargs), missing[0], items, is_binary), missing[0]
    arguments.add_query(context, kwargs)
    return *arguments.checked(args, kwargs), None


def read_item(arguments: Arguments, live: Any, data: str | bytes, number: int, is_from_python_client: bool) -> Any:
    field, schema = f"{live.name}, item {number}", arguments.item_schema(live)
    is_raw = isinstance(data, bytes) and not is_from_python_client
    if is_raw and not (fields.takes_bytes(schema) or fields.is_untyped(schema)):
        raise Problem(422, f"{field}: this input takes JSON in text messages, and this one is binary")
    if isinstance(data, str) and schema.get("contentEncoding"):
        raise Problem(422, f"{field}: this input takes bytes in binary messages, and this one is text")
    try:
        value = data if is_raw else _decode(arguments, data)
    except Problem as problem:
        raise Problem(problem.status, f"{field}: {str(problem).replace('the body', 'the message')}") from None
    return arguments.checked_item(live, value, field, is_from_python_client)


def _decode(arguments: Arguments, data: str | bytes) -> Any:
    if isinstance(data, bytes):
        return arguments.decoder.decode(data, formats.MSGPACK)
    return arguments.decoder.decode(data.encode(), formats.JSON)


def _from_triple(arguments: Arguments, value: Any) -> tuple[list[Any], dict[str, Any], list[Any]]:
    if type(value) is not list or list(map(type, value)) not in ([list, dict, int], [list, dict, str]):
        raise Problem(400, f"with the {wire.ARGUMENTS_HEADER} header, the first message must be [args, kwargs, key]")
    args, kwargs, key = value
    if not (missing := [each for each in arguments.live if key in (each.position, each.keyword)]):
        names = ", ".join(each.name for each in arguments.live) or _NO_LIVE_INPUT
        raise Problem(422, f"argument {key!r} is an iterator, but these are the live inputs: {names}")
    return args, kwargs, missing


def _from_body(arguments: Arguments, value: Any) -> tuple[list[Any], dict[str, Any], list[Any]]:
    if arguments.inputs.bare and not arguments.live:
        value = [value]
    if type(value) not in (dict, list):
        raise Problem(422, f"the first message must be an object of the other inputs: ({arguments.inputs})")
    args, kwargs = ([], value) if type(value) is dict else (value, {})
    has_all_positions = len(args) >= len(arguments.positional)
    unnamed = [each for each in arguments.live if each.keyword not in kwargs]
    return args, kwargs, [each for each in unnamed if each.position is None or not has_all_positions]
