"""A pool lends host memory to transfers.

Touching fresh pages costs more than sending them, so large buffers are reused.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from collections import deque
from typing import Any

_MOST_KEPT = 128 << 20


def round_up(size: int) -> int:
    """Gives the next power of two."""
    return 1 << (size - 1).bit_length()


class Exporter:
    """It exports the bytes that `export` gives. Dropping one runs none of the user's code."""


@functools.cache
def _exporter_type(size: int) -> Any:
    return type("Exporter", (ctypes.c_ubyte * size, Exporter), {})


def export(memory: mmap.mmap, start: int, size: int, owner: object) -> memoryview:
    """Gives these bytes. Every view derived from them, however indirectly, keeps `owner` alive."""
    exporter = _exporter_type(round_up(size)).from_buffer(memory, start)
    exporter.owner = owner
    return memoryview(exporter).cast("B")[:size]


class _Loan:
    def __init__(self, pool: Pool, memory: mmap.mmap) -> None:
        self._pool = pool
        self._memory = memory

    def __del__(self) -> None:
        self._pool.give_back(self._memory)


class Pool:
    """Any thread may use it, and so may the collector: it has no lock, and uses only atomic operations."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque()

    def take(self, size: int) -> memoryview:
        """Lends bytes that come back when the last view of them dies."""
        rounded = round_up(size)
        memory = self._reuse(rounded) or mmap.mmap(-1, rounded, flags=mmap.MAP_PRIVATE)
        return export(memory, 0, size, _Loan(self, memory))

    def _reuse(self, size: int) -> mmap.mmap | None:
        for memory in reversed(self._free.copy()):
            if len(memory) == size:
                try:
                    self._free.remove(memory)
                except ValueError:  # Another thread took it.
                    continue
                return memory
        return None

    def give_back(self, memory: mmap.mmap) -> None:
        self._free.append(memory)
        with contextlib.suppress(IndexError):
            while sum(map(len, self._free.copy())) > _MOST_KEPT:
                self._free.popleft()


pool = Pool()
