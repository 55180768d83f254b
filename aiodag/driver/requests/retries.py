"""Decides when requests that were lost to a death run again. It does no I/O.

One of them may have caused the death, and would use up the others' retries along with its own. So they start one at a
time, oldest first, and twice as many may run after each turn without another death.

If a retry is lost too, a poison request is likely. The next first turn then lasts longer than that retry took to kill
its actor, so that a poison request dies alone. After that turn, as many may run as were allowed before.
"""

from __future__ import annotations

import heapq
from typing import Final, Generic, TypeVar

TURN_SECONDS: Final = 0.25
_LONGEST_TURN_SECONDS: Final = 5.0

Request = TypeVar("Request")


class RetryQueue(Generic[Request]):
    def __init__(self) -> None:
        self.waiting: dict[int, Request] = {}
        """The requests are keyed by their numbers, which grow with time."""
        self.running: dict[int, float] = {}
        """It says when each retry started."""
        self._oldest_first: list[int] = []
        """This is a heap. It may also hold the numbers of requests that have been discarded."""
        self._width, self._next_width = 1, 2
        self._turn_seconds = TURN_SECONDS
        self._is_in_turn = False

    def add(self, number: int, request: Request) -> None:
        self.waiting[number] = request
        heapq.heappush(self._oldest_first, number)

    def discard(self, number: int) -> None:
        self.waiting.pop(number, None)
        self.running.pop(number, None)

    def on_lost(self, number: int, now: float) -> None:
        if (started := self.running.pop(number, None)) is not None:
            seconds = min(TURN_SECONDS + 1.5 * (now - started), _LONGEST_TURN_SECONDS)
            self._turn_seconds = max(self._turn_seconds, seconds)
            self._next_width = max(self._next_width, self._width)

    def on_death(self) -> None:
        """Call it after `on_lost`, if the death has cost any request."""
        self._width, self._is_in_turn = 1, False

    def pop(self, now: float) -> Request | None:
        """Gives the next request that may run again now."""
        while self._oldest_first and len(self.running) < self._width:
            if (number := heapq.heappop(self._oldest_first)) in self.waiting:
                self.running[number] = now
                return self.waiting.pop(number)
        return None

    def begin_turn(self) -> float | None:
        """If a turn has to begin, gives the seconds after which `end_turn` is due."""
        if self._is_in_turn or not self.waiting:
            return None
        seconds, self._turn_seconds, self._is_in_turn = self._turn_seconds, TURN_SECONDS, True
        return seconds

    def end_turn(self) -> None:
        if self._is_in_turn:
            self._width, self._next_width, self._is_in_turn = max(2 * self._width, self._next_width), 2, False
