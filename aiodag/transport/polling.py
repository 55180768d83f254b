"""Decides how long a loop keeps turning after traffic. Waking a sleeping process is most of a hop's cost."""

import os
from collections.abc import Callable
from typing import Final

from aiodag.clock import perf_counter
from aiodag.errors import GraphError
from aiodag.transport.rings import yield_core

_MOST_MISSES: Final = 16
"""A period that ends empty counts as one miss. A frame that comes within a period takes two misses away."""
_TRIAL_EVERY: Final = 0.02
_TRIAL_SECONDS: Final = 0.002
_CROWDED_SECONDS: Final = 0.25
"""The cores count as crowded for this long after a yield has lost its core to a busy process."""


def configured_poll_seconds() -> float:
    """Gives the period in seconds."""
    setting = os.environ.get("AIODAG_POLL_US", "200")
    if not setting.isdecimal():
        raise GraphError(f"AIODAG_POLL_US must be a whole number of microseconds, not {setting!r}")
    return int(setting) * 1e-6


class Poller:
    """Polls for a period after each burst of traffic, while that pays more often than not.

    Otherwise it polls for half a period, which keeps its core from halting just before the next stage needs one.
    If the cores are crowded, it does not poll at all. Either way it has short trials of the whole period. They are
    timed by the machine's clock, because a chain of processes gets quick enough only if all of them try at once.
    """

    def __init__(self, period: float, has_input: Callable[[], bool]) -> None:
        self._has_input = has_input
        self.period = period
        self._opened_at = self._until = self._crowded_until = 0.0
        self._misses = 0
        self.hits = 0
        """Since the last pause, a frame has come this often within a period of the work before it."""
        self.most_seconds = 0.0
        """It has polled for at most this long in all."""

    def pause(self, worked_at: float) -> bool:
        """Lets any other process have the core. Gives False if the loop should now sleep."""
        if worked_at != self._opened_at:
            self._opened_at = worked_at
            if self._until:  # Frames that came while it slept do not show that polling would have kept its core.
                self._misses = max(self._misses - 2 * self.hits, 0)
            self.hits = 0
            is_trusted = self._misses < _MOST_MISSES or worked_at % _TRIAL_EVERY < _TRIAL_SECONDS
            seconds = self.period if is_trusted else 0.0
            if self.period and worked_at > self._crowded_until:
                seconds = max(seconds, self.period / 2)
            self._until = worked_at + seconds if seconds else 0.0
            self.most_seconds += seconds
        if not self._until:
            return False
        yield_core()
        late = perf_counter() - self._until
        if late < 0:
            return True
        # Far too late means that a busy process took the core, where a sleeper would have been woken ahead of it.
        is_far_too_late = late > 5 * self.period
        if not is_far_too_late and self._has_input():
            return True  # The core went to a neighbour, which has meanwhile sent what this process waits for.
        if is_far_too_late:
            self._crowded_until = self._until + late + _CROWDED_SECONDS
        self._misses = min(self._misses + (4 if is_far_too_late else 1), _MOST_MISSES)
        self._until = 0.0
        return False
