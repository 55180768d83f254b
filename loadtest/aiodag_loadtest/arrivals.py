"""Says when the requests of an open loop are due."""

import itertools
import random
from collections.abc import Iterator

from aiodag_loadtest.plan import Load


def due_times(load: Load, process: int) -> Iterator[float]:
    """Yields one process's share of the schedule, in seconds since the warm-up's end."""
    assert load.rate is not None
    part = load.duration / len(load.shape)
    stages = [(-load.warmup, load.warmup, load.rate * load.shape[0])]
    stages += [(index * part, part, load.rate * multiple) for index, multiple in enumerate(load.shape)]

    positions = _positions(load, process)
    position, passed = next(positions), 0.0
    for start, length, rate in stages:
        # Rounded, or 0.1 s at 30 a second would be a hair over three requests, and so four.
        end = round(passed + length * rate, 6)
        while position < end:
            yield start + (position - passed) / rate
            position = next(positions)
        passed = end


def _positions(load: Load, process: int) -> Iterator[float]:
    """Arrivals on a scale where all processes together average one per unit, which each stage stretches to its rate."""
    if load.arrivals == "constant":
        return itertools.count(process, load.processes)
    chance = random.Random(f"arrivals {load.seed} {process}")
    return itertools.accumulate(chance.expovariate(1 / load.processes) for _ in itertools.count())
