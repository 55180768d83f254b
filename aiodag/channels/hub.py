"""A hub holds one loop's links, and decides when they are read and flushed."""

from __future__ import annotations

import asyncio
import contextvars
import select
import socket
import threading
import time
from time import perf_counter
from typing import Any, Protocol

from aiodag.channels.link import Link
from aiodag.channels.polling import Poller
from aiodag.channels.values import Packer

_BACKSTOP_SECONDS = 0.005
_HOLD_SECONDS = 0.002
_PARTS = 3
_POLLS_PER_TURN = 32


class Endpoint(Protocol):
    """What a hub delivers to: the caller, or an actor."""

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        """Must not read the links."""

    def on_lost(self, link: Link, error: Exception | None) -> None:
        """The link has closed: its peer is gone or, with an `error`, a frame could not be handled."""

    def work(self) -> bool:
        """Do what the frames made ready. True if some is left for the loop's next turn."""

    def needs_loop(self) -> bool:
        """Whether tasks may be waiting for the loop to turn."""


class Hub:
    def __init__(self, endpoint: Endpoint, poll_window: float) -> None:
        self.endpoint = endpoint
        self.loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        """For callbacks that serve all requests, and must not inherit the name of the one that woke them."""
        self.packer = Packer()
        self.unflushed: set[Link] = set()
        self.checked_at = 0.0
        self._flush_due_at = 0.0
        self._held = 0
        self._links: dict[int, Link] = {}
        self._readable = select.poll()
        self._scratch = memoryview(bytearray(256 * 1024))
        self._poller = Poller(poll_window)
        self._turning = False
        self.awake = False
        """Whether the endpoint will work, and the links be flushed, before the loop sleeps."""
        self._backstop_thread: threading.Thread | None = None
        self._backstop_set = threading.Event()
        self.has_backstop = False
        self._closed = False

    @property
    def polling_seconds(self) -> float:
        return self._poller.most_seconds

    def connect(self, sock: socket.socket) -> Link:
        link = self._links[sock.fileno()] = Link(self, sock)
        self._readable.register(link, select.POLLIN)
        self.loop.add_reader(link.fileno(), self._on_readable, link)
        return link

    def disconnect(self, link: Link) -> None:
        if not link.closed:
            del self._links[link.fileno()]
            self._readable.unregister(link)
            self.loop.remove_reader(link.fileno())
            link.close()

    def close(self) -> None:
        self._closed = True
        self._backstop_set.set()
        for link in list(self._links.values()):
            self.disconnect(link)

    def wake(self) -> None:
        """Have the endpoint work, and the links flushed, before the loop sleeps."""
        self.awake = True
        self._turn_soon()

    def _turn_soon(self) -> None:
        if not self._turning:
            self._turning = True
            self.loop.call_soon(self._turn, context=self._context)

    def flush(self) -> None:
        self._held = 0
        while self.unflushed:
            self.unflushed.pop().flush()

    def hold_or_flush(self, requests_in_flight: int) -> None:
        """After a request is sent. Those of one turn share writes, but leave in parts, so that no actor idles."""
        self._held += 1
        now = perf_counter()
        if self._held * _PARTS >= requests_in_flight or now > self._flush_due_at:
            self._flush_due_at = now + _HOLD_SECONDS
            self.flush()

    def check(self) -> None:
        """Flush and read now, for an endpoint that has kept the loop from turning."""
        self.flush()
        self._read_all(self._readable.poll(0))

    def wait(self, timeout: float | None) -> None:
        """Like `check`, but blocks until a link stirs."""
        self.flush()
        self._read_all(self._readable.poll(None if timeout is None else max(timeout, 0) * 1000))

    def _read_all(self, events: list[tuple[int, int]]) -> None:
        for descriptor, _ in events:
            if link := self._links.get(descriptor):
                self._read(link)
        self.checked_at = perf_counter()

    def set_backstop(self) -> None:
        """Have a thread flush within milliseconds, in case the code about to run is not as quick as expected."""
        if not self.has_backstop:
            self.has_backstop = True
            self._backstop_set.set()
            if self._backstop_thread is None:
                self._backstop_thread = threading.Thread(target=self._flush_late, name="aiodag-backstop", daemon=True)
                self._backstop_thread.start()

    def _flush_late(self) -> None:
        while not self._closed:
            self._backstop_set.wait()
            time.sleep(_BACKSTOP_SECONDS)
            self._backstop_set.clear()
            self.has_backstop = False
            for link in list(self._links.values()):
                link.flush()

    def _on_readable(self, link: Link) -> None:
        self.awake = True
        try:
            self._poller.on_arrival()
            self._read(link)
            self._work()
        finally:
            self._turn_soon()

    def _work(self) -> None:
        unfinished = self.endpoint.work()
        self.flush()
        self.awake = unfinished
        self._poller.open_window()

    def _read(self, link: Link) -> None:
        error = None
        try:
            if link.closed or link.read(self._scratch):
                return
        except Exception as caught:
            # Frames may have been lost with it. A closed link fails requests; a damaged one would hang them.
            error = caught
        self.disconnect(link)
        self.endpoint.on_lost(link, error)

    def _turn(self) -> None:
        self._turning = False
        polling = True
        try:
            if self.awake:
                self._work()
            else:
                polling = self._poll()
        finally:
            if polling and not self._closed:
                self._turn_soon()  # A pending callback keeps the loop from sleeping.

    def _poll(self) -> bool:
        """False once the loop should sleep. A turn of the loop costs as much as a hop, so few are taken."""
        for _ in range(_POLLS_PER_TURN):
            if not self._poller.pause():
                return False
            if events := self._readable.poll(0):
                self.awake = True
                self._poller.on_arrival()
                self._read_all(events)
                self._work()
            if self.awake or self.endpoint.needs_loop():
                break
        return True
