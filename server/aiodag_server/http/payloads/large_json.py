"""Decodes a large JSON text piece by piece, because one call of the decoder cannot be interrupted.

The text is cut at commas. Each piece is made a JSON text of its own: the arrays and objects that are open at its start
are opened again, and those that are open at its end are closed. A marker stands in each of them for what was cut off.
So msgspec still does all the parsing and checking, and the decoded pieces only have to be joined.
"""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from aiodag_server.http.offloading import pause

_PIECE_BYTES = 128 << 10
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ARRAY = ord("[")
_BEFORE, _AFTER = secrets.token_hex(16), secrets.token_hex(16)
"""These are the markers. They are random, so that no client can guess them."""


@dataclass(frozen=True)
class Piece:
    start: int
    end: int
    opened: bytes
    """These brackets are open at the piece's start."""
    left_open: bytes
    containers: int
    """This many arrays and objects begin in the piece."""


def cut(text: bytes, start: int, max_nesting: int) -> Iterator[Piece]:
    """Yield the pieces of a text. Raise RecursionError if it is certainly nested too deeply."""
    opened = b""
    while start < len(text):
        pause()
        end, brackets = _next_cut(text, start)
        left_open = _unmatched(opened + brackets, max_nesting)
        if b"]" in left_open or b"}" in left_open:
            raise msgspec.DecodeError(f"JSON is malformed: a bracket has no partner (between bytes {start} and {end})")
        if not left_open:  # The value has ended, so the decoder must see whatever follows.
            end = len(text)
        yield Piece(start, end, opened, left_open if end < len(text) else b"", sum(map(brackets.count, b"[{")))
        start, opened = end, left_open


def _unmatched(brackets: bytes, max_nesting: int) -> bytes:
    for _ in range(max_nesting + 1):  # Each round removes a level.
        if (fewer := brackets.replace(b"[]", b"").replace(b"{}", b"")) == brackets:
            if len(brackets) <= max_nesting or b"]" in brackets or b"}" in brackets:
                return brackets
            break
        brackets = fewer
        pause()
    raise RecursionError


def _next_cut(text: bytes, start: int) -> tuple[int, bytes]:
    """Return the position of a comma outside strings that ends the piece, and the brackets up to there."""
    brackets, is_in_string = [], False
    at = start
    while at < len(text):
        # With escapes blanked out, every quote begins or ends a string.
        window = text[at : at + _PIECE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if window.endswith(b"\\") and at + len(window) < len(text):
            window = window[:-1]  # What it escapes is in the next window.
        parts = window.split(b'"')
        outside = range(is_in_string, len(parts), 2)
        is_last = at + len(window) == len(text)
        for index in () if is_last else reversed(outside):
            comma = parts[index].rfind(b",")
            if comma >= 0 and (end := at + sum(map(len, parts[:index])) + index + comma) > start:
                brackets.append(b"".join([*parts[is_in_string:index:2], parts[index][:comma]]))
                return end, b"".join(each.translate(None, _NOT_BRACKETS) for each in brackets)
        brackets.append(b"".join(parts[is_in_string::2]).translate(None, _NOT_BRACKETS))
        is_in_string ^= len(parts) % 2 == 0
        at += len(window)
        pause()
    return len(text), b"".join(brackets)


def decode(text: bytes, pieces: list[Piece], check: Callable[[Any], None]) -> Any:
    """`check` is given each decoded piece, in which every value lies as deep as it does in the whole."""
    root: Any = None
    open_containers: list[Any] = []
    for piece in pieces:
        pause()
        head, tail = _reopening(piece.opened), _closing(piece.left_open)
        try:
            value = msgspec.json.decode(b"".join([head, memoryview(text)[piece.start : piece.end], tail]))
        except msgspec.DecodeError as error:
            cause = str(error).partition(" (byte ")[0]
            raise msgspec.DecodeError(f"{cause} (between bytes {piece.start} and {piece.end})") from None
        check(value)
        cut_off = _unfinished(value, len(piece.left_open))
        if not open_containers:
            root = value
        joined = []
        for container in open_containers:
            part, value = value, value.pop(0 if type(value) is list else _BEFORE)
            joined.append((part, container))
            (container.extend if type(container) is list else container.update)(part)
        # What was open at the piece's start and is still open at its end goes on in the container that it began in.
        open_containers = [next((whole for part, whole in joined if part is each), each) for each in cut_off]
    return root


def _reopening(brackets: bytes) -> bytes:
    """Return the text that opens these containers again.

    A container that is continued comes first in its parent. The innermost one begins with a marker, because a comma
    follows.
    """
    marker = b'"%b"' % _BEFORE.encode()
    text = b"".join(b"[" if each == _ARRAY else b"{%b:" % marker for each in brackets)
    return text and text + marker


def _closing(brackets: bytes) -> bytes:
    marker = b'"%b"' % _AFTER.encode()
    return b"".join(b",%b]" % marker if each == _ARRAY else b",%b:0}" % marker for each in reversed(brackets))


def _unfinished(value: Any, depth: int) -> list[Any]:
    """Return the containers that were cut off, from the outside in, with their markers removed."""
    found: list[Any] = []
    candidates = [value]
    while len(found) < depth:
        # In an object it need not be the last, if its key is a repeat.
        container = next(each for each in reversed(candidates) if _is_cut_off(each))
        container.pop(-1 if type(container) is list else _AFTER)
        found.append(container)
        candidates = container if type(container) is list else list(container.values())
    return found


def _is_cut_off(value: Any) -> bool:
    return _AFTER in value if type(value) is dict else type(value) is list and value[-1:] == [_AFTER]
