"""Defines the formats of bodies and replies, and chooses among them by a request's headers."""

import codecs
import contextlib
import functools
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from aiodag.client import wire
from aiodag_server.http.problems import Headers, Problem

JSON = "application/json"
MSGPACK = wire.MEDIA_TYPE
RAW = "application/octet-stream"
EVENTS = "text/event-stream"
LINES = "application/jsonl"
FORM = "multipart/form-data"
PNG = "image/png"
BOM = codecs.BOM_UTF8
NO_SNIFFING = (b"x-content-type-options", b"nosniff")
"""A browser must not take a file that holds a user's text for a page."""

_ALIASES = {
    "application/x-msgpack": MSGPACK,
    "application/vnd.msgpack": MSGPACK,
    "application/x-ndjson": LINES,
    "text/json": JSON,
}
# What curl, urllib and fetch send when they are not told a type.
_UNLABELLED = ("", "application/x-www-form-urlencoded", "text/plain")
_STRUCTURED = (JSON, MSGPACK, RAW, EVENTS, LINES)
_FILE_TYPE = re.compile(r"(image|audio|video)/(?!.*(svg|xml))[a-z0-9][a-z0-9.+-]{0,126}|application/pdf")
"""SVG and other XML can hold scripts, which a browser would run as the server's own."""
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_OBJECT_START = re.compile(rb"""'?\{\s*\\?["']?\w+\\?["']?\s*:""")
"""A shell may have added or removed quotes."""
_OTHER_JSON = re.compile(rb"""\A[{["]|\Anull\Z|\{\s*"\w+"\s*:""")

encode_json = msgspec.json.Encoder(enc_hook=wire.simplify).encode


def _media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return _ALIASES.get(name, name)


@functools.lru_cache(256)
def body_format(content_type: bytes) -> str:
    name = _media_type(content_type.decode("latin-1"))
    if name == JSON or name in _UNLABELLED or name.endswith("+json"):
        return JSON
    return name if name in (MSGPACK, FORM) else RAW


def is_unlabelled(content_type: bytes) -> bool:
    return _media_type(content_type.decode("latin-1")) in _UNLABELLED


def looks_like_a_file(start: bytes, keywords: Container[str]) -> bool:
    """Say no if the body could be arguments, however badly written. Those must never reach a graph as its file."""
    text = start[:4096].replace(b"\0", b"").lstrip(BOM + codecs.BOM_UTF16).strip()
    name, equals, _ = text.partition(b"=")
    if _OBJECT_START.match(text) or (equals and name.decode("latin-1") in keywords):
        return False
    return bool(_CONTROL_BYTE.search(start, 0, 4096) or (start.strip() and not _OTHER_JSON.search(text)))


def _qualities(accept: bytes) -> dict[str, float]:
    qualities: dict[str, float] = {}
    for entry in accept.decode("latin-1").split(","):
        with contextlib.suppress(ValueError):
            quality = re.search(r";\s*q\s*=([^;]*)", entry, re.IGNORECASE)
            qualities.setdefault(_media_type(entry), float(quality[1]) if quality else 1.0)
    return qualities


@functools.lru_cache(256)
def accepted_file(accept: bytes) -> tuple[str | None, bool]:
    """Return the one type of file that `accept` wants most, if there is one, and whether it names a format instead."""
    qualities = _qualities(accept)
    files = [name for name, each in qualities.items() if each > 0 and _FILE_TYPE.fullmatch(name)]
    names_a_format = any(qualities.get(name, 0.0) > 0 for name in _STRUCTURED)
    if len(files) != 1:
        return None, names_a_format
    wanted = qualities.pop(files[0])
    # A wildcard loses a tie. A browser's page request, which also names HTML, wants no particular file.
    is_first = all(each <= wanted if name.endswith("*") else each < wanted for name, each in qualities.items())
    return files[0] if is_first else None, names_a_format


def admits_png(accept: bytes) -> bool:
    return any(_qualities(accept).get(name, 0.0) > 0 for name in (PNG, "image/*", "*/*"))


@functools.lru_cache(256)
def reply_format(accept: bytes, content_type: bytes) -> str:
    """Return the format that `accept` wants most.

    If it names none, a MessagePack body is answered in MessagePack, and any other body in JSON.
    """
    usual = MSGPACK if _media_type(content_type.decode("latin-1")) == MSGPACK else JSON
    qualities = _qualities(accept)
    named = {name: each for name, each in qualities.items() if name in _STRUCTURED}
    # A wildcard stands for the usual format, and loses a tie with one that is named.
    named.setdefault(usual, qualities.get("application/*", qualities.get("*/*", 0.0)))
    best = max(named, key=named.__getitem__)
    return best if named[best] > 0 else usual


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


@dataclass(frozen=True)
class Framing:
    """A framing says how a stream is written."""

    headers: Headers
    item: Callable[[Any], bytes]
    end: bytes
    error: Callable[[Problem], bytes]
    aborts: bool
    """If this is true, a late failure also breaks the connection, because it could be taken for an item or the end."""
    item_format: str = JSON
    comment: bytes = b""
    """Every reader ignores these bytes, so they can be sent while the stream is silent."""


def _stream_headers(media_type: str) -> Headers:
    return [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


FRAMINGS = {
    EVENTS: Framing(
        _stream_headers(f"{EVENTS}; charset=utf-8"),
        lambda item: b"data: %b\n" % _json_line(item),
        b"event: end\ndata: null\n\n",
        lambda problem: b"event: error\ndata: %b\n" % _json_line(problem.body),
        aborts=False,
        comment=b": keep-alive\n\n",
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
        item_format=MSGPACK,
    ),
    RAW: Framing(_stream_headers(RAW), _raw, b"", lambda problem: b"", aborts=True, item_format=RAW),
}
FRAMINGS[JSON] = FRAMINGS[EVENTS]


def file_framing(media_type: str) -> Framing:
    """Return the framing of a stream whose items are the pieces of one file."""
    return replace(FRAMINGS[RAW], headers=[*_stream_headers(media_type), NO_SNIFFING])


def data_events(end: bytes, error: Callable[[Problem], Any]) -> Framing:
    """Return a framing of server-sent events that have no names. An error is sent as data too."""
    events = FRAMINGS[EVENTS]
    return replace(events, end=end, error=lambda problem: events.item(error(problem)))
