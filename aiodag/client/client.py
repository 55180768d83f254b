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
from aiodag.client.retrying import backoff, may_have_run, pause_after
from aiodag.client.sockets import LiveArgument, encode, is_live
from aiodag.scheduling import priority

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
_HANDSHAKE_DETAILS = {401: "the API key is missing or wrong", 404: "there is no graph named {name!r}"}
"""aiohttp does not give the body of a refused handshake."""
_CLOSE_SECONDS = 0.2
_IDLE_SECONDS = 4
"""Less than plain uvicorn keeps an idle connection, so that no request is sent into one that is being closed."""


class Client:
    """Calls the graphs of an aiodag server. Use it with `async with`.

    It sends and receives bytes, images, arrays and tensors, and imports neither Ray nor torch. Set a deadline with
    `asyncio.timeout`. Cancelling a call cancels it on the server. Each call is sent with the current `aiodag.priority`.

    A request that the server refused before it ran is sent again. That is a 429 or a 503 without `x-should-retry:
    false`. The pause is a backoff that doubles from 0.05 to 1.6 s, or lasts until `Retry-After` if that is later. That
    header may hold seconds or a date. Up to half as much again is added at random. If the pause would end past the
    budget, the error is raised at once.

    A failure raises the error that matches its status:

    - 400, 413, 415 and 422 raise `InvalidInputError`.
    - 401 raises `PermissionError`, and 404 raises `GraphError`.
    - 429 raises `OverloadedError`, and 503 raises `ClosedError`.
    - 500 raises `NodeError`, and 502 raises `ActorDiedError`.
    - 408 and 504 raise `TimeoutError`.
    - A server that cannot be reached raises `ConnectionError`. A reply that is cut short raises `ClosedError`.

    Args:
        url: This is the server's address, with any path prefix.
        api_key: It is sent as a bearer token.
        retry_budget: A refused request is sent again for this many seconds from the call. 0 turns that off.
        ssl: This is an `ssl.SSLContext` that trusts the server's certificate, or False to check nothing.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        retry_budget: float = 5.0,
        ssl: SSLContext | bool = True,
    ) -> None:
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
        """Closes its connections."""
        self._closed = True
        if session := self._session:
            self._session = None
            await session.close()

    async def execute(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Gives the graph's result or, for a stream, the list of its items.

        Args:
            name: This is the graph's name.
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.
        """
        body, live = _encode(args, kwargs)
        if live is not None:
            items = [item async for item in self._over_socket(name, body, live, self._headers_now())]
            return items if live.streams else items[0]
        async with self._post(name, body, self._headers_now()) as response:
            if wire.STREAM_HEADER in response.headers:
                return [item async for item in _items(response)]
            return wire.decode(await response.read())

    def stream(self, name: str, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """Yields the graph's items. The request is sent at the first read, and leaving early cancels it.

        One argument may be an iterator or an async iterable. It feeds a live input, over a WebSocket.

        Args:
            name: This is the graph's name.
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.
        """
        (body, live), headers = _encode(args, kwargs), self._headers_now()
        return self._stream(name, body, headers) if live is None else self._over_socket(name, body, live, headers)

    def _headers_now(self) -> dict[str, str]:
        return self._headers | {wire.PRIORITY_HEADER: f"{given:d}"} if (given := priority.get()) else self._headers

    async def _stream(self, name: str, body: bytes, headers: dict[str, str]) -> AsyncGenerator[Any, None]:
        async with self._post(name, body, headers) as response:
            if wire.STREAM_HEADER not in response.headers:
                yield wire.decode(await response.read())
                return
            async with contextlib.aclosing(_items(response)) as items:
                async for item in items:
                    yield item

    async def _over_socket(
        self, name: str, first: bytes, live: LiveArgument, headers: dict[str, str]
    ) -> AsyncGenerator[Any, None]:
        try:
            async with self._open_socket(name, first, live, headers) as socket:
                live.start(socket)
                while "item" in (entry := await _next_entry(socket, live)):
                    yield entry["item"]
                if "error" in entry:
                    raise _error(entry["error"]["status"], entry["error"], entry["started"])
        finally:
            await live.close()

    @contextlib.asynccontextmanager
    async def _open_socket(
        self, name: str, first: bytes, live: LiveArgument, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse[Any]]:
        """Gives a socket whose request the server has accepted."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + self._retry_budget
        for attempt in itertools.count():
            try:
                connect = self._open_session().ws_connect
                socket = await connect(self._url_of(name), headers=headers, max_msg_size=0)
            except aiohttp.WSServerHandshakeError as error:
                detail = _HANDSHAKE_DETAILS.get(error.status, "the server did not open a WebSocket for {name!r}")
                entry = {"error": {"status": error.status, "detail": detail.format(name=name)}, "started": False}
            except aiohttp.ClientError as error:
                raise ConnectionError(f"cannot reach {self._url}: {getattr(error, 'os_error', error)}") from None
            else:
                try:
                    with contextlib.suppress(OSError, aiohttp.ClientError):  # It may have refused already.
                        await socket.send_bytes(first)
                    if "accepted" in (entry := await _next_entry(socket, live)):
                        live.streams = entry["streams"]
                        yield socket
                        return
                finally:
                    await _close_soon(socket)
            problem: Any = entry["error"]
            if problem["status"] not in (429, 503) or loop.time() + (pause := backoff(attempt)) > give_up_at:
                raise _error(problem["status"], problem, bool(entry["started"]))
            await asyncio.sleep(pause)

    def _url_of(self, name: str) -> str:
        return f"{self._url}/graphs/{quote(name, safe='')}"

    @contextlib.asynccontextmanager
    async def _post(self, name: str, body: bytes, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._url_of(name)
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + self._retry_budget
        try:
            for attempt in itertools.count():
                # As a payload, because aiohttp warns about large plain bytes.
                data = aiohttp.BytesIOPayload(io.BytesIO(body)) if len(body) > 2**20 else body
                async with self._open_session().post(url, data=data, headers=headers) as response:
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


def _encode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, LiveArgument | None]:
    """Gives a body. If an argument is live, it gives a WebSocket's first message instead, and that argument."""
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    live = [LiveArgument(key, each) for key, each in given if is_live(each)]
    if not live:
        return encode((args, kwargs), "the arguments"), None
    if len(live) > 1:
        raise errors.InvalidInputError("a request can have one iterator among its arguments: pass the others as lists")
    key = live[0].key
    others = [each for at, each in enumerate(args) if at != key], {k: v for k, v in kwargs.items() if k != key}
    return encode((*others, key), "the arguments"), live[0]


async def _next_entry(socket: aiohttp.ClientWebSocketResponse[Any], live: LiveArgument) -> Any:
    message = await socket.receive()
    if message.type is aiohttp.WSMsgType.BINARY:
        return wire.decode(message.data)
    raise live.error or _cut_short("the WebSocket was cut short")


async def _close_soon(socket: aiohttp.ClientWebSocketResponse[Any]) -> None:
    """A server that is slowing this client will not read the close for long, so the connection is then dropped."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CLOSE_SECONDS):
            await socket.close()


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
