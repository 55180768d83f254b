"""Calls served graphs as `dag.execute` and `dag.stream` call compiled ones."""

from __future__ import annotations

import asyncio
import contextlib
import io
import itertools
import re
from collections.abc import AsyncGenerator, AsyncIterator
from ssl import SSLContext
from typing import Any, Self
from urllib.parse import quote, urlsplit

import aiohttp
import msgpack
import msgspec

from aiodag import errors
from aiodag.client import wire
from aiodag.client.retrying import may_have_run, pause_after

_ERRORS: dict[int, type[Exception]] = {
    400: errors.InvalidInputError,
    401: PermissionError,
    404: errors.GraphError,
    408: TimeoutError,
    413: errors.InvalidInputError,
    415: errors.InvalidInputError,
    422: errors.InvalidInputError,
    429: errors.OverloadedError,
    500: errors.NodeError,
    502: errors.ActorDiedError,
    503: errors.ClosedError,
    504: TimeoutError,
}
_IDLE_SECONDS = 4
"""Less than plain uvicorn keeps an idle connection, so that no request is sent into one that is being closed."""


class Client:
    """Use it with `async with`. Deadlines are `asyncio.timeout`; cancelling a call cancels it on the server."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        retry_budget: float = 5.0,
        ssl: SSLContext | bool = True,
    ) -> None:
        """A request that is refused before it runs is sent again for up to `retry_budget` seconds.

        `ssl` is a context that trusts the server's certificate, or False to check nothing.
        """
        if not retry_budget >= 0:
            raise ValueError(f"retry_budget must be a number of seconds from 0, not {retry_budget}")
        if api_key is not None and not re.fullmatch(r"[ -~]*", api_key.strip()):
            raise ValueError("the API key must be one line of printable ASCII")
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError(f"the server's URL must start with http:// or https://, but it is {url!r}")
        self._url = url.rstrip("/")
        self._headers = {"content-type": wire.MEDIA_TYPE, "accept": wire.MEDIA_TYPE, wire.ARGUMENTS_HEADER: "split"}
        if api_key is not None:
            self._headers["authorization"] = f"Bearer {api_key.strip()}"
        self._retry_budget = retry_budget
        self._ssl = ssl
        self._session: aiohttp.ClientSession | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        self._closed = False
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._closed = True
        if session := self._session:
            self._session = None
            await session.close()

    async def execute(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Gives the graph's result or, for a stream, the list of its items."""
        async with self._post(name, _encode(args, kwargs)) as response:
            if wire.STREAM_HEADER in response.headers:
                return [item async for item in _items(response)]
            return wire.decode(await response.read())

    def stream(self, name: str, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """Yields the graph's items. The request is sent at the first read, and leaving early cancels it."""
        return self._stream(name, _encode(args, kwargs))

    async def _stream(self, name: str, body: bytes) -> AsyncGenerator[Any, None]:
        async with self._post(name, body) as response:
            if wire.STREAM_HEADER not in response.headers:
                yield wire.decode(await response.read())
                return
            async with contextlib.aclosing(_items(response)) as items:
                async for item in items:
                    yield item

    @contextlib.asynccontextmanager
    async def _post(self, name: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._url}/graphs/{quote(name, safe='')}"
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + self._retry_budget
        try:
            for attempt in itertools.count():
                # As a payload, because aiohttp warns about large plain bytes.
                data = aiohttp.BytesIOPayload(io.BytesIO(body)) if len(body) > 2**20 else body
                async with self._open_session().post(url, data=data, headers=self._headers) as response:
                    if response.status == 200:
                        yield response
                        return
                    problem = await _problem(response)
                pause = pause_after(response, attempt)
                if pause is None or loop.time() + pause > give_up_at:
                    raise _error(response.status, problem, may_have_run(response))
                await asyncio.sleep(pause)
        except aiohttp.ClientConnectorError as error:
            raise ConnectionError(f"cannot reach {self._url}: {error.os_error}") from error
        except aiohttp.ClientError as error:
            # A response error's repr shows the request's headers, and so the key.
            cause = None if isinstance(error, aiohttp.ClientResponseError) else error
            raise _cut_short(f"the reply from {self._url} was cut short: {error}") from cause

    def _open_session(self) -> aiohttp.ClientSession:
        if self._closed:
            raise errors.ClosedError("the client is closed")
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._ssl)
            self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        return self._session


def _encode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    try:
        return wire.encode_arguments((args, kwargs))
    except (TypeError, ValueError, OverflowError) as error:
        raise errors.InvalidInputError(f"the arguments cannot be sent: {error}") from error


async def _items(response: aiohttp.ClientResponse) -> AsyncGenerator[Any, None]:
    # msgspec cannot decode a value that arrives in pieces.
    unpacker = msgpack.Unpacker(ext_hook=wire.decode_extension, strict_map_key=False, max_buffer_size=0, timestamp=3)
    ended = False
    async for data in response.content.iter_any():
        unpacker.feed(data)
        for entry in unpacker:
            if "item" in entry:
                yield entry["item"]
            elif "error" in entry:
                raise _error(entry["error"]["status"], entry["error"], started=True)
            else:
                ended = True
    if not ended:
        raise _cut_short("the stream was cut short")


async def _problem(response: aiohttp.ClientResponse) -> dict[str, Any]:
    body = await response.read()
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.DecodeError:  # It came from a proxy.
        return {"detail": body[:200].decode(errors="replace")}


def _error(status: int, problem: dict[str, Any], started: bool) -> Exception:
    error = _ERRORS.get(status, errors.AiodagError)(problem.get("detail") or f"HTTP {status}")
    error.add_note(f"the server answered with status {status}")
    if isinstance(error, errors.AiodagError):
        error.started = started
    return error


def _cut_short(message: str) -> errors.ClosedError:
    error = errors.ClosedError(message)
    error.started = True
    return error
