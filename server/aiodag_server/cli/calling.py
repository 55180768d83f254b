"""`aiodag call` turns words on a command line into a request, and prints its result."""

import asyncio
import sys
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from aiodag.client import Client
from aiodag_server.errors import UsageError
from aiodag_server.http.arguments import json_or_text
from aiodag_server.http.payloads.formats import encode_json


def run_call(url: str, name: str, words: list[str], api_key: str | None) -> None:
    asyncio.run(_call(*server_and_graph(url, name), words, api_key))


def server_and_graph(url: str, name: str) -> tuple[str, str]:
    if "/graphs/" in name:
        url, _, name = name.rpartition("/graphs/")
    return url.rstrip("/") if "://" in url else f"http://{url}", name


async def _call(url: str, name: str, words: list[str], api_key: str | None) -> None:
    try:
        client = Client(url, api_key)
    except ValueError as error:
        raise UsageError(error) from None
    graph = await _describe(url, name, api_key)
    args, kwargs = _arguments(graph, words)
    line_is_open = False
    try:
        async with client:
            async for item in client.stream(name, *args, **kwargs):
                line_is_open = graph["streams"] and isinstance(item, str)
                sys.stdout.buffer.write(item.encode() if line_is_open else encode_json(item) + b"\n")
                sys.stdout.flush()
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
    args, kwargs = [], {}
    for word in words:
        keyword, equals, text = word.partition("=")
        if equals and keyword.isidentifier():
            kwargs[keyword] = _value(text, schema.get("properties", {}).get(keyword, {}))
        elif word.lstrip().startswith(("{", "[", '"')):
            try:
                args.append(msgspec.json.decode(word))
            except msgspec.DecodeError as error:
                raise UsageError(f"cannot read {word!r}: {error}") from None
        else:
            positions = schema.get("prefixItems") or [*schema.get("properties", {}).values()]
            args.append(_value(word, schema if graph["bare"] else next(iter(positions[len(args) :]), {})))
    if len(words) == 1 and args and not graph["bare"] and isinstance(args[0], dict | list):
        return ([], args[0]) if isinstance(args[0], dict) else (args[0], {})
    return args, kwargs


def _value(text: str, schema: dict[str, Any]) -> Any:
    kinds = {each.get("type") for each in schema.get("anyOf", [schema])}
    value = json_or_text(text)
    fits = {list: "array", dict: "object", type(None): "null", bool: "boolean", int: "integer", float: "number"}
    return text if "string" in kinds and fits.get(type(value)) not in kinds else value
