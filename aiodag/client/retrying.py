"""Decides which refusals the client sends again, and after how long."""

import email.utils
import random
from datetime import UTC, datetime

import aiohttp

from aiodag.client import wire

_FIRST_PAUSE_SECONDS = 0.05
_MOST_DOUBLINGS = 5
_jitter = random.SystemRandom()
"""Clients that were forked or seeded alike would draw the same pauses from the shared generator."""


def may_have_run(response: aiohttp.ClientResponse) -> bool:
    """A proxy's 502 or 504 does not say, so only a refusal counts as not having run."""
    is_refusal = response.status < 500 or response.status == 503
    return not is_refusal or response.headers.get(wire.RETRY_HEADER, "").lower() == "false"


def pause_after(response: aiohttp.ClientResponse, attempt: int) -> float | None:
    """Gives the seconds to wait before the next attempt, or None if there must be none."""
    if response.status not in (429, 503) or may_have_run(response):
        return None
    return backoff(attempt, _seconds(response.headers.get("retry-after", "")))


def backoff(attempt: int, least: float = 0) -> float:
    return max(_FIRST_PAUSE_SECONDS * (1 << min(attempt, _MOST_DOUBLINGS)), least) * _jitter.uniform(1, 1.5)


def _seconds(retry_after: str) -> float:
    try:
        return float(retry_after)
    except ValueError:
        pass
    try:
        date = email.utils.parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return 0
    return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
