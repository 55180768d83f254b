"""Reads a reply to its end, says when each item of a stream arrives, and raises Failure if it was no success."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import httpx2
import msgpack
import msgspec

_LINES_TYPES = ("application/jsonl", "application/x-ndjson", "application/jsonlines", "application/x-jsonlines")
_LARGEST_ITEM = 64 * 2**20
_QUOTED_BYTES = 4096
_USAGE_KEYS = {"finish_reason", "prompt_tokens", "completion_tokens"}
_LONGEST_USAGE = 200
# EventSource wants a request to name in its errors.
_PLACEHOLDER_REQUEST = httpx2.Request("GET", "/")


class Failure(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        self.kind, self.detail = kind, detail


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    text: str | msgspec.UnsetType | None = msgspec.UNSET


class _Chunk(msgspec.Struct):
    """These fields tell an error, or OpenAI's bookkeeping, from an item."""

    error: Any = None
    object: Any = None
    usage: Any = None
    choices: list[_Choice] | None = None

    def is_bookkeeping(self) -> bool:
        if not self.choices:
            return self.choices is not None and (self.usage is not None or self.object is not None)
        return all(_is_empty(choice) for choice in self.choices)


def _is_empty(choice: _Choice) -> bool:
    if choice.delta is not None:
        return not any(value for name, value in choice.delta.items() if name != "role")
    return choice.text in ("", None)


def _is_usage(item: Any) -> bool:
    """A language model's graph yields these around its text, and the first comes before the model has run."""
    return type(item) is dict and bool(item) and item.keys() <= _USAGE_KEYS


def _is_usage_json(data: str | bytes) -> bool:
    try:
        return len(data) <= _LONGEST_USAGE and data[:1] in ("{", b"{") and _is_usage(msgspec.json.decode(data))
    except (ValueError, msgspec.DecodeError):
        return False


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_PLAIN_ITEM = _Chunk()


def _inspect(data: str | bytes) -> _Chunk:
    try:
        return _decode_chunk(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return _PLAIN_ITEM


async def read_reply(response: aiohttp.ClientResponse, on_item: Callable[[], None], needs_end_marker: bool) -> None:
    if not 200 <= response.status < 300:
        raise Failure(f"http_{response.status}", await _quote(response))
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if media_type == "text/event-stream":
        await _read_events(response, on_item, needs_end_marker)
    elif media_type in _LINES_TYPES:
        await _read_lines(response, on_item)
    elif "aiodag-stream" in response.headers:
        await _read_messages(response, on_item)
    else:
        while await response.content.readany():
            pass


async def _quote(response: aiohttp.ClientResponse) -> str:
    """Gives the start of an error's body. All of it is read, or every refusal would cost a new connection."""
    start = b""
    with contextlib.suppress(aiohttp.ClientError):
        while chunk := await response.content.readany():
            start = (start + chunk)[:_QUOTED_BYTES]
    return start.decode(errors="replace") or response.reason or ""


class _Body(httpx2.AsyncByteStream):
    """Lends aiohttp's bytes to httpx2's event parser: aiohttp has no parser, and httpx2 is too slow a client."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._content.iter_any()


async def _read_events(response: aiohttp.ClientResponse, on_item: Callable[[], None], needs_end_marker: bool) -> None:
    lent = httpx2.Response(
        200, headers={"content-type": "text/event-stream"}, stream=_Body(response), request=_PLACEHOLDER_REQUEST
    )
    ended, error = False, None
    try:
        async for event in httpx2.EventSource(lent, max_event_size=_LARGEST_ITEM):
            if event.event == "error":
                raise Failure("stream_error", event.data)
            if event.event == "end":
                # A graph names its errors, so data with an `error` field was one of its items.
                ended, error = True, None
            elif event.data == "[DONE]":
                ended = True
            elif event.data and event.event != "ping":
                chunk = _inspect(event.data)
                if chunk.error:
                    error = event.data
                if not (chunk.is_bookkeeping() or _is_usage_json(event.data)):
                    on_item()
    except httpx2.SSEError as too_large:
        raise Failure("bad_reply", str(too_large)) from None
    except aiohttp.ClientError:
        if error is None:
            raise
    if error is not None:
        raise Failure("stream_error", error)
    if needs_end_marker and not ended:
        raise Failure("cut_short", "no `event: end` or `data: [DONE]`; if this server sends none, use --no-end-marker")


async def _read_lines(response: aiohttp.ClientResponse, on_item: Callable[[], None]) -> None:
    last, pending = b"", bytearray()
    try:
        async for chunk in response.content.iter_any():
            pending += chunk
            if b"\n" in chunk:
                *lines, pending = pending.split(b"\n")
                for line in filter(bytearray.strip, lines):
                    last = bytes(line)
                    if not _is_usage_json(last):
                        on_item()
            if len(pending) > _LARGEST_ITEM:
                raise Failure("bad_reply", f"a line is longer than {_LARGEST_ITEM} bytes")
    except aiohttp.ClientError:
        if not _inspect(last).error:
            raise
    if pending.strip():
        last = bytes(pending)
        try:
            msgspec.json.decode(last, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            raise Failure("cut_short", "the stream ended in the middle of a line") from None
        if not _is_usage_json(last):
            on_item()
    if _inspect(last).error:
        raise Failure("stream_error", last.decode(errors="replace"))


async def _read_messages(response: aiohttp.ClientResponse, on_item: Callable[[], None]) -> None:
    unpacker = msgpack.Unpacker(max_buffer_size=_LARGEST_ITEM, strict_map_key=False, use_list=False)
    ended = False
    try:
        async for chunk in response.content.iter_any():
            unpacker.feed(chunk)
            for message in unpacker:
                if "error" in message:
                    raise Failure("stream_error", str(message["error"]))
                ended = "end" in message
                if not (ended or _is_usage(message.get("item"))):
                    on_item()
    except (ValueError, TypeError, AttributeError, msgpack.UnpackException) as error:
        raise Failure("bad_reply", f"unreadable MessagePack: {error!r}") from None
    if not ended:
        raise Failure("cut_short", "the stream has no `end` message")
