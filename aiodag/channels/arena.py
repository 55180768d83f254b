"""Shared memory for large values, in one direction of one link.

The sender owns *segments*: anonymous files whose descriptors cross the link, so that they cannot outlive
both processes and do not count against /dev/shm. A segment is cut into *slabs* of one size, a power of two.
Pages that were never written cost nothing, so rounding up wastes only address space.

The receiver's value is a view of its slab, which goes back to the sender when the last view dies. If views
pile up the arena grows, and never waits.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import mmap
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from aiodag.channels.values import Large

AVAILABLE = hasattr(os, "memfd_create")

_FIRST_SEGMENT = 32 << 20
_ALIGNMENT = 64
_TRIM_SECONDS = 0.5

Slab = tuple[int, int]
"""A segment's index and an offset in it."""


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def split(slab: memoryview, sizes: list[int]) -> list[memoryview]:
    """A value's parts, which lie one after another and are each aligned."""
    parts, offset = [], 0
    for length in sizes:
        parts.append(slab[offset : offset + length])
        offset += aligned(length)
    return parts


def _slab_size(sizes: list[int]) -> int:
    return 1 << (sum(map(aligned, sizes)) - 1).bit_length()


class SendingArena:
    def __init__(self, announce: Callable[[int], None]) -> None:
        """`announce` is handed the descriptor of each new segment, and must close it."""
        self._announce = announce
        self._segments: list[tuple[mmap.mmap, int]] = []
        self._segment_counts: Counter[int] = Counter()
        # Free slabs by size: used since the last trim, not used since then, and holding no memory.
        self._hot: dict[int, list[Slab]] = defaultdict(list)
        self._warm: dict[int, list[Slab]] = defaultdict(list)
        self._cold: dict[int, list[Slab]] = defaultdict(list)
        self._trim_timer: asyncio.TimerHandle | None = None

    def store(self, value: Large) -> list[Any]:
        """Copy `value` into a slab, and return what `ReceivingArena.view` needs to find it."""
        sizes = value.sizes()
        size = _slab_size(sizes)
        index, start = (self._hot[size] or self._warm[size] or self._cold[size] or self._grow(size)).pop()
        memory = self._segments[index][0]
        memory.seek(start)
        for chunk in value.chunks:
            memory.write(chunk)
        for buffer in value.buffers:
            memory.seek(aligned(memory.tell()))
            memory.write(buffer)
        return [index, start, sizes]

    def _grow(self, size: int) -> list[Slab]:
        # Each segment of a size is twice the last, so that descriptors stay few.
        length = max(size, _FIRST_SEGMENT) << self._segment_counts[size]
        descriptor = os.memfd_create("aiodag")
        try:
            os.ftruncate(descriptor, length)
            memory = mmap.mmap(descriptor, length)
        except OSError:
            os.close(descriptor)
            raise
        self._announce(descriptor)
        self._cold[size] += [(len(self._segments), start) for start in reversed(range(0, length, size))]
        self._segments.append((memory, size))
        self._segment_counts[size] += 1
        return self._cold[size]

    def free(self, index: int, start: int) -> None:
        self._hot[self._segments[index][1]].append((index, start))
        self._trim_later()

    def _trim_later(self) -> None:
        if self._trim_timer is None:
            self._trim_timer = asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim)

    def _trim(self) -> None:
        self._trim_timer = None
        self._give_back(self._warm)
        self._hot, self._warm = self._warm, self._hot
        if any(self._warm.values()):
            self._trim_later()

    def _give_back(self, free: dict[int, list[Slab]]) -> None:
        for size, slabs in free.items():
            for index, start in slabs:
                self._segments[index][0].madvise(mmap.MADV_REMOVE, start, size)
            self._cold[size] += slabs
            slabs.clear()

    def close(self) -> None:
        if self._trim_timer is not None:
            self._trim_timer.cancel()
        # A result that the receiver keeps holds its whole segment open, so the rest is emptied first.
        self._give_back(self._hot)
        self._give_back(self._warm)
        for memory, _ in self._segments:
            memory.close()


@functools.cache
def _lease_type(size: int) -> Any:
    """Exports a slab's bytes. Every view derived from it, however indirectly, keeps it alive."""

    class Lease(ctypes.c_ubyte * size):  # type: ignore[misc]
        def __del__(self) -> None:
            self.on_death()

    return Lease


def lease(memory: mmap.mmap, start: int, size: int, on_death: Callable[[], None]) -> memoryview:
    """`on_death` is called, on any thread, once nothing can reach these bytes any more."""
    leased = _lease_type(size).from_buffer(memory, start)
    leased.on_death = on_death
    return memoryview(leased).cast("B")


class ReceivingArena:
    def __init__(self, on_free: Callable[[Slab], None]) -> None:
        """`on_free` may be called on any thread."""
        self._on_free = on_free
        self._segments: list[mmap.mmap] = []
        self._closed = False
        self._owner = os.getpid()

    def add_segment(self, descriptor: int) -> None:
        try:
            self._segments.append(mmap.mmap(descriptor, 0))
        finally:
            os.close(descriptor)

    def view(self, index: int, start: int, sizes: list[int]) -> list[memoryview]:
        memory, size = self._segments[index], _slab_size(sizes)
        return split(lease(memory, start, size, functools.partial(self._release, memory, index, start, size)), sizes)

    def _release(self, memory: mmap.mmap, index: int, start: int, size: int) -> None:
        if os.getpid() != self._owner:
            return  # A forked child's copy died; the parent still uses the slab.
        if self._closed:
            memory.madvise(mmap.MADV_REMOVE, start, size)
        else:
            self._on_free((index, start))

    def close(self) -> None:
        """A segment is unmapped once no view of it is left."""
        self._closed = True
        self._segments.clear()
