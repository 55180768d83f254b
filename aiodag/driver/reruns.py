"""Starts again the requests that were lost to a death.

One of them may have caused it, and would use up the others' retries along with its own. So they start one at a time,
oldest first, and twice as many may run for each turn that passes without another death. One that has been lost a
second time is a suspect, and gets a long turn of its own, because it may be slow to kill.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiodag.driver.graph_requests import GraphRequest

_TURN_SECONDS = 0.25
_SUSPECTS_TURN_SECONDS = 5.0


class Reruns:
    def __init__(self, can_start: Callable[[], bool]) -> None:
        self.waiting: set[GraphRequest] = set()
        self._running: set[GraphRequest] = set()
        self._can_start = can_start
        self._suspects: set[GraphRequest] = set()
        self._width = 1
        self._turn: asyncio.TimerHandle | None = None

    def add(self, request: GraphRequest) -> None:
        self._running.discard(request)
        self.waiting.add(request)
        self.resume()

    def discard(self, request: GraphRequest) -> None:
        self.waiting.discard(request)
        self._running.discard(request)
        self._suspects.discard(request)
        self.resume()

    def on_lost(self, request: GraphRequest) -> None:
        if request in self._running:
            self._suspects.add(request)
        self.narrow()

    def narrow(self) -> None:
        self._width = 1
        self._drop_turn()

    def _drop_turn(self) -> None:
        if self._turn is not None:
            self._turn.cancel()
            self._turn = None

    def resume(self) -> None:
        # Not now, because a death is still being passed on to the other requests.
        if self.waiting:
            asyncio.get_running_loop().call_soon(self._fill)

    def _fill(self) -> None:
        if not self._can_start():
            return
        seconds = _TURN_SECONDS
        while self.waiting and len(self._running) < self._width:
            request = min(self.waiting, key=attrgetter("since"))
            self.waiting.remove(request)
            self._running.add(request)
            if request in self._suspects:
                seconds = _SUSPECTS_TURN_SECONDS
                self._drop_turn()
            request.start()
        if self.waiting and self._turn is None:
            self._turn = asyncio.get_running_loop().call_later(seconds, self._widen)

    def _widen(self) -> None:
        self._turn = None
        self._width *= 2
        self._fill()
