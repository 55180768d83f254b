"""Shared memory for large values, in one direction of one link.

The sender owns *segments*: anonymous files whose descriptors cross the link, so that they cannot outlive
both processes and do not count against /dev/shm. Neither end keeps the descriptor once it has mapped the file.
A segment is cut into *slabs* of one size, a power of two.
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

from aiodag.channels.forks import Region, shared_values
from aiodag.channels.mapping import map_shared
from aiodag.channels.values import Large, Unmapped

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
        self._owner = os.getpid()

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
        # Each segment of a size is twice the last, so that mappings stay few.
        length = max(size, _FIRST_SEGMENT) << self._segment_counts[size]
        descriptor = os.memfd_create("aiodag")
        try:
            os.ftruncate(descriptor, length)
            memory = map_shared(descriptor)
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

    def abandon(self, index: int) -> None:
        """The receiver could not map this segment, so it has freed none of its slabs, and never will."""
        memory, size = self._segments[index]
        self._cold[size] = [slab for slab in self._cold[size] if slab[0] != index]
        self._segment_counts[size] -= 1
        memory.close()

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
        if os.getpid() == self._owner:  # What a forked child takes for free, its parent may be using.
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
        self._segments: list[mmap.mmap | None] = []
        self._closed = False
        self._owner = os.getpid()

    def add_segment(self, descriptor: int) -> None:
        try:
            self._segments.append(map_shared(descriptor))
        finally:
            os.close(descriptor)

    def skip_segment(self) -> int:
        """Its descriptor was lost, which fails only the values in it. Gives its index."""
        self._segments.append(None)
        return len(self._segments) - 1

    def view(self, index: int, start: int, sizes: list[int]) -> list[Any]:
        if (memory := self._segments[index]) is None:
            return [Unmapped(sum(sizes))]
        region = (memory, start, sum(map(aligned, sizes)))
        shared_values[region] = []
        size = _slab_size(sizes)
        return split(lease(memory, start, size, functools.partial(self._release, region, index, size)), sizes)

    def _release(self, region: Region, index: int, size: int) -> None:
        if os.getpid() != self._owner:
            return  # A forked child's copy died; the parent still uses the slab.
        del shared_values[region]
        memory, start, _ = region
        if self._closed:
            memory.madvise(mmap.MADV_REMOVE, start, size)
        else:
            self._on_free((index, start))

    def close(self) -> None:
        """A segment is unmapped once no view of it is left."""
        self._closed = True
        self._segments.clear()
