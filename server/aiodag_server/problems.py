"""Errors as RFC 9457 problems. What a method raised stays in the log, unless it is an InvalidInputError."""

import logging
import uuid
from http import HTTPStatus
from typing import Any

import aiodag

logger = logging.getLogger("aiodag.server")

MEDIA_TYPE = "application/problem+json"


class Problem(Exception):
    def __init__(self, status: int, detail: str, **members: Any) -> None:
        super().__init__(detail)
        self.status = status
        # A detail may quote input that is not valid Unicode.
        text = detail.encode(errors="backslashreplace").decode()
        self.body: dict[str, Any] = {
            "type": "about:blank",
            "title": HTTPStatus(status).phrase,
            "status": status,
            "detail": text,
        }
        self.body |= members

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"retry-after", b"1")] if self.status in (429, 503) else []


class Disconnected(Problem):
    def __init__(self) -> None:
        super().__init__(400, "the client disconnected")


def problem_for(error: Exception, path: str) -> Problem:
    if isinstance(error, Problem):
        return error
    for kind, status in ((aiodag.InvalidInputError, 422), (aiodag.OverloadedError, 429), (aiodag.ClosedError, 503)):
        if isinstance(error, kind):
            return Problem(status, str(error))
    request_id = uuid.uuid4().hex[:16]
    if isinstance(error, aiodag.ActorDiedError):
        logger.error("request %s to %r failed: %s", request_id, path, error)
        return Problem(502, f"an actor was lost; the server's log has request {request_id}", request_id=request_id)
    logger.error("request %s to %r failed", request_id, path, exc_info=error)
    return Problem(500, f"the request failed; the server's log has request {request_id}", request_id=request_id)
