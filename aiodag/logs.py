"""Log lines, plain or JSON, say which actor and which request they come from."""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime

from aiodag.errors import GraphError

request_id: ContextVar[str | None] = ContextVar("aiodag_request_id", default=None)
"""This context variable names a request. Set it around `execute` or `stream`.

The request's methods find the same name here, on every actor. It also labels each line that they print or log. A
batched method finds the names of its requests, joined by commas.
"""


def _setting(name: str, choices: tuple[str, ...]) -> str:
    if (setting := (os.environ.get(name) or choices[0]).lower()) not in choices:
        raise GraphError(f"{name} must be one of {', '.join(choices)}; not {setting!r}")
    return setting


def configured_format() -> str:
    return _setting("AIODAG_LOG_FORMAT", ("plain", "json"))


def configured_level() -> str:
    return _setting("AIODAG_LOG_LEVEL", ("warning", "debug", "info", "error")).upper()


def json_line(message: str, actor: str | None, **fields: str) -> str:
    known = {"actor": actor, "request_id": request_id.get()}
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, **fields, **{k: v for k, v in known.items() if v}, "message": message})


def label(actor: str | None) -> str:
    """Gives the text that a plain line starts with."""
    return "".join(f"[{_printable(str(each))}] " for each in (actor, request_id.get()) if each)


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Formatter(logging.Formatter):
    """A message may hold a user's text, which must not pass for a line of the log."""

    def __init__(self, log_format: str, actor: str | None = None) -> None:
        super().__init__()
        self._is_json = log_format == "json"
        self._actor = actor

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        if self._is_json:
            return json_line(message, self._actor, level=record.levelname, logger=record.name)
        text = f"{label(self._actor)}{self.formatTime(record)} {record.levelname} {record.name}: {message}"
        return "\n    ".join(map(_printable, text.split("\n")))
