"""Decides how many of a graph's requests each worker is given at once. It does no I/O.

A request's route is fixed when it starts. So a backlog must wait in the client, where a new replica or a new version
can still take it, and not inside a worker. But a request fills a window for its whole life, most of which may be spent
at other actors. So a window is sized by asking the worker: it doubles while the worker has no queue, and loses as many
places as that queue is too long.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Final

REST_SECONDS: Final = 0.1
"""A worker is asked at most this often, unless its window is growing."""
_WANTED_BACKLOG: Final = 2


class Windows:
    def __init__(self, least: Sequence[int]) -> None:
        """`least` is by place. At 0, a place has no window."""
        self.due: list[int] = []
        """The client must send each of these workers a Ping."""
        self.is_active = False
        """It is true while a Ping or a call of `end_rest` may be due."""
        self.is_fixed = False
        self._least = [each or sys.maxsize for each in least]
        self._sizes: dict[int, int] = {}
        """These workers' windows are larger than the least."""
        self._asked: dict[int, int] = {}
        """These workers owe an answer. Each had this load when it was asked."""
        self._resting: set[int] = set()

    @property
    def needs_timer(self) -> bool:
        return bool(self._sizes or self._resting)

    def size(self, place: int, worker: int) -> int:
        return max(self._sizes.get(worker, 0), self._least[place])

    def remove(self, place: int) -> None:
        self._least[place] = sys.maxsize

    def ask(self, worker: int, load: int) -> None:
        if not (self.is_fixed or worker in self._asked or worker in self._resting):
            self._asked[worker] = load
            self.due.append(worker)
            self.is_active = True

    def on_answer(self, place: int, worker: int, load: int, backlog: int) -> None:
        if worker not in self._asked:
            return
        load_then, size = self._asked.pop(worker), self.size(place, worker)
        if backlog >= _WANTED_BACKLOG:
            size = min(size, load_then) - (backlog - _WANTED_BACKLOG)
            self._resting.add(worker)
        elif load or load_then:
            size = max(2 * max(load, load_then), size // 2)
        else:
            size = 0
        self._sizes.pop(worker, None)
        if size > self._least[place]:
            self._sizes[worker] = size
        self.is_active = True

    def end_rest(self) -> list[int]:
        """Gives the workers to ask again, so that no window stays large after its load has gone."""
        self._resting.clear()
        self.is_active = True
        return list(self._sizes)

    def keep_only(self, workers: set[int]) -> None:
        self._sizes = {worker: size for worker, size in self._sizes.items() if worker in workers}
        self._asked = {worker: load for worker, load in self._asked.items() if worker in workers}
        self._resting &= workers
        self.due = [worker for worker in self.due if worker in workers]
