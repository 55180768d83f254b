"""Writes a link's bytes, to its socket or its ring, without ever blocking the loop."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any, Final

from aiodag.transport.buffers import pool

if TYPE_CHECKING:
    from aiodag.transport._ring import Ring

_MOST_PARTS: Final = 512
_SIGNAL: Final = b"\0"
"""Once a ring has the frames, the socket carries only this byte: to wake the reader, or to bring a descriptor."""


def _joined(parts: deque[memoryview]) -> memoryview:
    whole, offset = pool.take(sum(map(len, parts))), 0
    for part in parts:
        whole[offset : offset + len(part)] = part
        offset += len(part)
    return whole


class _Write:
    """These bytes wait for room in the ring or, if there is none, in the socket."""

    def __init__(self, data: Any, descriptor: int | None, ring: Ring | None) -> None:
        self.data = data
        self.descriptor = descriptor
        self.ring = ring


class Backlog:
    """Holds what there is no room for. A thread writes that, even while a `def` blocks the loop.

    Hold `lock` around `send`. Once the peer is gone, data is dropped: the reading side reports the loss.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.lock = threading.Lock()
        self.ring: Ring | None = None
        """Once it is set, it takes all further bytes."""
        self.error: Exception | None = None
        self._waiting: deque[_Write] = deque()
        self._thread: threading.Thread | None = None

    def send(self, data: Any, descriptor: int | None = None) -> None:
        """`descriptor` arrives no later than the data, and is then closed here."""
        sent, ring = 0, self.ring
        if descriptor is None and self._thread is None:
            sent = self._write(data, ring)
            if sent == len(data):
                return
        write = _Write(memoryview(data)[sent:], descriptor, ring)
        if self._thread is not None:
            self._waiting.append(write)
        elif not self._advance(write):
            self._waiting.append(write)
            self._thread = threading.Thread(target=self._send_waiting, name="aiodag-sender", daemon=True)
            self._thread.start()

    def send_lent(self, parts: Iterable[Any]) -> None:
        """The kernel reads the parts where they are. Only what it has no room for now is copied, to follow."""
        rest = deque([view for part in parts if (view := memoryview(part))])
        with self.lock:
            try:
                with contextlib.suppress(BlockingIOError):
                    while rest and self._thread is None and self.ring is None:
                        sent = self._socket.sendmsg(islice(rest, _MOST_PARTS))
                        while rest and sent >= len(rest[0]):
                            sent -= len(rest.popleft())
                        if sent:
                            rest[0] = rest[0][sent:]
                if rest:
                    self.send(_joined(rest))
            except OSError as error:  # Half a value may have gone, so nothing can follow it.
                self.fail(error)

    def _write(self, data: Any, ring: Ring | None) -> int:
        """Gives how many of the bytes need no further try."""
        sent = 0
        try:
            if ring is None:
                return self._socket.send(data)
            sent = ring.write(data)
            if ring.must_wake_reader():
                self._socket.send(_SIGNAL)
        except BlockingIOError:  # A socket that is full of signals wakes its reader without one more.
            pass
        except (OSError, ValueError) as error:
            self.fail(error)
            return len(data)
        return sent

    def _advance(self, write: _Write) -> bool:
        """Gives True if nothing is left of it."""
        if (descriptor := write.descriptor) is not None:
            try:
                if write.ring is None:
                    write.data = write.data[socket.send_fds(self._socket, [write.data], [descriptor]) :]
                else:
                    socket.send_fds(self._socket, [_SIGNAL], [descriptor])
            except BlockingIOError:
                return False
            except OSError as error:
                self.fail(error)
            write.descriptor = None
            os.close(descriptor)
        if write.data:
            write.data = write.data[self._write(write.data, write.ring) :]
        return not write.data

    def _send_waiting(self) -> None:
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        while True:
            write = self._waiting[0]
            if write.ring is None or write.descriptor is not None:
                writable.poll()
            else:
                write.ring.wait_for_room()
            with self.lock:
                while self._waiting and self._advance(self._waiting[0]):
                    self._waiting.popleft()
                if not self._waiting:
                    self._thread = None
                    return

    def fail(self, error: Exception) -> None:
        self.error = self.error or error.with_traceback(None)
        self.shut_down()

    def shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if (ring := self.ring) is not None:
            ring.interrupt()

    def wait(self, timeout: float | None = None) -> None:
        """Blocks until everything has been written."""
        with self.lock:
            thread = self._thread
        if thread is not None:
            thread.join(timeout)

    def close(self) -> None:
        self.shut_down()
        self.wait()
        with self.lock:
            self.ring = None
            self._socket.close()
