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
    """Lets the load decide how many replicas an actor has. Pass it as the actor option `replicas`, or to `Dag.scale`.

    Only this actor's own load counts, so a quick stage does not grow because a slow one is behind. The count grows once
    a rise in the load has lasted about half a second.

    If the count has to grow again within a minute of shrinking, it waits longer before it shrinks the next time. That
    keeps it steady under a steady load. The longer wait is a minute or twice the previous wait, up to an hour. It does
    not apply once the load has fallen below a third of what it was.

    A replica that cannot start is tried again, as after a death.
    """

    min: int = 1
    """The actor has at least this many replicas. With 0, an unused actor stops, and the next request waits for it to
    start. The graph stays ready meanwhile.
    """
    max: int = 4
    """The actor has at most this many replicas."""
    target: float = 2
    """About this many requests run or wait at each replica. For a batched or an async method, choose the number of
    calls that one replica handles well at once.
    """
    down_after: float = 60
    """The count shrinks after this many seconds of less load."""

    def __post_init__(self) -> None:
        check_count("Autoscale's min", self.min, 0)
        check_count("Autoscale's max", self.max, self.min or 1)
        if not (type(self.target) in (int, float) and 0 < self.target < math.inf):
            raise GraphError(f"Autoscale's target must be a number of requests above 0, not {self.target!r}")
        if not (type(self.down_after) in (int, float) and self.down_after >= 0):
            raise GraphError(f"Autoscale's down_after must be a number of seconds from 0, not {self.down_after!r}")


Autoscale.__init__ = naming_keywords(Autoscale.__init__)  # type: ignore[method-assign]
