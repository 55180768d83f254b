"""A reactor holds one loop's links, and decides when they are read and flushed.

Each turn reads the links, lets the owner work on what came, and flushes. That work never reads the links itself,
so frames are not dispatched in the middle of it. Only a task or a rank that keeps the loop from turning calls `check`.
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
from time import perf_counter
from typing import Final

from aiodag.serialization.values import Packer
from aiodag.transport.link import Link, OnFrame, OnLost, OnMessage, unexpected
from aiodag.transport.polling import Poller

TURN_SECONDS: Final = 1e-3
"""Work may go on for this long before tasks and timers get a turn of the loop."""

_FLUSH_TIMER_SECONDS: Final = 0.005
_HOLD_SECONDS: Final = 0.002
_PARTS: Final = 3
_POLLS_PER_TURN: Final = 32


class Reactor:
    def __init__(self, loop: asyncio.AbstractEventLoop, poll_seconds: float = 0) -> None:
        self.loop = loop
        self.packer = Packer()
        self.unflushed: set[Link] = set()
        self.checked_at = 0.0
        """The links were last read at this time, by `perf_counter`."""
        self.is_awake = False
        """It is true if another turn will come before the loop sleeps."""
        self.has_flush_timer = False
        self._context = contextvars.copy_context()
        """Its callbacks serve all requests, so they must not inherit the name of the one that woke them."""
        self._work: Callable[[], bool] | None = None
        self._tasks: Collection[object] | None = None
        self._links: dict[int, Link] = {}
        self._readable = select.poll()
        self.poller = Poller(poll_seconds, self._readable.poll)
        self._scratch = memoryview(bytearray(256 * 1024))
        self._is_scheduled = self._is_closed = False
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
        self._readable.register(sock, select.POLLIN)
        self._context.copy().run(self.loop.add_reader, sock.fileno(), self._turn, False)
        return link

    def disconnect(self, link: Link) -> None:
        if not link.closed:
            del self._links[link.fileno()]
            self._readable.unregister(link)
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
            self.loop.call_soon(self._turn, True, context=self._context)

    def flush(self) -> None:
        while self.unflushed:
            self.unflushed.pop().flush()

    def hold_or_flush(self, requests_in_flight: int) -> None:
        """The requests of one turn share writes. They leave in a few parts, so that no actor idles meanwhile."""
        self._held += 1
        now = perf_counter()
        if self._held * _PARTS >= requests_in_flight or now > self._flush_due_at:
            self._held, self._flush_due_at = 0, now + _HOLD_SECONDS
            while self.unflushed:
                self.unflushed.pop().flush()

    def check(self, timeout: float = 0) -> None:
        """Flushes and reads now. It is for a task or a rank that keeps the loop from turning."""
        self.flush()
        for descriptor, _ in self._readable.poll(max(timeout, 0) * 1000):
            if link := self._links.get(descriptor):
                self.wake()
                link.read(self._scratch)
        self.checked_at = perf_counter()

    def _turn(self, was_scheduled: bool) -> None:
        """Reads, works and flushes until the loop is needed. The loop calls it when a link stirs, or as scheduled."""
        self._is_scheduled &= not was_scheduled
        poller = self.poller
        may_sleep, polls, give_way_at = was_scheduled, 0, perf_counter() + TURN_SECONDS
        try:
            # A turn of the loop costs as much as a hop, so several polls share one.
            while polls < _POLLS_PER_TURN and self.checked_at < give_way_at:
                if may_sleep and not self.is_awake and not poller.pause(self._worked_at):
                    return
                # A reactor with no work of its own is woken only to flush. Reading first would delay its frames.
                events = [] if self.is_awake and was_scheduled and self._work is None else self._readable.poll(0)
                if events or self.is_awake:
                    self.is_awake = True
                    if events and perf_counter() < self._worked_at + poller.period:
                        poller.hits += 1
                    for descriptor, _ in events:
                        if link := self._links.get(descriptor):
                            link.read(self._scratch)
                    self.checked_at = perf_counter()
                    is_unfinished = self._work is not None and self._work()
                    while self.unflushed:
                        self.unflushed.pop().flush()
                    self.is_awake, self._held, self._worked_at = is_unfinished, 0, perf_counter()
                may_sleep, polls = True, polls + 1
                if not self.is_awake and (self._tasks is None or self._tasks):
                    break
            may_sleep = False
        finally:
            if (self.is_awake or not may_sleep) and not (self._is_scheduled or self._is_closed):
                self._is_scheduled = True  # A pending callback keeps the loop from sleeping.
                self.loop.call_soon(self._turn, True, context=self._context)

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
