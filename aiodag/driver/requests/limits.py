"""Holds several request tables to one `max_inflight` and one `max_queued`. It does no I/O.

The tables are those of a Dag's versions during an update, and those of other front ends. Room goes to the most urgent
request first, and then to the oldest: a table leaves one place free for each other table whose first request precedes
its own. A table that has queued a request beyond the limit is *overfull*, until the least urgent request anywhere has
been refused in its place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Final, Protocol, TypeAlias

POLL_SECONDS: Final = 0.001
"""A table with a queue looks this often for room that another has freed."""

Rank: TypeAlias = tuple[float, float]
"""A rank is a request's priority, and the time at which it was made."""
LAST: Rank = (math.inf, math.inf)
"""It is not `Final`, because mypyc would take such a tuple of floats for one that was never set."""


class Others(Protocol):
    """These are the same Dag in other processes. Inside `with`, none of them admits a request."""

    def __enter__(self) -> object: ...

    def __exit__(self, *error: object) -> None: ...

    def read(self) -> Sequence[tuple[int, int, Rank]]:
        """Gives how many requests each has admitted and queued, and the rank of its first that waits for room."""

    def read_queues(self) -> Sequence[tuple[float, bool]]:
        """Gives the priority of each one's least urgent queued request, and whether it is overfull."""

    def write(self, admitted: int, queued: int, first: Rank, worst: float, is_overfull: bool) -> None: ...


class SharedLimits:
    def __init__(self, max_inflight: int, others: Others | None = None) -> None:
        self.tables: list[Any] = []
        self.others = others
        self._max_inflight = max_inflight

    def _rows(self, without: object = None) -> list[tuple[int, int, Rank]]:
        rows = [(len(each.admitted), each.queued, LAST if each is without else each.first_rank) for each in self.tables]
        return rows if self.others is None else [*rows, *self.others.read()]

    def _queues(self) -> list[tuple[float, bool]]:
        queues = [(each.worst_queued, each.is_overfull) for each in self.tables]
        return queues if self.others is None else [*queues, *self.others.read_queues()]

    @property
    def admitted(self) -> int:
        return sum([row[0] for row in self._rows()])

    @property
    def queued(self) -> int:
        return sum([row[1] for row in self._rows()])

    @property
    def worst_queued(self) -> float:
        return max([worst for worst, _ in self._queues()])

    @property
    def is_overfull(self) -> bool:
        return True in [is_overfull for _, is_overfull in self._queues()]

    def has_room(self, table: object, rank: Rank) -> bool:
        """Says whether there is room for the table's request of this rank."""
        taken = 0
        for admitted, _, first in self._rows(table):
            taken += admitted + (first[0] < rank[0] or (first[0] == rank[0] and first[1] < rank[1]))
        return taken < self._max_inflight

    def take(self, table: object, rank: Rank) -> bool:
        """If it gives True, the table must admit the first request of its queue at once."""
        if self.others is None:
            return self.has_room(table, rank)
        with self.others:
            if has_room := self.has_room(table, rank):
                self.publish(table)
        return has_room

    def publish(self, admitting: object = None) -> None:
        """The first queued request of the table `admitting` counts as admitted already."""
        if self.others is not None:
            admitted, queued, first, worst, is_overfull = 0, 0, LAST, -math.inf, False
            for each in self.tables:
                moving = int(each is admitting)
                admitted += len(each.admitted) + moving
                if count := each.queued - moving:
                    queued += count
                    first = min(first, each.first_rank) if each.queue.size > moving else first
                    worst = max(worst, each.worst_queued)
                    is_overfull = is_overfull or each.is_overfull
            self.others.write(admitted, queued, first, worst, is_overfull)
