"""Writes to sockets without ever blocking the loop, and keeps sockets out of forked children."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any, Final

from aiodag.transport.buffers import pool

_MOST_PARTS: Final = 512

_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_private(sock: socket.socket) -> socket.socket:
    """A closed socket is how a peer learns of a death, so no child of this process may hold it open."""
    sock.set_inheritable(False)
    _private.add(sock)
    return sock


def _close_private_sockets() -> None:
    for sock in list(_private):
        sock.close()


os.register_at_fork(after_in_child=_close_private_sockets)


def _joined(parts: deque[memoryview]) -> memoryview:
    whole, offset = pool.take(sum(map(len, parts))), 0
    for part in parts:
        whole[offset : offset + len(part)] = part
        offset += len(part)
    return whole


class Backlog:
    """Holds what a non-blocking socket has no room for. A thread writes that, even while a `def` blocks the loop.

    Hold `lock` around `send`. Once the peer is gone, data is dropped: the reading side reports the loss.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.lock = threading.Lock()
        self.waiting: deque[tuple[bytes | memoryview, int | None]] = deque()
        self._thread: threading.Thread | None = None
        self.error: OSError | None = None

    def send(self, data: bytes | memoryview, descriptor: int | None = None) -> None:
        """`descriptor` crosses with the data, and is then closed here."""
        if self.waiting:
            self.waiting.append((data, descriptor))
        elif rest := self._send_some(data, descriptor):
            self.waiting.append(rest)
            self._thread = threading.Thread(target=self._send_waiting, name="aiodag-sender", daemon=True)
            self._thread.start()

    def send_lent(self, parts: Iterable[Any]) -> None:
        """The kernel reads the parts where they are. Only what it has no room for now is copied, to follow."""
        rest = deque(view for part in parts if (view := memoryview(part)))
        with self.lock:
            try:
                with contextlib.suppress(BlockingIOError):
                    while rest and not self.waiting:
                        sent = self._socket.sendmsg(islice(rest, _MOST_PARTS))
                        while rest and sent >= len(rest[0]):
                            sent -= len(rest.popleft())
                        if sent:
                            rest[0] = rest[0][sent:]
                if rest:
                    self.send(_joined(rest))
            except OSError as error:  # Half a value may have gone, so nothing can follow it.
                self.fail(error)

    def _send_some(
        self, data: bytes | memoryview, descriptor: int | None
    ) -> tuple[bytes | memoryview, int | None] | None:
        try:
            sent = (
                self._socket.send(data) if descriptor is None else socket.send_fds(self._socket, [data], [descriptor])
            )
        except BlockingIOError:
            return data, descriptor
        except OSError as error:
            sent = len(data)
            self.fail(error)
        if descriptor is not None:
            os.close(descriptor)
        return None if sent == len(data) else (memoryview(data)[sent:], None)

    def _send_waiting(self) -> None:
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        while True:
            writable.poll()
            with self.lock:
                if rest := self._send_some(*self.waiting.popleft()):
                    self.waiting.appendleft(rest)
                if not self.waiting:
                    return

    def fail(self, error: OSError) -> None:
        self.error = self.error or error.with_traceback(None)
        self.shut_down()

    def shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self, timeout: float | None = None) -> None:
        """Block until everything has been written."""
        if self._thread is not None:
            self._thread.join(timeout)

    def close(self) -> None:
        self.shut_down()
        self.wait()
        with self.lock:
            self._socket.close()
