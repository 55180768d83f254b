"""A channel carries one stream of one request along one edge: a writer at one end, an inbox at the other.

Invariants:
- Every reader sees every item once, in order, until it leaves.
- An item counts against the writer's capacity until every reader has finished with it, which a reader shows
  by asking for the next. Capacity belongs to the channel, so a stalled reader holds up no other channel.
- Finished, broken and closed are different things. A finished stream ends iteration, a broken one raises,
  and a closed one, whose readers have all left, drops what is written.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final, Protocol, Self

from aiodag.clock import perf_counter
from aiodag.protocol.frames import BEGIN, CLOSE, CREDIT, END
from aiodag.serialization.values import Packed, Packer, Payload, size_of, unpack
from aiodag.transport.link import Link

CAPACITY: Final = 64
"""A writer may get this many small items ahead of its readers."""
_ITEM_BYTES: Final = 128 << 10
CREDIT_BYTES: Final = CAPACITY * _ITEM_BYTES
"""A writer may get this many bytes ahead. An item's size is rounded up to a multiple of `_ITEM_BYTES`."""

Address = tuple[bytes, int, int]
"""A channel's address is a route, a request and an edge."""


def _cost(size: int) -> int:
    return (1 + size // _ITEM_BYTES) * _ITEM_BYTES


class Sender(Protocol):
    """This is the sending side of a link, or what stands in for it on an edge with a tensor transport."""

    packer: Packer

    def send(
        self, kind: int, route: bytes, request: int, edge: int = 0, amount: int = 0, packed: Packed = b""
    ) -> int: ...

    def send_item(self, address: Any, packed: Packed) -> int: ...


class BrokenOff(Exception):
    """The stream's producer, or one before it, has failed. The client has been told why."""


class Skipped(BaseException):
    """The stream's generator was skipped. It passes through a method that reads the stream, which is skipped too."""


FINISHED, BROKEN_OFF, SKIPPED = range(3)
"""A stream ends in one of these ways."""


Break = BaseException | type[BaseException]
"""A class is best. An instance that is kept would keep its traceback too, and with that its reader's arguments."""


def ending_error(ending: int) -> Break | None:
    return BrokenOff if ending == BROKEN_OFF else Skipped if ending == SKIPPED else None


class _Signal:
    """Wakes the tasks that wait on it, like an asyncio.Event that has no flag."""

    def __init__(self) -> None:
        self.waiters: list[asyncio.Future[None]] = []

    async def wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self.waiters.append(waiter)
        try:
            await waiter
        finally:
            self.waiters.remove(waiter)

    def wake(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)


class Writer:
    def __init__(self, capacity: int) -> None:
        self._credits = capacity
        self._room = _Signal()
        self.has_no_readers = False
        self.on_readers_closed: Callable[[], None] | None = None

    def begin(self) -> None:
        """Say that the producer has started."""

    def put(self, item: Any) -> bool:
        """Send `item` now, whether or not there is room. Gives True if none is left."""
        if self.has_no_readers:
            return False
        cost = self._send(item)  # A reader in this process may give credit back meanwhile.
        self._credits -= cost
        return self._credits <= 0

    def _send(self, item: Any) -> int:
        """Gives the item's cost."""
        raise NotImplementedError

    @property
    def full(self) -> bool:
        return self._credits <= 0 and not self.has_no_readers

    async def wait_for_room(self) -> None:
        while self.full:
            await self._room.wait()

    async def write(self, item: Any) -> None:
        """Send `item`, then wait until there is room for another. If this is cancelled, `item` was sent."""
        if self.put(item):
            await self.wait_for_room()

    def refund(self, credits: int) -> None:
        self._credits += credits
        self._room.wake()

    def close_readers(self) -> None:
        self.has_no_readers = True
        self._room.wake()
        if self.on_readers_closed is not None:
            self.on_readers_closed()

    def end(self, ending: int = FINISHED) -> None:
        raise NotImplementedError


class _Entry:
    def __init__(self, item: Any, cost: int, arrived_at: float, readers: int) -> None:
        self.item = item
        self.cost = cost
        self.arrived_at = arrived_at
        self.readers = readers
        """This many have not finished with it."""


class Inbox:
    """Shares out items among its readers, who must all be made before the first item."""

    def __init__(self, refund: Callable[[int], None], on_all_left: Callable[[], None]) -> None:
        self._refund = refund
        self._on_all_left = on_all_left
        self._readers: list[Reader] = []
        self._changed = _Signal()
        self.ended = False
        self._error: Break | None = None

    @property
    def has_unread(self) -> bool:
        return any(reader.entries for reader in self._readers)

    def reader(self) -> Reader:
        reader = Reader(self)
        self._readers.append(reader)
        return reader

    def put(self, items: Iterable[Any], cost_each: int = 1) -> None:
        now, readers = perf_counter(), self._readers
        for item in items:
            entry = _Entry(item, cost_each, now, len(readers))
            for reader in readers:
                reader.entries.append(entry)
        if self._changed.waiters:
            self._changed.wake()

    def end(self, error: Break | None = None) -> None:
        """Finish the stream or, with an `error`, break it. Readers first get what was put."""
        if not self.ended:
            self.ended = True
            self._error = error
            self._changed.wake()

    def _remove(self, reader: Reader) -> None:
        self._readers.remove(reader)
        self._changed.wake()
        if not self._readers and not self.ended:
            self._on_all_left()


class Reader:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self.entries: deque[_Entry] = deque()
        self._current: _Entry | None = None
        self.arrived_at = 0.0
        """The item that was last taken arrived at this time."""
        self._left = False
        self.has_missed_items = False
        """It has left before it had read the whole of a finished stream."""

    async def read(self) -> Any:
        """Gives the next item, or raises StopAsyncIteration. If this is cancelled, no item is lost."""
        if not (self.entries or await self.wait()):
            raise StopAsyncIteration
        return self.take()

    async def wait(self) -> bool:
        """Waits until there is an item to `take`. Gives False if the stream has ended instead."""
        self.finish_item()
        inbox = self._inbox
        while not self.entries:
            if inbox._error is not None and not self._left:
                raise inbox._error
            if inbox.ended or self._left:
                return False
            await inbox._changed.wait()
        return True

    def take(self) -> Any:
        self.finish_item()
        entry = self._current = self.entries.popleft()
        self.arrived_at = entry.arrived_at
        return entry.item

    def take_all(self) -> list[Any]:
        self.finish_item()
        return [self.take() for _ in range(len(self.entries))]

    def __anext__(self) -> Awaitable[Any]:
        return self.read()

    def __aiter__(self) -> Self:
        return self

    @property
    def by_reference(self) -> bool:
        """Says whether items come by reference, so that reading the next lets the writer change this one."""
        return not isinstance(self._inbox, LinkInbox)

    def finish_item(self) -> None:
        if (entry := self._current) is not None:
            self._current = None
            entry.readers -= 1
            if not (entry.readers or self._inbox.ended):
                self._inbox._refund(entry.cost)

    def leave(self) -> None:
        """Stop counting as a reader. Safe to repeat."""
        if not self._left:
            self._left = True
            self.has_missed_items = bool(self.entries) or not self._inbox.ended or self._inbox._error is not None
            self._inbox._remove(self)
            self.take_all()
            self.finish_item()


class LocalWriter(Writer):
    """Both ends are in one process, and items pass by reference.

    With a capacity of 1 the writer resumes only once the readers are done with an item, as a generator
    would, so it may reuse the object.
    """

    def __init__(self, capacity: int = 1) -> None:
        super().__init__(capacity)
        self.inbox = Inbox(self.refund, self.close_readers)

    def _send(self, item: Any) -> int:
        self.inbox.put([item])
        return 1

    def end(self, ending: int = FINISHED) -> None:
        self.inbox.end(ending_error(ending))


class SizedWriter(LocalWriter):
    """It takes items that have been copied already, each with its size. It may get as far ahead as over a link."""

    def __init__(self) -> None:
        super().__init__(CREDIT_BYTES)

    def _send(self, item: Any) -> int:
        parts, size = item
        self.inbox.put([parts], cost := _cost(size))
        return cost


class LinkWriter(Writer):
    """The sending end over a link takes packed items. CREDIT goes to `refund`, and CLOSE to `close_readers`."""

    def __init__(self, link: Link | Sender, address: Address, sent_bytes: dict[int, int]) -> None:
        super().__init__(CREDIT_BYTES)
        self._sent_bytes = sent_bytes
        self._link = link
        self._address: Any = address
        self._edge = address[2]

    def _send(self, item: Any) -> int:
        size = self._link.send_item(self._address, item)
        self._sent_bytes[self._edge] += size
        return _cost(size)

    def begin(self) -> None:
        self._link.send(BEGIN, self._address[0], self._address[1], self._edge)

    def end(self, ending: int = FINISHED) -> None:
        self._link.send(END, self._address[0], self._address[1], self._edge, ending)


class LinkInbox(Inbox):
    """This is the receiving end of a link. Its owner calls `on_begin`, `receive` and `end` as the frames come."""

    def __init__(self) -> None:
        super().__init__(self._save_up, self._send_close)
        self._link: Link | Sender | None = None
        self._saved = 0
        self._unread = 0

    def attach(self, link: Link | Sender, address: Address) -> Self:
        """Call it before the first frame. Readers may come and go earlier, before the writer's place is known."""
        self._link = link
        self._address = address
        return self

    def _send_close(self) -> None:
        if self._link is not None:
            self._link.send(CLOSE, *self._address)

    @property
    def full(self) -> bool:
        """Says whether the writer has to wait for a reader."""
        return self._unread >= CREDIT_BYTES

    def on_begin(self) -> None:
        # The first CLOSE may have reached the writer's actor before anything else about this request.
        if not self._readers:
            self._on_all_left()

    def receive(self, payloads: list[Payload]) -> None:
        """Takes one frame's items. They cost the same, because only small ones share a frame."""
        if self._readers:
            cost_each = _cost(size_of(payloads[0]))
            self._unread += cost_each * len(payloads)
            self.put(map(unpack, payloads), cost_each)

    def pass_through(self, payloads: list[Payload]) -> Iterable[Any]:
        """Takes one frame's items, which are read as they arrive."""
        cost = _cost(size_of(payloads[0])) * len(payloads)
        self._unread += cost
        self._save_up(cost)
        return map(unpack, payloads)

    def _save_up(self, credits: int) -> None:
        # Less than half is ever held back, so a writer that waits always has an unread item out.
        self._saved += credits
        if self._saved >= CREDIT_BYTES // 2 and self._link is not None:
            self._link.send(CREDIT, *self._address, self._saved)
            self._unread -= self._saved
            self._saved = 0
