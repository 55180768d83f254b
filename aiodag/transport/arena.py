"""An arena is shared memory for large values, in one direction of one link.

The sender owns *segments*: anonymous files whose descriptors cross the link, so that they cannot outlive
both processes and do not count against /dev/shm. Neither end keeps the descriptor once it has mapped the file.
A segment is cut into *slabs* of one size, a power of two.
Pages that were never written cost nothing, so rounding up wastes only address space.

Each large part of a value has a slab of its own, so that a part which is kept holds no other in memory. The receiver
gets a view of the slab, which goes back to the sender when the last view dies. If views pile up, the arena grows.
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

from aiodag.protocol.messages import FreeSlab, Message, SegmentLost
from aiodag.serialization.values import Unmapped
from aiodag.transport.forks import Region, shared_values
from aiodag.transport.mapping import map_shared

AVAILABLE = hasattr(os, "memfd_create")

_FIRST_SEGMENT = 32 << 20
_TRIM_SECONDS = 0.5

Slab = tuple[int, int]
"""A slab is named by a segment's index and an offset in it."""


def round_up(size: int) -> int:
    """Gives the next power of two."""
    return 1 << (size - 1).bit_length()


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

    def store(self, pieces: list[Any], length: int) -> Slab | None:
        """Copies the pieces into a slab. Gives None if there is no shared memory, or no descriptor for more of it."""
        if not AVAILABLE:
            return None
        size = round_up(length)
        try:
            index, start = (self._hot[size] or self._warm[size] or self._cold[size] or self._grow(size)).pop()
        except OSError:
            return None
        memory = self._segments[index][0]
        memory.seek(start)
        for piece in pieces:
            memory.write(piece)
        return index, start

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
    def __init__(self, tell_sender: Callable[[Message], None]) -> None:
        self._tell_sender = tell_sender
        self._segments: list[mmap.mmap | None] = []
        self._closed = False
        self._owner = os.getpid()

    def add_segment(self, take_descriptor: Callable[[], int]) -> None:
        try:
            with open(take_descriptor(), "rb", buffering=0) as file:
                self._segments.append(map_shared(file.fileno()))
        except OSError:  # That fails only the values in this segment.
            self._tell_sender(SegmentLost(len(self._segments)))
            self._segments.append(None)

    def view(self, index: int, start: int, size: int) -> memoryview | Unmapped:
        if (memory := self._segments[index]) is None:
            return Unmapped(size)
        shared_values[region := (memory, start, size)] = []
        return lease(memory, start, round_up(size), functools.partial(self._release, region, index))[:size]

    def _release(self, region: Region, index: int) -> None:
        """The collector calls this, on any thread."""
        if os.getpid() != self._owner:
            return  # A forked child's copy died, and the parent still uses the slab.
        del shared_values[region]
        memory, start, size = region
        if self._closed:
            memory.madvise(mmap.MADV_REMOVE, start, round_up(size))
        else:
            self._tell_sender(FreeSlab(index, start))

    def close(self) -> None:
        """A segment is unmapped once no view of it is left."""
        self._closed = True
        self._segments.clear()
