"""The formats of bodies and replies, and how the request's headers choose among them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from aiodag.client import wire
from aiodag_server.problems import Problem

Headers = list[tuple[bytes, bytes]]

JSON = "application/json"
MSGPACK = wire.MEDIA_TYPE
RAW = "application/octet-stream"
EVENTS = "text/event-stream"
LINES = "application/jsonl"

_ALIASES = {"application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK, "application/x-ndjson": LINES}
# What curl, urllib and fetch send when they are not told a type.
_UNLABELLED = ("", "application/x-www-form-urlencoded", "text/plain")

encode_json = msgspec.json.Encoder(enc_hook=wire.simplify).encode


def _media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return _ALIASES.get(name, name)


@functools.lru_cache(256)
def body_format(content_type: bytes) -> str:
    name = _media_type(content_type.decode("latin-1"))
    if name == JSON or name in _UNLABELLED or name.endswith("+json"):
        return JSON
    if name == RAW or name.startswith(("image/", "audio/")):
        return RAW
    if name == MSGPACK:
        return MSGPACK
    raise Problem(415, f"a body of type {name!r} cannot be read: send {JSON}, {MSGPACK} or {RAW}")


@functools.lru_cache(256)
def reply_format(accept: bytes, content_type: bytes) -> str:
    """The most wanted of the formats that `accept` names; else MessagePack for MessagePack, and JSON."""
    best, best_quality = (MSGPACK if _media_type(content_type.decode("latin-1")) == MSGPACK else JSON), 0.0
    for entry in accept.decode("latin-1").split(","):
        name = _media_type(entry)
        try:
            quality = float(entry.replace(" ", "").partition(";q=")[2] or 1)
        except ValueError:
            continue
        if name in (JSON, MSGPACK, RAW, EVENTS, LINES) and quality > best_quality:
            best, best_quality = name, quality
    return best


def _raw(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise Problem(406, f"{RAW} was asked for, but the result is {type(value).__name__}, not bytes")


def _json_line(value: Any) -> bytes:
    line = encode_json(value)
    if not line.isascii():
        # JSON allows these inside strings, and some readers split lines at them.
        for character in "\x85\u2028\u2029":
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line + b"\n"


VALUE_ENCODERS: dict[str, Callable[[Any], bytes]] = {JSON: encode_json, MSGPACK: wire.encode, RAW: _raw}


@dataclass(frozen=True)
class Framing:
    """How a stream is written."""

    headers: Headers
    item: Callable[[Any], bytes]
    end: bytes
    error: Callable[[Problem], bytes]
    aborts: bool
    """Whether a late failure must also break the connection, because it could be taken for an item or the end."""


def _stream_headers(media_type: str) -> Headers:
    return [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


FRAMINGS = {
    EVENTS: Framing(
        _stream_headers(f"{EVENTS}; charset=utf-8"),
        lambda item: b"data: %b\n" % _json_line(item),
        b"event: end\ndata: null\n\n",
        lambda problem: b"event: error\ndata: %b\n" % _json_line(problem.body),
        aborts=False,
    ),
    LINES: Framing(
        _stream_headers(LINES), _json_line, b"", lambda problem: _json_line({"error": problem.body}), aborts=True
    ),
    MSGPACK: Framing(
        [*_stream_headers(MSGPACK), (wire.STREAM_HEADER.encode(), b"true")],
        lambda item: wire.encode({"item": item}),
        wire.encode({"end": True}),
        lambda problem: wire.encode({"error": problem.body}),
        aborts=False,
    ),
    RAW: Framing(_stream_headers(RAW), _raw, b"", lambda problem: b"", aborts=True),
}
FRAMINGS[JSON] = FRAMINGS[EVENTS]


def data_events(end: bytes, error: Callable[[Problem], Any]) -> Framing:
    """Server-sent events with no names, in which an error is data too."""
    events = FRAMINGS[EVENTS]
    return Framing(events.headers, events.item, end, lambda problem: events.item(error(problem)), aborts=False)
