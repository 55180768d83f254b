"""The front ends of one service keep their counts in a shared file, so that its limits hold for all of them together.

Each writes only its own cells. So the controller can clear those of one that has died, and nothing is lost or left.
"""

from __future__ import annotations

import fcntl
import math
import mmap
from typing import Any

from aiodag.hosting import LAST, Rank

_CELLS = 6
_ROWS = 4096
"""Dags are numbered, and take their rows in turn. No service has this many open."""
_BYTES, _CONNECTIONS, _APP, _FIRST_DAG = range(4)


class SharedCounts:
    def __init__(self, descriptor: int, front_ends: int, own: int = 0) -> None:
        self._descriptor = descriptor
        self._cells: Any = memoryview(mmap.mmap(descriptor, self.size(front_ends))).cast("d")
        self._front_ends = front_ends
        self._own = own

    @staticmethod
    def size(front_ends: int) -> int:
        return 8 * _CELLS * front_ends * _ROWS

    def _start(self, row: int, front_end: int) -> int:
        return (row * self._front_ends + front_end) * _CELLS

    def _column(self, row: int, cell: int) -> list[float]:
        return self._cells[self._start(row, 0) + cell : self._start(row + 1, 0) : _CELLS].tolist()  # type: ignore[no-any-return]

    def clear(self, front_end: int) -> None:
        for row in range(_ROWS):
            for at in range(start := self._start(row, front_end), start + _CELLS):
                self._cells[at] = 0.0

    def add_bytes(self, bodies: int, replies: int) -> None:
        for cell, change in enumerate((bodies, replies)):
            self._cells[self._start(_BYTES, self._own) + cell] += change

    def all_bytes(self) -> tuple[int, int]:
        """Gives the bytes of the bodies, and of the replies, that the whole service holds."""
        return int(sum(self._column(_BYTES, 0))), int(sum(self._column(_BYTES, 1)))

    def set_connections(self, count: int | None) -> None:
        """A count of None says that this front end accepts no connections."""
        self._cells[self._start(_CONNECTIONS, self._own)] = 0 if count is None else count + 1

    def fewest_connections(self) -> float:
        return min((each - 1 for each in self._column(_CONNECTIONS, 0) if each), default=math.inf)

    def of_dag(self, number: int) -> RequestCounts:
        return self._requests(_FIRST_DAG + number % (_ROWS - _FIRST_DAG))

    def of_app(self) -> RequestCounts:
        return self._requests(_APP)

    def _requests(self, row: int) -> RequestCounts:
        others = [self._start(row, each) for each in range(self._front_ends) if each != self._own]
        return RequestCounts(self._descriptor, self._cells, row, self._start(row, self._own), others)


class RequestCounts:
    """These are the requests to one graph. Its lock is the kernel's, and so ends with a process that holds it."""

    def __init__(self, descriptor: int, cells: memoryview[float], row: int, own: int, others: list[int]) -> None:
        self._descriptor = descriptor
        self._cells = cells
        self._row = row
        self._own = own
        self._others = others

    def __enter__(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, self._row)

    def __exit__(self, *error: object) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, self._row)

    def read(self) -> list[tuple[int, int, Rank]]:
        """A row that has been cleared has no queue, so its rank is not read."""
        cells = self._cells
        return [
            (int(cells[at]), int(cells[at + 1]), (cells[at + 2], cells[at + 3]) if cells[at + 1] else LAST)
            for at in self._others
        ]

    def read_queues(self) -> list[tuple[float, bool]]:
        return [(self._cells[at + 4], bool(self._cells[at + 5])) for at in self._others if self._cells[at + 1]]

    def write(self, admitted: int, queued: int, first: Rank, worst: float, is_overfull: bool) -> None:
        cells, at = self._cells, self._own
        if queued:
            cells[at + 2], cells[at + 3], cells[at + 4], cells[at + 5] = *first, worst, is_overfull
        cells[at], cells[at + 1] = admitted, queued
