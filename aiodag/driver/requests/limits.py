"""Holds several request tables to one `max_inflight` and one `max_queued`. It does no I/O.

The tables are those of a Dag's versions during an update, and those of other front ends. Room goes to the oldest
request first: a table leaves one place free for each other table whose first request has waited longer than its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Final, Protocol

POLL_SECONDS: Final = 0.001
"""A table with a queue looks this often for room that another has freed."""


class Others(Protocol):
    """These are the same Dag in other processes. Inside `with`, none of them admits a request."""

    def __enter__(self) -> object: ...

    def __exit__(self, *error: object) -> None: ...

    def read(self) -> Sequence[tuple[int, int, float]]:
        """Gives how many requests each has admitted and queued, and since when its first has waited for room."""

    def write(self, admitted: int, queued: int, since: float) -> None: ...


class SharedLimits:
    def __init__(self, max_inflight: int, others: Others | None = None) -> None:
        self.tables: list[Any] = []
        self.others = others
        self._max_inflight = max_inflight

    def _rows(self, without: object = None) -> list[tuple[int, int, float]]:
        rows = [
            (len(each.admitted), each.queued, math.inf if each is without else each.waits_since) for each in self.tables
        ]
        return rows if self.others is None else [*rows, *self.others.read()]

    @property
    def admitted(self) -> int:
        return sum([row[0] for row in self._rows()])

    @property
    def queued(self) -> int:
        return sum([row[1] for row in self._rows()])

    def has_room(self, table: object, since: float) -> bool:
        """Says whether there is room for the table's request that was made at this time."""
        return sum([admitted + (first < since) for admitted, _, first in self._rows(table)]) < self._max_inflight

    def take(self, table: object, since: float) -> bool:
        """If it gives True, the table must admit the request at once."""
        if self.others is None:
            return self.has_room(table, since)
        with self.others:
            if has_room := self.has_room(table, since):
                self.publish(1)
        return has_room

    def publish(self, admitting: int = 0) -> None:
        if self.others is not None:
            admitted, queued, since = admitting, 0, math.inf
            for each in self.tables:
                admitted, queued, since = (
                    admitted + len(each.admitted),
                    queued + each.queued,
                    min(since, each.waits_since),
                )
            self.others.write(admitted, queued, since)
