"""Decides how long a loop keeps turning after traffic. Waking a sleeping process is most of a hop's cost."""

import os

from aiodag.errors import GraphError

_LONGEST_REST = 64


def configured_window() -> float:
    """In seconds."""
    setting = os.environ.get("AIODAG_POLL_US", "200")
    if not setting.isdecimal():
        raise GraphError(f"AIODAG_POLL_US must be a whole number of microseconds, not {setting!r}")
    return int(setting) * 1e-6


class Poller:
    """Polls for a window after each burst of traffic, and sits bursts out while that has not been paying."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._until = 0.0
        self._misses = 0
        self._resting = 0

    def keep_turning(self, now: float, traffic: bool) -> bool:
        """`traffic` says whether a frame came or went since the last turn."""
        if now < self._until:
            if traffic:
                self._misses = 0
                self._until = now + self._window
            return True
        if self._until:
            # Traffic that is found only after the window also counts as a miss: another process had the core.
            self._until = 0.0
            self._misses += 1
            self._resting = min(self._misses * self._misses - 1, _LONGEST_REST)
        if not (traffic and self._window):
            return False
        if self._resting:
            self._resting -= 1
            return False
        self._until = now + self._window
        return True
