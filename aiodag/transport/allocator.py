"""Makes the segments for one link's large values, and chooses a slab for each value.

If slabs are not freed, it makes more rather than wait. It gives unused memory back within a second.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections import defaultdict, deque
from collections.abc import Callable

from aiodag.transport.mapping import new_shared_file
from aiodag.transport.segments import Segment

_FIRST_SEGMENT = 32 << 20
_TRIM_SECONDS = 0.5

_BySize = dict[int, list[tuple[Segment, int]]]


class Allocator:
    def __init__(self, announce: Callable[[Segment, int], None]) -> None:
        """`announce` is handed each new segment and its descriptor, which it must close."""
        self._announce = announce
        self._loop = asyncio.get_running_loop()
        self._segments: dict[int, Segment] = {}
        self._freed: deque[tuple[int, int]] = deque()
        """Any thread may add a segment's id and an offset."""
        # A free slab is hot if it was used since the last trim, and else warm. A cold one holds no memory.
        self._hot: _BySize = defaultdict(list)
        self._warm: _BySize = defaultdict(list)
        self._cold: _BySize = defaultdict(list)
        self._is_trim_due = False
        self._trim_timer: asyncio.TimerHandle | None = None

    def take(self, size: int) -> tuple[Segment, int]:
        """Gives a slab of this size, as its segment and offset. Raises OSError if a segment cannot be made."""
        self._sort_freed()
        return (self._hot[size] or self._warm[size] or self._cold[size] or self._grow(size)).pop()

    def _grow(self, size: int) -> list[tuple[Segment, int]]:
        # Each segment of a size is twice the last, so that mappings stay few.
        length = max(size, _FIRST_SEGMENT) << sum(each.slab_size == size for each in self._segments.values())
        memory, descriptor = new_shared_file("aiodag", length)
        segment = Segment(secrets.randbits(62), memory, size, self._on_free)
        self._segments[segment.id] = segment
        segment.listeners.add(self)
        self._announce(segment, descriptor)
        self._cold[size] += [(segment, start) for start in reversed(range(0, length, size))]
        return self._cold[size]

    def _on_free(self, segment: int, start: int) -> None:
        """The collector may call this on any thread, for a slab that has come back to its maker."""
        self._freed.append((segment, start))
        if not self._is_trim_due:
            self._is_trim_due = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._trim_later)

    def _sort_freed(self) -> None:
        while self._freed:
            identity, start = self._freed.popleft()
            if segment := self._segments.get(identity):
                self._hot[segment.slab_size].append((segment, start))

    def _trim_later(self) -> None:
        if self._segments and self._trim_timer is None:
            self._trim_timer = self._loop.call_later(_TRIM_SECONDS, self._trim)

    def _trim(self) -> None:
        self._trim_timer, self._is_trim_due = None, False
        self._sort_freed()
        for size, slabs in self._warm.items():
            for segment, start in slabs:
                segment.empty(start)
            self._cold[size] += slabs
            slabs.clear()
        self._hot, self._warm = self._warm, self._hot
        if any(self._warm.values()):
            self._is_trim_due = True
            self._trim_later()

    def on_retired(self, segment: Segment) -> None:
        """A value that someone keeps holds its whole segment open, so the free slabs are emptied."""
        self._sort_freed()
        del self._segments[segment.id]
        for free in (self._hot, self._warm, self._cold):
            slabs = free[segment.slab_size]
            for start in [start for each, start in slabs if each is segment and free is not self._cold]:
                segment.empty(start)
            slabs[:] = [slab for slab in slabs if slab[0] is not segment]
        if not self._segments:
            if self._trim_timer is not None:
                self._trim_timer.cancel()
            self._trim_timer, self._is_trim_due = None, False
