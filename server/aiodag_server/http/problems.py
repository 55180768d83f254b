"""Turns errors into RFC 9457 problems. What a method raised stays in the log, unless it is an InvalidInputError."""

import logging
import uuid
from http import HTTPStatus
from typing import Any

import aiodag
from aiodag.client import wire

logger = logging.getLogger("aiodag.server")

MEDIA_TYPE = "application/problem+json"
_LONGEST_DETAIL = 10_000

Headers = list[tuple[bytes, bytes]]


class Problem(Exception):
    def __init__(
        self, status: int, detail: str, *, started: bool = False, headers: Headers | None = None, **members: Any
    ) -> None:
        """`started` says that methods may have run, so that the request must not be sent again unasked."""
        super().__init__(detail)
        self.status = status
        self.started = started
        self._headers = headers
        # A detail may quote input, which can be of any size and need not be valid Unicode.
        text = detail[:_LONGEST_DETAIL].encode(errors="backslashreplace").decode()
        self.body: dict[str, Any] = {
            "type": "about:blank",
            "title": HTTPStatus(status).phrase,
            "status": status,
            "detail": text,
        }
        self.body |= members

    def headers(self) -> Headers:
        if self._headers is not None:
            return self._headers
        if self.started:
            return [(wire.RETRY_HEADER.encode(), b"false")]
        if self.status == 408:
            return [(b"connection", b"close")]
        return [(b"retry-after", b"1")] if self.status in (429, 503) else []


class Disconnected(Problem):
    def __init__(self) -> None:
        super().__init__(400, "the client disconnected")


def problem_for(error: Exception, path: str) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, aiodag.InvalidInputError):
        return Problem(422, str(error), started=error.started)
    if isinstance(error, aiodag.OverloadedError):
        if not error.started:
            return Problem(429, str(error))
        return _logged(429, "the request had begun when something that it needs was overloaded", path, error)
    if isinstance(error, aiodag.ClosedError):
        if not error.started:
            return Problem(503, str(error))
        return _logged(503, "the request had begun when something that it needs was closed", path, error)
    if isinstance(error, aiodag.ActorDiedError):
        return _logged(502, "an actor was lost", path, error, started=error.started)
    return _logged(500, "the request failed", path, error)


def _logged(status: int, summary: str, path: str, error: Exception, started: bool = True) -> Problem:
    request_id = aiodag.request_id.get() or uuid.uuid4().hex[:16]
    if status == 500:
        logger.error("request %s to %r failed", request_id, path, exc_info=error)
    else:
        logger.error("request %s to %r failed: %s", request_id, path, error)
    detail = f"{summary}; the server's log has request {request_id}"
    return Problem(status, detail, started=started, request_id=request_id)
