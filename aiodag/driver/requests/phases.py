"""A client's request table keeps these states. Only the table writes them."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Sequence
from typing import Any, Final

from mypy_extensions import mypyc_attr

from aiodag.protocol.frames import Route

_NOBODY: Final = frozenset[int]()


class Phase(enum.IntEnum):
    NEW = enum.auto()
    BLOCKED = enum.auto()
    """It waits for an earlier request of its sequence."""
    QUEUED = enum.auto()
    """It waits for room in `max_inflight`, for an actor to come back, or for the next version."""
    PENDING = enum.auto()
    """It has been admitted, and waits for a replica with room, or in the retry queue."""
    RUNNING = enum.auto()
    FAILING = enum.auto()
    """Its error is known, and the items that were made before it are still arriving."""
    BROKEN = enum.auto()
    """Its process groups have failed, so its results are ignored. Whether a death was the cause is not known yet."""
    LOST = enum.auto()
    """A worker on its route has died. It will run again once the survivors have released it."""
    CANCELLING = enum.auto()
    """It has failed or been cancelled, and keeps its place until every live worker on its route has released it."""
    RELEASED = enum.auto()


# Looking a member up on its class costs as much as a call.
NEW: Final[Phase] = Phase.NEW
BLOCKED: Final[Phase] = Phase.BLOCKED
QUEUED: Final[Phase] = Phase.QUEUED
PENDING: Final[Phase] = Phase.PENDING
RUNNING: Final[Phase] = Phase.RUNNING
FAILING: Final[Phase] = Phase.FAILING
BROKEN: Final[Phase] = Phase.BROKEN
LOST: Final[Phase] = Phase.LOST
CANCELLING: Final[Phase] = Phase.CANCELLING
RELEASED: Final[Phase] = Phase.RELEASED


class SequenceState:
    def __init__(self, number: int, workers: Sequence[int] | None = None) -> None:
        self.number = number
        self.workers = workers
        """Its requests all run on these. Unless they are given, its first request chooses them."""
        self.current: Any = None
        self.backlog: deque[Any] = deque()
        self.refusal: str | None = None
        """If the sequence takes no more requests, this says why."""
        self.loss: str | None = None
        """This death took the sequence's states."""
        self.has_ended = False
        self.client: Any = None
        """This is the client of the version that it runs on. It is None until its first request."""


@mypyc_attr(allow_interpreted_subclasses=True)
class RequestState:
    route: Route

    def __init__(self) -> None:
        self.number = 0
        """It is unique once the request is submitted, and is also the id of the first attempt."""
        self.since = 0.0
        """The request was made at this time."""
        self.priority = 0
        self.group = 0
        """Requests that one call of a flow or a method has out at once take turns with others, under this number."""
        self.level = 0
        """It orders requests by priority, and puts those of a group after the others. It is set as it is submitted."""
        self.pending_since = 0.0
        self.attempt = 0
        """Workers know the request by this id.

        Each attempt has a new one, so that late frames of an earlier one are ignored.
        """
        self.unfinished = 0
        """The attempt still waits for this many results, ends of streams and DONE frames."""
        self.phase = NEW
        self.has_started = False
        self.retries = 0
        self.sequence: SequenceState | None = None
        self.holders = _NOBODY
        """While it is lost or cancelling, these workers have not released it yet."""
        self.error: Exception | None = None
        """While it is failing, this is what it will fail with."""
        self.is_broken_off = False
        """It is true if the output stream has ended early, so that no more items will come."""
