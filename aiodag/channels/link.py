"""A link joins two processes over one Unix socket, and carries every edge between them.

Frames arrive in the order in which they were sent. All that a flush finds goes out as one *packet*:
an 8-byte length, then the frames as a MessagePack list.
"""

from __future__ import annotations

import array
import contextlib
import os
import socket
import struct
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from aiodag.channels import arena
from aiodag.channels.frames import FREE, SEGMENT, Frame
from aiodag.channels.sockets import Sender, keep_private
from aiodag.channels.values import Packed, size_of

if TYPE_CHECKING:
    from aiodag.channels.hub import Hub

_LENGTH = struct.Struct("<Q")
_LONGEST_PACKET = 1 << 36
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(16 * array.array("i").itemsize)
_RECEIVE_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(list[Frame]).decode


class Link:
    def __init__(self, hub: Hub, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self._hub = hub
        self._socket = keep_private(sock)
        self._sender = Sender(sock)
        self._unsent: list[Frame] = []
        self._partial = bytearray()
        self._descriptors: deque[int] = deque()
        self._outgoing = arena.SendingArena(lambda segment: self.send_descriptor((SEGMENT, 0, 0, 0, None), segment))
        self._incoming = arena.ReceivingArena(self._free_from_any_thread)
        self.closed = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: int, graph: int = 0, request: int = 0, edge: int = 0, payload: Any = None) -> None:
        """Queue a frame for the hub's next flush. A closed link drops it."""
        if not self.closed:
            self._unsent.append((kind, graph, request, edge, payload))
            hub = self._hub
            hub.unflushed.add(self)
            if not hub.awake:
                hub.wake()

    def send_value(self, kind: int, graph: int, request: int, edge: int, packed: Packed) -> int:
        """Like `send`, and copies a large value before it returns. Gives the value's size."""
        if isinstance(packed, bytes):
            self.send(kind, graph, request, edge, packed)
            return len(packed)
        if self.closed:
            return 0
        if arena.AVAILABLE:
            payload = self._outgoing.store(packed)
            size = sum(payload[2])
        else:
            payload = packed.parts()
            size = size_of(payload)
        self.send(kind, graph, request, edge, payload)
        return size

    def send_descriptor(self, frame: Frame, descriptor: int) -> None:
        """Give `descriptor` away. Whoever handles the frame gets it from `take_descriptor`."""
        if self.closed:
            os.close(descriptor)
            return
        self.flush()
        with self._sender.lock:
            self._sender.send(packet([frame]), descriptor)

    def take_descriptor(self) -> int:
        return self._descriptors.popleft()

    def _free_from_any_thread(self, slab: arena.Slab) -> None:
        self._unsent.append((FREE, 0, 0, 0, slab))
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._hub.loop.call_soon_threadsafe(self.flush)

    def flush(self) -> None:
        """Safe on any thread."""
        with self._sender.lock:
            if frames := self._unsent[:]:
                del self._unsent[: len(frames)]
                self._sender.send(packet(frames))

    def read(self, scratch: memoryview) -> bool:
        """Hand every frame that has arrived to the hub's endpoint. False once the peer is gone."""
        while True:
            try:
                count, ancillary, flags, _ = self._socket.recvmsg_into([scratch], _DESCRIPTOR_SPACE, _RECEIVE_FLAGS)
            except BlockingIOError:
                return True
            except ConnectionError:
                return False
            for _, _, data in ancillary:
                self._descriptors.extend(array.array("i", data))
            if flags & _TRUNCATED:
                raise OSError("a descriptor was lost: this process has too many open files")
            if not count:
                return False
            if self._partial:
                self._partial += scratch[:count]
                with memoryview(self._partial) as whole:
                    used = self._read_packets(whole, len(whole))
                del self._partial[:used]
            elif (used := self._read_packets(scratch, count)) < count:
                self._partial += scratch[used:count]
            # The kernel ends a read early at a descriptor.
            if self.closed or (count < len(scratch) and not ancillary):
                return True

    def _read_packets(self, data: memoryview, count: int) -> int:
        on_frame = self._hub.endpoint.on_frame
        used = 0
        while count - used >= 8:
            end = used + 8 + _LENGTH.unpack_from(data, used)[0]
            if end > count:
                if end > _LONGEST_PACKET:
                    raise ValueError(f"a packet claims {end - used} bytes, so the link is damaged")
                break
            for kind, graph, request, edge, payload in _decode(data[used + 8 : end]):
                if kind < SEGMENT:
                    if type(payload) is list:
                        payload = self._large_value(payload)
                    on_frame(self, kind, graph, request, edge, payload)
                elif kind == FREE:
                    self._outgoing.free(*payload)
                else:
                    self._incoming.add_segment(self.take_descriptor())
            used = end
        return used

    def _large_value(self, payload: list[Any]) -> list[Any]:
        if isinstance(payload[0], int):
            return self._incoming.view(*payload)
        return [payload[0], *map(bytearray, payload[1:])]

    def finish(self, timeout: float) -> None:
        """Block until the peer can read all that was sent."""
        self.flush()
        self._sender.wait(timeout)

    def close(self) -> None:
        """For the hub, which must stop watching the socket first."""
        self.closed = True
        self._sender.close()
        self._unsent.clear()
        self._outgoing.close()
        self._incoming.close()
        while self._descriptors:
            os.close(self.take_descriptor())


def packet(frames: list[Frame]) -> bytes:
    body = _encode(frames)
    return _LENGTH.pack(len(body)) + body


def read_frames(sock: socket.socket) -> Iterator[Frame]:
    """The far end of a link, for a thread that may block. It takes no descriptors or large values."""
    with contextlib.suppress(OSError), sock.makefile("rb") as file:
        while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
            (length,) = _LENGTH.unpack(header)
            if len(body := file.read(length)) == length:
                yield from _decode(body)
