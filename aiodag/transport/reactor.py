"""A reactor holds one loop's links, and decides when they are read and flushed.

Each turn reads the links, lets the owner work on what came, and flushes. That work never reads the links itself,
so frames are not dispatched in the middle of it. Only a task or a rank that keeps the loop from turning calls `check`.

The loop watches every socket, but cannot watch a ring. So either another turn is due, or each ring's writer has been
asked for a wake-up.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import select
import socket
import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Final

from aiodag.clock import perf_counter
from aiodag.transport import rings
from aiodag.transport.link import Link, OnFrame, OnLost, OnMessage, Owner, unexpected
from aiodag.transport.polling import Poller

if TYPE_CHECKING:
    from aiodag.transport._ring import Ring

TURN_SECONDS: Final = 1e-3
"""Work may go on for this long before tasks and timers get a turn of the loop."""

_FLUSH_TIMER_SECONDS: Final = 0.005
_HOLD_SECONDS: Final = 0.002
_WRITES_PER_BURST: Final = 3
_POLLS_PER_TURN: Final = 32


class Reactor(Owner):
    def __init__(self, loop: asyncio.AbstractEventLoop, poll_seconds: float = 0, *, hands_on: bool = False) -> None:
        """With `hands_on`, it keeps the descriptors that it needs to hand received slabs on."""
        super().__init__(loop, hands_on)
        self.checked_at = 0.0
        """The links were last read at this time, by `perf_counter`."""
        self.has_flush_timer = False
        self._context = contextvars.copy_context()
        """Its callbacks serve all requests, so they must not inherit the name of the one that woke them."""
        self._work: Callable[[], bool] | None = None
        self._tasks: Collection[object] | None = None
        self._links: dict[int, Link] = {}
        self._sockets = select.poll()
        self._polled: set[Link] = set()
        """These links take data frames and have no ring, so a turn looks at the sockets too."""
        self._ring_links: list[Link] = []
        self._rings: list[Ring] = []
        """Both lists are replaced when they change, because a link may close while they are being read."""
        self.poller = Poller(poll_seconds, self._has_input)
        self._call_soon, self._scheduled_turn = loop.call_soon, self._take_scheduled_turn
        self._is_scheduled = self._is_closed = self._is_asleep = False
        self._worked_at = self._flush_due_at = 0.0
        self._held = 0
        self._flush_thread: threading.Thread | None = None
        self._flush_timer_set = threading.Event()

    def drive(self, work: Callable[[], bool], tasks: Collection[object] | None = None) -> None:
        """`work` gives True if some is left. While `tasks` is empty, the reactor may poll without turning the loop."""
        self._work, self._tasks = work, tasks

    def connect(
        self,
        sock: socket.socket,
        on_lost: OnLost,
        *,
        peer: int = 0,
        on_frame: OnFrame = unexpected,
        on_message: OnMessage = unexpected,
    ) -> Link:
        link = self._links[sock.fileno()] = Link(self, sock, peer, on_lost, on_frame, on_message)
        self._sockets.register(sock, select.POLLIN)
        if link.takes_frames:
            self._polled.add(link)
        self._context.copy().run(self.loop.add_reader, sock.fileno(), self._on_readable, link)
        return link

    def watch_ring(self, link: Link) -> None:
        self._polled.discard(link)
        self._set_ring_links([*self._ring_links, link])
        self.wake()

    def _set_ring_links(self, links: list[Link]) -> None:
        self._ring_links, self._rings = links, [link.ring for link in links if link.ring is not None]

    def disconnect(self, link: Link) -> None:
        if not link.closed:
            del self._links[link.fileno()]
            self._sockets.unregister(link)
            self._polled.discard(link)
            if link.ring is not None:
                self._set_ring_links([each for each in self._ring_links if each is not link])
            self.loop.remove_reader(link.fileno())
            link.close()

    def close(self) -> None:
        self._is_closed = True
        self._flush_timer_set.set()
        for link in list(self._links.values()):
            self.disconnect(link)

    def post(self, callback: Callable[..., object], *arguments: object) -> None:
        """Has the loop make this call and then take a turn. Any thread may call it."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._run_posted, callback, arguments, context=self._context)

    def _run_posted(self, callback: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self.wake()
        callback(*arguments)

    def wake(self) -> None:
        self.is_awake = True
        if not self._is_scheduled:
            self._is_scheduled = True
            self._call_soon(self._scheduled_turn, context=self._context)

    def flush(self) -> None:
        while self.unflushed:
            self.unflushed.pop().flush()

    def hold_or_flush(self, requests_in_flight: int) -> None:
        """The requests of one turn share writes. They leave in a few parts, so that no actor idles meanwhile."""
        self._held += 1
        now = perf_counter()
        if self._held * _WRITES_PER_BURST >= requests_in_flight or now > self._flush_due_at:
            self._held, self._flush_due_at = 0, now + _HOLD_SECONDS
            self.flush()

    def check(self, timeout: float = 0) -> None:
        """Flushes and reads now. It is for a task or a rank that keeps the loop from turning."""
        self.flush()
        if timeout > 0 and not self._fall_asleep():
            timeout = 0.0
        has_read = self._read_sockets(max(timeout, 0.0))
        if self._read_rings() or has_read:
            self.wake()
        self.checked_at = perf_counter()

    def _has_input(self) -> bool:
        return self._has_ring_input() or bool(self._polled and self._sockets.poll(0))

    def _has_ring_input(self) -> bool:
        return bool(self._rings) and rings.next_readable(self._rings, 0) >= 0

    def _read_sockets(self, timeout: float) -> bool:
        events = self._sockets.poll(timeout * 1000)
        for descriptor, _ in events:
            if (link := self._links.get(descriptor)) is not None:
                link.read()
        return bool(events)

    def _read_rings(self) -> bool:
        links, watched = self._ring_links, self._rings
        index = rings.next_readable(watched, 0) if watched else -1
        has_read = index >= 0
        while index >= 0:
            links[index].read_ring()
            index = rings.next_readable(watched, index + 1)
        return has_read

    def _fall_asleep(self) -> bool:
        """Gives False if a ring has something to read after all."""
        self._is_asleep = True
        return not self._rings or rings.announce_sleep(self._rings) < 0

    def _on_readable(self, link: Link) -> None:
        try:
            # Frames go ahead of the wake-up that announced them, which keeps the socket readable. It is deferred only
            # once, because the socket may also be reporting a death.
            link.is_read_deferred = link.ring is not None and not link.is_read_deferred and self._has_ring_input()
            if not (link.is_read_deferred or link in self._polled):
                self.is_awake = True
                link.read()
        finally:
            self._turn(was_scheduled=False)
            # uvloop reports a socket that was reset only once, however much of it is unread.
            while link.has_hung_up():
                self.wake()
                link.read()

    def _take_scheduled_turn(self) -> None:
        self._is_scheduled = False
        self._turn(was_scheduled=True)

    def _turn(self, was_scheduled: bool) -> None:
        """Reads, works and flushes until the loop is needed."""
        if self._is_asleep and self._rings:
            rings.announce_waking(self._rings)
        self._is_asleep = False
        poller = self.poller
        may_sleep, polls, give_way_at = was_scheduled, 0, perf_counter() + TURN_SECONDS
        try:
            # A turn of the loop costs as much as a hop, so several polls share one.
            while polls < _POLLS_PER_TURN and self.checked_at < give_way_at:
                if may_sleep and not (self.is_awake or self._has_ring_input() or poller.pause(self._worked_at)):
                    return
                # A reactor with no work of its own is woken only to flush. A system call would delay its frames.
                only_flushes = self.is_awake and was_scheduled and self._work is None
                has_read = bool(self._polled) and not only_flushes and self._read_sockets(0)
                has_read = (bool(self._rings) and self._read_rings()) or has_read
                if has_read or self.is_awake:
                    self.is_awake, self.checked_at = True, perf_counter()
                    if has_read and self.checked_at < self._worked_at + poller.period:
                        poller.hits += 1
                    is_unfinished = self._work is not None and self._work()
                    self.flush()
                    self.is_awake, self._held, self._worked_at = is_unfinished, 0, perf_counter()
                may_sleep, polls = True, polls + 1
                if not self.is_awake and (self._tasks is None or self._tasks):
                    break
            may_sleep = False
        finally:
            is_due = self._is_scheduled or self._is_closed
            if not (is_due or (may_sleep and not self.is_awake and self._fall_asleep())):
                self._is_scheduled = True  # A pending callback keeps the loop from sleeping.
                self._call_soon(self._scheduled_turn, context=self._context)

    def set_flush_timer(self) -> None:
        """Has a thread flush within milliseconds, in case the code about to run is not as quick as expected."""
        if not self.has_flush_timer:
            self.has_flush_timer = True
            self._flush_timer_set.set()
            if self._flush_thread is None:
                self._flush_thread = threading.Thread(target=self._flush_late, name="aiodag-flush", daemon=True)
                self._flush_thread.start()

    def _flush_late(self) -> None:
        while not self._is_closed:
            self._flush_timer_set.wait()
            time.sleep(_FLUSH_TIMER_SECONDS)
            self._flush_timer_set.clear()
            self.has_flush_timer = False
            for link in list(self._links.values()):
                link.flush()
