"""A pool lends host memory to transfers.

Touching fresh pages costs more than sending them, so large buffers are reused.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections import deque

from aiodag.transport.arena import lease, round_up

_MOST_KEPT = 128 << 20


class Pool:
    """Any thread may use it, and so may the collector: it has no lock, and uses only atomic operations."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque()

    def take(self, size: int) -> memoryview:
        """Lends bytes that come back when the last view of them dies."""
        rounded = round_up(size)
        memory = self._reuse(rounded) or mmap.mmap(-1, rounded, flags=mmap.MAP_PRIVATE)
        return lease(memory, 0, rounded, functools.partial(self._give_back, memory))[:size]

    def _reuse(self, size: int) -> mmap.mmap | None:
        for memory in reversed(self._free.copy()):
            if len(memory) == size:
                try:
                    self._free.remove(memory)
                except ValueError:  # Another thread took it.
                    continue
                return memory
        return None

    def _give_back(self, memory: mmap.mmap) -> None:
        self._free.append(memory)
        with contextlib.suppress(IndexError):
            while sum(map(len, self._free.copy())) > _MOST_KEPT:
                self._free.popleft()


pool = Pool()
