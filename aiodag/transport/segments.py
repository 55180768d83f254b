"""A *segment* is shared memory for large values. It is cut into *slabs* of one size, a power of two.

Pages that were never written cost nothing, so rounding up wastes only address space.

Invariants:
- A slab that is in use has one *holder*. Its maker gives it to a receiver, which may hand it on to another, as
  it is or with a new value in it.
- Only the holder frees a slab, once no view of it is left. The news goes back along the links by which each process
  first learnt of the segment, so it ends at the maker.
- If a link that knows a segment closes, some of its slabs may never be freed. So every process *retires* the segment.
  No slab of it is used again, and each holder empties its own. That is why a value survives its earlier holders.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from mypy_extensions import mypyc_attr

from aiodag.transport.buffers import export
from aiodag.transport.forks import shared_values
from aiodag.transport.mapping import address_of, map_shared


class RetirementListener(Protocol):
    def on_retired(self, segment: Segment) -> None: ...


class Segment:
    """Each reactor maps a segment once, however many of its links bring slabs of it."""

    def __init__(self, identity: int, memory: mmap.mmap, slab_size: int, on_free: Callable[[int, int], None]) -> None:
        """`on_free` is given the id and a slab's offset, on any thread."""
        self.id = identity
        self.memory = memory
        self.address = address_of(memory)
        self.slab_size = slab_size
        self.descriptor: int | None = None
        """Without this, its slabs cannot be handed on."""
        self.listeners: set[RetirementListener] = set()
        self.pid = os.getpid()
        self._on_free: Callable[[int, int], None] | None = on_free
        """It is None once the segment is retired."""

    def free(self, start: int) -> None:
        """Any thread may call it."""
        if (on_free := self._on_free) is None:
            self.empty(start)
        else:
            on_free(self.id, start)

    def empty(self, start: int) -> None:
        """Gives a slab's pages back to the kernel."""
        if os.getpid() == self.pid:  # What a forked child takes for free, its parent may be using.
            self.memory.madvise(mmap.MADV_REMOVE, start, self.slab_size)

    def retire(self) -> None:
        """It is unmapped once no view of it is left."""
        # The callback leads to the link, and from there to an actor that may keep an array of this segment. The
        # collector cannot see inside an array, so it would never free that cycle.
        self._on_free = None
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
        while self.listeners:
            self.listeners.pop().on_retired(self)


@mypyc_attr(weakrefs=True)
class Slab:
    """This process holds the slab for as long as this object lives. Every view of the slab keeps it alive."""

    def __init__(self, segment: Segment, start: int, size: int, shared: SharedMemory) -> None:
        """It is listed in `shared.slabs` while it is held, if it could be handed on."""
        self.segment = segment
        self.start = start
        self._size = size
        self._exporter: Callable[[], object] = object
        self._is_held = True
        self._shared = shared
        shared_values[segment.memory, start, size] = []
        if segment.descriptor is not None:
            shared.slabs[segment.address + start] = weakref.ref(self)

    def __len__(self) -> int:
        return self._size

    def lend(self) -> memoryview:
        """Gives the view from which all of the user's are derived. Call it once."""
        view = export(self.segment.memory, self.start, self._size, self)
        self._exporter = weakref.ref(view.obj)
        return view

    @property
    def is_visible(self) -> bool:
        """Says whether any array, tensor or view in this process can still reach its bytes."""
        return self._exporter() is not None

    def read(self) -> memoryview:
        return export(self.segment.memory, self.start, self._size, self)

    def give_up(self) -> None:
        self._is_held = False
        self._shared.slabs.pop(self.segment.address + self.start, None)
        del shared_values[self.segment.memory, self.start, self._size]

    def __del__(self) -> None:
        # In a forked child only a copy has died, and the parent still uses the slab.
        if self._is_held and os.getpid() == self.segment.pid:
            self.give_up()
            self._shared.release(self.segment, self.start)


class SharedMemory:
    """This holds the segments that one reactor's links know, and the slabs that it could hand on."""

    def __init__(self, hands_on: bool) -> None:
        self.segments: dict[int, Segment] = {}
        self.slabs: dict[int, weakref.ref[Slab]] = {}
        """They are kept by address."""
        self._hands_on = hands_on
        self._spares: list[tuple[Segment, int]] = []
        self._collecting_thread = 0

    def collect_spares(self) -> None:
        """Until `free_spares`, a slab whose last view this thread drops is held on to, for a new value."""
        self._collecting_thread = threading.get_ident()

    def release(self, segment: Segment, start: int) -> None:
        """No view of this slab is left. Any thread may call it."""
        if self._collecting_thread == threading.get_ident():
            self._spares.append((segment, start))
        else:
            segment.free(start)

    def take_spare(self, slab_size: int, share: Callable[[Segment], bool]) -> tuple[Segment, int] | None:
        """`share` makes a segment known to the new holder, and says whether it could."""
        for index, (segment, _) in enumerate(self._spares):
            if segment.slab_size == slab_size and share(segment):
                return self._spares.pop(index)
        return None

    def free_spares(self) -> None:
        self._collecting_thread = 0
        while self._spares:
            segment, start = self._spares.pop()
            segment.free(start)

    def add(self, segment: Segment) -> Segment:
        self.segments[segment.id] = segment
        segment.listeners.add(self)
        return segment

    def on_retired(self, segment: Segment) -> None:
        del self.segments[segment.id]

    def adopt(self, identity: int, slab_size: int, descriptor: int, on_free: Callable[[int, int], None]) -> Segment:
        """Takes a segment that a link has brought, and its descriptor."""
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(os.close, descriptor)
            segment = self.segments.get(identity) or self.add(
                Segment(identity, map_shared(descriptor), slab_size, on_free)
            )
            # A new descriptor has the lowest free number. So handing on never takes the last ones, which links need.
            is_spare = descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
            if self._hands_on and is_spare and segment.descriptor is None:
                segment.descriptor = descriptor
                unless_kept.pop_all()
        return segment
