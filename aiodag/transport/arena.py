"""An arena carries one link's large values through shared memory, and tracks the segments that both its ends know.

Each large part of a value has a slab of its own, so that a part which is kept holds no other in memory.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from aiodag.protocol.frames import ProtocolError
from aiodag.protocol.messages import AddSegment, DropSegment, FreeSlab, Message, RetireSegment
from aiodag.serialization.values import Unmapped
from aiodag.transport.allocator import Allocator
from aiodag.transport.buffers import round_up
from aiodag.transport.segments import Segment, SharedMemory, Slab

AVAILABLE = hasattr(os, "memfd_create")


class Arena:
    def __init__(
        self, shared: SharedMemory, tell: Callable[[Message], None], send_descriptor: Callable[[Message, int], None]
    ) -> None:
        """Any thread may call `tell`. `send_descriptor` closes the descriptor."""
        self._shared = shared
        self._tell = tell
        self._send_descriptor = send_descriptor
        self._allocator: Allocator | None = None
        self._sent: dict[int, Segment] = {}
        self._received: dict[int, Segment | None] = {}
        """A segment stays here until its sender drops it, because its slabs may be on their way. None is unmapped."""

    def store(self, pieces: list[Any], length: int) -> tuple[int, int] | None:
        """Copies the pieces into a slab, and gives its segment's id and its offset.

        Gives None if there is no shared memory, or no descriptor for more of it.
        """
        if not AVAILABLE:
            return None
        self._allocator = self._allocator or Allocator(lambda new, file: self._announce(self._shared.add(new), file))
        size = round_up(length)
        try:
            segment, start = self._shared.take_spare(size, self._share) or self._allocator.take(size)
        except OSError:
            return None
        if segment.pid != os.getpid():  # What a forked child takes for free, its parent may be using.
            return None
        segment.memory.seek(start)
        for piece in pieces:
            segment.memory.write(piece)
        return segment.id, start

    def hand_on(self, slab: Slab) -> bool:
        """Makes the peer the slab's holder. Gives False if the slab has to be copied instead."""
        if slab.is_visible or not self._share(slab.segment):
            return False
        slab.give_up()
        return True

    def _share(self, segment: Segment) -> bool:
        """Makes a received segment known to the peer. Gives False if it cannot."""
        if segment.descriptor is None:
            return False
        if segment.id not in self._sent:
            try:
                self._announce(segment, os.dup(segment.descriptor))
            except OSError:
                return False
        return True

    def _announce(self, segment: Segment, descriptor: int) -> None:
        self._sent[segment.id] = segment
        segment.listeners.add(self)
        self._send_descriptor(AddSegment(segment.id, segment.slab_size), descriptor)

    def view(self, identity: int, start: int, size: int) -> memoryview | Unmapped:
        if (segment := self._received.get(identity)) is None:
            if identity not in self._received:
                raise ProtocolError(f"there is no segment {identity}, so the link is damaged")
            return Unmapped(size)
        if start % segment.slab_size or not (0 <= start < len(segment.memory) and 0 < size <= segment.slab_size):
            raise ProtocolError(f"no slab has {size} bytes at {start}, so the link is damaged")
        return Slab(segment, start, size, self._shared).lend()

    def on_message(self, message: Message, take_descriptor: Callable[[], int]) -> None:
        match message:
            case FreeSlab():
                if segment := self._sent.get(message.segment):
                    segment.free(message.start)
            case AddSegment():
                self._add(message, take_descriptor)
            case RetireSegment():
                if segment := self._sent.get(message.segment):
                    segment.retire()
            case DropSegment():
                if segment := self._received.pop(message.segment, None):
                    segment.retire()
            case _:
                raise ProtocolError(f"this link does not take {message}")

    def _add(self, message: AddSegment, take_descriptor: Callable[[], int]) -> None:
        try:
            segment = self._shared.adopt(message.segment, message.slab_size, take_descriptor(), self._on_free)
        except OSError:  # That fails only the values in this segment.
            self._received[message.segment] = None
            self._tell(RetireSegment(message.segment))
        else:
            self._received[segment.id] = segment
            segment.listeners.add(self)

    def _on_free(self, segment: int, start: int) -> None:
        self._tell(FreeSlab(segment, start))

    def on_retired(self, segment: Segment) -> None:
        if self._sent.get(segment.id) is segment:
            del self._sent[segment.id]
            self._tell(DropSegment(segment.id))
        if self._received.get(segment.id) is segment:
            self._tell(RetireSegment(segment.id))

    def close(self) -> None:
        known = [*self._sent.values(), *filter(None, self._received.values())]
        self._sent, self._received = {}, {}
        for segment in known:
            segment.retire()
