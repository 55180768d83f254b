"""`replicas=aiodag.Autoscale(...)` lets an actor's load decide how many replicas it has."""

import math
from dataclasses import dataclass

from aiodag.errors import GraphError
from aiodag.mistakes import naming_keywords

MOST_REPLICAS = 1024
"""Each replica is a process, so a count with a few digits too many must be refused before any starts."""


def check_count(name: str, count: object, least: int) -> None:
    if not (type(count) is int and least <= count <= MOST_REPLICAS):
        raise GraphError(f"{name} must be a whole number from {least} to {MOST_REPLICAS}, not {count!r}")


@dataclass(frozen=True)
class Autoscale:
    """It keeps about `target` requests running or waiting for each replica.

    The count grows within about a second of a lasting rise, and shrinks after `down_after` seconds of less load.
    With `min=0` an unused actor stops, and the next request waits for it to start.
    """

    min: int = 1
    max: int = 4
    target: float = 2
    down_after: float = 60

    def __post_init__(self) -> None:
        check_count("Autoscale's min", self.min, 0)
        check_count("Autoscale's max", self.max, self.min or 1)
        if not (type(self.target) in (int, float) and 0 < self.target < math.inf):
            raise GraphError(f"Autoscale's target must be a number of requests above 0, not {self.target!r}")
        if not (type(self.down_after) in (int, float) and self.down_after >= 0):
            raise GraphError(f"Autoscale's down_after must be a number of seconds from 0, not {self.down_after!r}")


Autoscale.__init__ = naming_keywords(Autoscale.__init__)  # type: ignore[method-assign]
