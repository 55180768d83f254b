"""Makes and maps rings. They exist only in the compiled form on Linux. Elsewhere, every link keeps to its socket."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from aiodag.transport.mapping import map_shared, new_shared_file

if TYPE_CHECKING:
    from aiodag.transport._ring import Ring

AVAILABLE = importlib.util.find_spec("aiodag.transport._ring") is not None
CAPACITY = 1 << 20
"""A ring takes only as much memory as its longest burst, because it starts again whenever it is empty."""

_ring: Final[Any] = importlib.import_module("aiodag.transport._ring") if AVAILABLE else None

# A reactor calls these only while it has a ring.
next_readable: Final[Callable[[list[Ring], int], int]] = _ring and _ring.next_readable
announce_sleep: Final[Callable[[list[Ring]], int]] = _ring and _ring.announce_sleep
announce_waking: Final[Callable[[list[Ring]], int]] = _ring and _ring.announce_waking

yield_core: Final[Callable[[], None]] = _ring.yield_core if AVAILABLE else os.sched_yield


def create() -> tuple[Ring, int]:
    """Gives one end of a new ring, and a descriptor from which `attach` makes the other."""
    memory, descriptor = new_shared_file("aiodag-ring", _ring.HEADER_BYTES + CAPACITY)
    return _ring.Ring(memory), descriptor


def attach(descriptor: int) -> Ring:
    ring: Ring = _ring.Ring(map_shared(descriptor))
    return ring
