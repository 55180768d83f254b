"""`aiodag call` turns words on a command line into a request, and prints its result."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import aiohttp
import msgspec

from aiodag import hosting
from aiodag.client import Client
from aiodag_server.errors import UsageError
from aiodag_server.http.fields import is_untyped, json_or_text, takes_bytes
from aiodag_server.http.payloads.formats import encode_json

_PIECE_BYTES = 32 << 10


def run_call(url: str, name: str, words: list[str], api_key: str | None, output: Path | None) -> None:
    with contextlib.ExitStack() as files:
        asyncio.run(_call(*server_and_graph(url, name), words, api_key, output, files))


def server_and_graph(url: str, name: str) -> tuple[str, str]:
    if "/graphs/" in name:
        url, _, name = name.rpartition("/graphs/")
    return url.rstrip("/") if "://" in url else f"http://{url}", name


async def _call(
    url: str, name: str, words: list[str], api_key: str | None, output: Path | None, files: contextlib.ExitStack
) -> None:
    try:
        client = Client(url, api_key)
    except ValueError as error:
        raise UsageError(error) from None
    graph = await _describe(url, name, api_key)
    args, kwargs = _arguments(graph, words)
    line_is_open, file = False, None
    try:
        async with client:
            async for item in client.stream(name, *args, **kwargs):
                is_text = graph["streams"] and isinstance(item, str)
                is_raw = output is not None and isinstance(item, bytes)
                file = file or files.enter_context(_opened(output or Path("-"), "wb"))
                file.write(item if is_raw else item.encode() if is_text else encode_json(item) + b"\n")
                file.flush()
                line_is_open = is_text and output is None
    finally:
        if line_is_open:
            print()


async def _describe(url: str, name: str, api_key: str | None) -> Any:
    headers = {} if api_key is None else {"authorization": f"Bearer {api_key.strip()}"}
    try:
        async with aiohttp.request("GET", f"{url}/graphs/{quote(name, safe='')}", headers=headers) as response:
            answer = await response.json()
    except aiohttp.ClientError as error:
        raise UsageError(f"no aiodag server answers at {url}: {error}") from None
    if response.status == 401:
        raise UsageError(f"the API key is {'wrong' if api_key else 'missing'}: set --api-key or AIODAG_API_KEY")
    if response.status != 200:
        raise UsageError(answer.get("detail", f"{url} answered with status {response.status}"))
    return answer


def _arguments(graph: Any, words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    schema = graph["input_schema"]
    properties = graph["query_schemas"] | schema.get("properties", {})
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for word in words:
        keyword, equals, text = word.partition("=")
        if equals and keyword.isidentifier():
            value = _value(text, properties.get(keyword, {}))
            is_further_file = keyword in kwargs and text.startswith("@") and not isinstance(value, str)
            kwargs[keyword] = _joined(keyword, kwargs[keyword], value) if is_further_file else value
        elif word.lstrip().startswith(("{", "[", '"')):
            try:
                args.append(msgspec.json.decode(word))
            except msgspec.DecodeError as error:
                raise UsageError(f"cannot read {word!r}: {error}") from None
        else:
            positions = schema.get("prefixItems") or [*schema.get("properties", {}).values()]
            args.append(_value(word, schema if graph["bare"] else next(iter(positions[len(args) :]), {})))
    if (
        len(words) == 1
        and args
        and not words[0].startswith("@")
        and not graph["bare"]
        and isinstance(args[0], dict | list)
    ):
        return ([], args[0]) if isinstance(args[0], dict) else (args[0], {})
    return args, kwargs


def _joined(keyword: str, earlier: Any, file: Any) -> Any:
    async def in_turn() -> AsyncIterator[bytes]:
        for pieces in (earlier, file):
            async for piece in pieces:
                yield piece

    if isinstance(earlier, list) and isinstance(file, list):
        return earlier + file
    if isinstance(earlier, AsyncIterator) and isinstance(file, AsyncIterator):
        return in_turn()
    raise UsageError(f"{keyword} is given twice")


def _opened(path: Path, mode: str) -> IO[bytes]:
    """A dash stands for the standard input or output."""
    try:
        return open(int(mode == "wb") if str(path) == "-" else path.expanduser(), mode, closefd=str(path) != "-")
    except OSError as error:
        raise UsageError(f"cannot {'write' if mode == 'wb' else 'read'} {path}: {error.strerror}") from None


async def _pieces(file: IO[bytes]) -> AsyncIterator[bytes]:
    """A pipe may block, so a thread that no exit waits for reads it."""
    read = functools.partial(os.read, file.fileno(), _PIECE_BYTES)
    with file:
        while piece := await asyncio.wrap_future(hosting.start_abandonable(read, "aiodag reading")):
            yield piece


def _file(path: Path, schema: dict[str, Any]) -> Any:
    """Gives None if the input takes no file, as one of text does not. A word such as @name is then sent as it is."""
    element: Any = next((each["items"] for each in schema.get("anyOf", [schema]) if each.get("items")), {})
    if schema.get("x-live") and "contentMediaType" not in element and (takes_bytes(element) or is_untyped(element)):
        return _pieces(_opened(path, "rb"))
    if not (takes_bytes(schema) or takes_bytes(element) or (is_untyped(schema) and os.path.isfile(path))):
        return None
    with _opened(path, "rb") as file:
        return [file.read()] if takes_bytes(element) and not takes_bytes(schema) else file.read()


def _value(text: str, schema: dict[str, Any]) -> Any:
    if text.startswith("@") and (content := _file(Path(text[1:]), schema)) is not None:
        return content
    if takes_bytes(schema) and "anyOf" not in schema and "." in text and os.path.isfile(text):
        raise UsageError(f"to send the file {text}, write @{text}")
    kinds = {each.get("type") for each in schema.get("anyOf", [schema])}
    value = json_or_text(text)
    fits = {list: "array", dict: "object", type(None): "null", bool: "boolean", int: "integer", float: "number"}
    return text if "string" in kinds and fits.get(type(value)) not in kinds else value
