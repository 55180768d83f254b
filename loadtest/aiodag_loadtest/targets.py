"""Turns the URL, headers and bodies that the user gave into a Target, or says what is wrong with them."""

import base64
import json
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yarl import URL

from aiodag_loadtest.plan import Target, UsageError
from aiodag_loadtest.uploads import with_files

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NEGOTIATION_HEADERS = ("accept", "content-type", "request-priority")
# Hiding a value such as "1" would garble every message, and keeps nothing secret.
_SHORTEST_SECRET = 4
_CONNECT_SECONDS = 10


def make_target(
    url: str,
    method: str,
    headers: list[str],
    api_key: str | None,
    body: str | None,
    inputs: Path | None,
    end_marker: bool | None,
    files: Sequence[str] = (),
) -> Target:
    address = _parse_url(url)
    if not _TOKEN.fullmatch(method):
        raise UsageError(f"--method {method!r} is not an HTTP method")
    method = method.upper()
    given = dict(_parse_header(each, position) for position, each in enumerate(headers, 1))
    if address.user or address.password:
        credentials = f"{address.user or ''}:{address.password or ''}".encode()
        given.setdefault("authorization", f"Basic {base64.b64encode(credentials).decode()}")
    if api_key:
        if not api_key.isprintable():
            raise UsageError("--api-key holds a line break or another control character")
        given.setdefault("authorization", f"Bearer {api_key}")

    private = [value for name, value in given.items() if name not in _NEGOTIATION_HEADERS]
    private += [value.rpartition(" ")[2] for value in private]
    private += [address.password or "", address.raw_query_string, *address.query.values()]
    bodies, media_type = _bodies(body, inputs, method), "application/json"
    if files:
        bodies, media_type = with_files(files, bodies, has_fields=body is not None or inputs is not None)
    return Target(
        url=address.with_user(None),
        method=method,
        headers=given if bodies == [None] else {"content-type": media_type} | given,
        bodies=bodies,
        secrets=[each for each in private if len(each) >= _SHORTEST_SECRET or each == api_key != ""],
        # The Open Inference Protocol's streams just stop.
        needs_end_marker=not address.path.endswith("/generate_stream") if end_marker is None else end_marker,
    )


def check_reachable(target: Target) -> None:
    """Connects without sending a request, so that a mistyped port is one message instead of a run of failures."""
    try:
        socket.create_connection((target.url.raw_host, target.url.port or 0), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot connect to {target.public_url}: {error}") from None


def _parse_url(text: str) -> URL:
    try:
        url = URL(text)
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("it must look like http://127.0.0.1:8000/graphs/NAME")
    except ValueError as error:
        raise UsageError(f"bad URL {text!r}: {error}") from None
    return url


def _parse_header(text: str, position: int) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon or not _TOKEN.fullmatch(name.strip()) or not value.strip().isprintable():
        # Named by position, because the text may be a secret.
        raise UsageError(f"--header number {position} must be one line of the form 'Name: value'")
    return name.strip().lower(), value.strip()


def _bodies(body: str | None, inputs: Path | None, method: str) -> list[bytes | None]:
    if body is None:
        if inputs is None:
            return [None if method in ("GET", "HEAD") else b"{}"]
        return [line.encode() for _, line, _ in _read_lines(inputs)]
    shared = _parse_json(body, "--body")
    if inputs is None:
        return [body.encode(errors="surrogateescape")]
    if not isinstance(shared, dict):
        raise UsageError("with --inputs, --body must be a JSON object: its fields are set in every line")
    merged: list[bytes | None] = []
    for place, _, value in _read_lines(inputs):
        if not isinstance(value, dict):
            raise UsageError(f"{place} is not a JSON object, so the fields of --body cannot be set in it")
        merged.append(json.dumps(value | shared).encode())
    return merged


def _read_lines(path: Path) -> list[tuple[str, str, Any]]:
    """Gives each line's place, text and value."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"--inputs {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {number} is not UTF-8: save the file as UTF-8") from None
    found = []
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            found.append((place, line, _parse_json(line, place)))
    if not found:
        raise UsageError(f"--inputs {path} is empty: it needs one JSON body on each line")
    return found


def _parse_json(text: str, place: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"{place} is not JSON ({reason}): {text[:60]!r}") from None
