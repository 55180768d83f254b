"""A link joins two processes over one Unix or TCP socket, and carries every edge between them.

Frames arrive in the order in which they were sent. All that a flush finds goes out as one *packet*:
an 8-byte length, then the frames as a MessagePack list. A large value goes through shared memory or, where there is
none, as raw bytes right after its packet.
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

from aiodag.channels import arena, tcp
from aiodag.channels.frames import BULK, FREE, ITEM, ITEMS, SEGMENT, UNMAPPED, Address, Frame
from aiodag.channels.pool import pool
from aiodag.channels.sockets import Sender, keep_private
from aiodag.channels.values import Large, Packed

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
        self.is_unix = sock.family == socket.AF_UNIX
        if self.is_unix:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        else:
            tcp.tune(sock)
        self._hub = hub
        self._socket = keep_private(sock)
        self._sender = Sender(sock)
        self._unsent: list[Frame] = []
        self._partial = bytearray()
        self._bulk: tuple[Frame, memoryview] | None = None
        """A frame whose large value is arriving, and the part of that which is still to be filled."""
        self._read_error: OSError | None = None
        self._descriptors: deque[int | None] = deque()
        """Those that have arrived ahead of their frames. None stands for one that this process had no room for."""
        self._outgoing = arena.SendingArena(lambda segment: self.send_descriptor((SEGMENT, 0, 0, 0, None), segment))
        self._incoming = arena.ReceivingArena(self._free_from_any_thread)
        self.closed = False

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_cut(self) -> bool:
        """Whether the other host has stopped answering. Safe on any thread."""
        errors = (self._read_error, self._sender.error)
        timed_out = any(error and not isinstance(error, ConnectionError) for error in errors)
        return not self.is_unix and (timed_out or tcp.is_unanswered(self._socket))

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
        if self.closed:
            return 0
        if isinstance(packed, bytes):
            self.send(kind, graph, request, edge, packed)
            return len(packed)
        if not (self.is_unix and arena.AVAILABLE):
            return self._send_bulk(kind, graph, request, edge, packed)
        try:
            payload = self._outgoing.store(packed)
        except OSError:  # There is no descriptor for another segment, and the socket needs none.
            return self._send_bulk(kind, graph, request, edge, packed)
        self.send(kind, graph, request, edge, payload)
        return sum(payload[2])

    def send_item(self, address: Address, packed: Packed) -> int:
        """Like `send_value`. Small items that follow each other share a frame, and so the cost of delivering it."""
        if not isinstance(packed, bytes):
            return self.send_value(ITEM, *address, packed)
        with self._sender.lock:  # Or another thread could flush the frame before the item is in it.
            if self._unsent and (last := self._unsent[-1])[0] == ITEMS and last[1:4] == address:
                last[4].append(packed)
            else:
                self.send(ITEMS, *address, [packed])
        return len(packed)

    def _send_bulk(self, kind: int, graph: int, request: int, edge: int, value: Large) -> int:
        sizes = value.sizes()
        parts = [packet([(BULK, graph, request, edge, (kind, sizes))])]
        for pieces, size in zip([value.chunks, *([each] for each in value.buffers)], sizes, strict=True):
            parts += [*pieces, bytes(arena.aligned(size) - size)]
        self.flush()
        with self._sender.lock:
            self._sender.send_lent(parts)
        return sum(sizes)

    def send_descriptor(self, frame: Frame, descriptor: int) -> None:
        """Give `descriptor` away. Whoever handles the frame gets it from `take_descriptor`."""
        if self.closed:
            os.close(descriptor)
            return
        self.flush()
        with self._sender.lock:
            self._sender.send(packet([frame]), descriptor)

    def take_descriptor(self) -> int:
        if (descriptor := self._descriptors.popleft()) is None:
            raise OSError("a descriptor was lost: this process has too many open files")
        return descriptor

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
            into = self._bulk[1] if self._bulk else scratch
            try:
                count, ancillary, flags, _ = self._socket.recvmsg_into([into], _DESCRIPTOR_SPACE, _RECEIVE_FLAGS)
            except BlockingIOError:
                return True
            except OSError as error:
                self._read_error = error.with_traceback(None)
                return False
            for _, _, data in ancillary:
                self._descriptors.extend(array.array("i", data))
            if is_truncated := flags & _TRUNCATED:
                self._descriptors.append(None)
            if not count:
                return False
            if self._bulk:
                self._count_bulk(count)
            elif self._partial:
                self._partial += scratch[:count]
                with memoryview(self._partial) as whole:
                    used = self._read_packets(whole, len(whole))
                del self._partial[:used]
            elif (used := self._read_packets(scratch, count)) < count:
                self._partial += scratch[used:count]
            # The kernel ends a read early at a descriptor.
            if self.closed or (count < len(into) and not (ancillary or is_truncated)):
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
            body, used = data[used + 8 : end], end
            for kind, graph, request, edge, payload in _decode(body):
                if kind < SEGMENT:
                    if type(payload) is list and kind != ITEMS:
                        payload = self._incoming.view(*payload)
                    on_frame(self, kind, graph, request, edge, payload)
                elif kind == FREE:
                    self._outgoing.free(*payload)
                elif kind == BULK:
                    used += self._begin_bulk(graph, request, edge, payload, data[used:count])
                elif kind == SEGMENT:
                    self._add_segment()
                else:
                    self._outgoing.abandon(edge)
        return used

    def _add_segment(self) -> None:
        try:
            self._incoming.add_segment(self.take_descriptor())
        except OSError:
            self.send(UNMAPPED, edge=self._incoming.skip_segment())

    def _begin_bulk(self, graph: int, request: int, edge: int, header: Any, at_hand: memoryview) -> int:
        """Gives how many of the bytes `at_hand` were the value's. The rest is read straight into place."""
        kind, sizes = header
        if not 0 < (size := sum(map(arena.aligned, sizes))) < _LONGEST_PACKET:
            raise ValueError(f"a value claims {size} bytes, so the link is damaged")
        room, count = pool.take(size), min(size, len(at_hand))
        room[:count] = at_hand[:count]
        self._bulk = ((kind, graph, request, edge, arena.split(room, sizes)), room)
        self._count_bulk(count)
        return count

    def _count_bulk(self, count: int) -> None:
        assert self._bulk is not None
        frame, room = self._bulk
        self._bulk = (frame, room[count:]) if count < len(room) else None
        if self._bulk is None:
            self._hub.endpoint.on_frame(self, *frame)

    def finish(self, timeout: float) -> None:
        """Block until the peer can read all that was sent."""
        self.flush()
        self._sender.wait(timeout)

    def shut_down(self) -> None:
        """From any thread. The hub then finds the link closed."""
        self._sender.shut_down()

    def close(self) -> None:
        """For the hub, which must stop watching the socket first."""
        self.closed = True
        self._sender.close()
        self._unsent.clear()
        self._bulk = None
        self._outgoing.close()
        self._incoming.close()
        while self._descriptors:
            with contextlib.suppress(OSError):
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
