"""A link joins two processes over one Unix or TCP socket. Frames arrive in the order in which they were sent.

Each large part of a value goes through shared memory. Where there is none, it follows its frame as raw bytes.
"""

from __future__ import annotations

import array
import asyncio
import contextlib
import os
import pickle
import socket
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final, Protocol

import msgspec

from aiodag.protocol import frames, messages
from aiodag.protocol.frames import HEADER, INLINE, ITEMS, LIST, MESSAGE, PARTS, ProtocolError
from aiodag.protocol.messages import Message
from aiodag.serialization.failures import pack_failure
from aiodag.serialization.values import LARGE, Large, Packed, Packer
from aiodag.transport import arena, tcp
from aiodag.transport.buffers import pool
from aiodag.transport.sockets import Backlog, keep_private

OnFrame = Callable[["Link", int, bytes, int, int, int, Any], None]
"""It is given the link, the kind, the route, the request, the edge, the amount and the payload."""
OnMessage = Callable[["Link", Message, int, Any], None]
"""It is given the link, the message, its call number and its attachment."""
OnLost = Callable[["Link", Exception | None], None]
"""The link has closed. Its peer is gone or, with an exception, a frame could not be handled."""

_HEADER_BYTES, _pack_header, _unpack_header = HEADER.size, HEADER.pack, HEADER.unpack_from
_LARGEST: Final = 1 << 36
_DESCRIPTOR_SPACE: Final = socket.CMSG_SPACE(16 * array.array("i").itemsize)
_RECEIVE_FLAGS: Final = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED: Final = int(socket.MSG_CTRUNC)
_decode_items = msgspec.msgpack.Decoder(list[bytes]).decode
_decode_parts = msgspec.msgpack.Decoder(list[bytes | tuple[int, int, int] | int]).decode
"""A part is given as it is, or as its segment, offset and size, or as the number of raw bytes that follow."""


class Owner(Protocol):
    """A link needs this much of its reactor."""

    loop: asyncio.AbstractEventLoop
    packer: Packer
    unflushed: set[Link]
    is_awake: bool

    def wake(self) -> None: ...

    def disconnect(self, link: Link) -> None: ...


def unexpected(link: Link, what: object, *_: object) -> None:
    raise ProtocolError(f"this link does not take {what}")


class Link:
    def __init__(
        self, reactor: Owner, sock: socket.socket, peer: int, on_lost: OnLost, on_frame: OnFrame, on_message: OnMessage
    ) -> None:
        sock.setblocking(False)
        self.is_unix = sock.family == socket.AF_UNIX
        if self.is_unix:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        else:
            tcp.tune(sock)
        self.peer = peer
        self.packer = reactor.packer
        self.closed = False
        self._reactor = reactor
        self._on_lost = on_lost
        self._on_frame = on_frame
        self._on_message = on_message
        self._socket = keep_private(sock)
        self._backlog = Backlog(sock)
        self._unsent: list[Any] = []
        self._items: list[Any] | None = None
        """This is the latest run of small items in `_unsent`. Its first entry is their route, request and edge."""
        self._partial = bytearray()
        self._missing = 0
        """The frame in `_partial` needs this many more bytes, if its header has arrived."""
        self._unfilled: deque[memoryview] = deque()
        """The raw bytes of a large value go here. Its frame waits in `_held`."""
        self._held: tuple[Any, ...] = ()
        self._read_error: OSError | None = None
        self._descriptors: deque[int | None] = deque()
        """These have arrived ahead of their messages. None stands for one that this process had no room for."""
        self._outgoing = arena.SendingArena(lambda segment: self.send_descriptor(messages.AddSegment(), segment))
        self._incoming = arena.ReceivingArena(self._tell_soon)
        self.fileno = sock.fileno

    @property
    def is_cut(self) -> bool:
        """Says whether the other host has stopped answering. Any thread may ask."""
        errors = (self._read_error, self._backlog.error)
        timed_out = any(error and not isinstance(error, ConnectionError) for error in errors)
        return not self.is_unix and (timed_out or tcp.is_unanswered(self._socket))

    def send(self, kind: int, route: bytes, request: int, edge: int = 0, amount: int = 0, packed: Packed = b"") -> int:
        """Queues a frame for the next flush, and gives its payload's size. A large value is copied at once."""
        if self.closed:
            return 0
        reactor = self._reactor
        reactor.unflushed.add(self)
        if not reactor.is_awake:
            reactor.wake()
        if type(packed) is not bytes:
            return self._send_large(kind, route, request, edge, packed)  # type: ignore[arg-type]
        self._unsent += (_pack_header(kind, INLINE, len(route), request, edge, amount, len(packed)), route, packed)
        return len(packed)

    def send_item(self, address: tuple[bytes, int, int], packed: Packed) -> int:
        """Small items that follow each other share a frame, and so the cost of delivering it."""
        if type(packed) is not bytes or self.closed:
            return self.send(ITEMS, *address, 0, packed)
        with self._backlog.lock:  # Otherwise another thread could flush the frame before the item is in it.
            if (items := self._items) and self._unsent[-1] is items and items[0] == address:
                items.append(packed)
                return len(packed)
            self._items = [address, packed]
            self._unsent.append(self._items)
        self._reactor.unflushed.add(self)
        if not self._reactor.is_awake:
            self._reactor.wake()
        return len(packed)

    def _send_large(self, kind: int, route: bytes, request: int, edge: int, value: Large) -> int:
        pickled, size = value.chunks, sum(map(len, value.chunks))
        raw: list[Any] = []
        places = [b"".join(pickled) if size < LARGE else self._place(pickled, size, raw)]
        for buffer in value.buffers:
            places.append(self._place([buffer], len(buffer), raw))
            size += len(buffer)
        frame = frames.encode(kind, PARTS, route, request, edge, 0, msgspec.msgpack.encode(places))
        if raw:
            self.flush()
            self._backlog.send_lent([frame, *raw])
        else:
            self._unsent.append(frame)
        return size

    def _place(self, pieces: list[Any], size: int, raw: list[Any]) -> tuple[int, int, int] | int:
        if self.is_unix and (slab := self._outgoing.store(pieces, size)):
            return *slab, size
        raw += pieces
        return size

    def tell(self, message: Message, call: int = 0, attachment: Packed = b"") -> None:
        """Sends a message at once. Any thread may, unless the attachment is Large."""
        if isinstance(attachment, Large):
            self.send(MESSAGE, messages.encode(message), call, 0, 0, attachment)
        elif not self.closed:
            self._unsent.append(frames.encode(MESSAGE, INLINE, messages.encode(message), call, 0, 0, attachment))
        self.flush()

    def _tell_soon(self, message: Message) -> None:
        """The collector calls this on any thread, so it takes no lock. The message may share another's write."""
        self._unsent.append(frames.encode(MESSAGE, INLINE, messages.encode(message), 0, 0, 0, b""))
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._reactor.loop.call_soon_threadsafe(self.flush)

    def reply(self, call: int, result: object = None) -> None:
        if call:
            self.tell(messages.Reply(), call, pickle.dumps(result))

    def refuse(self, call: int, error: BaseException, where: str) -> None:
        self.tell(messages.Reply(has_failed=True), call, pack_failure(error, where))

    def send_descriptor(self, message: Message, descriptor: int) -> None:
        """Gives `descriptor` away. Whoever handles the message gets it from `take_descriptor`."""
        self.flush()
        with self._backlog.lock:
            self._backlog.send(frames.encode(MESSAGE, INLINE, messages.encode(message), 0, 0, 0, b""), descriptor)

    def take_descriptor(self) -> int:
        if (descriptor := self._descriptors.popleft()) is None:
            raise OSError("a descriptor was lost: this process has too many open files")
        return descriptor

    def flush(self) -> None:
        """Any thread may call it."""
        backlog = self._backlog
        with backlog.lock:
            if not (pieces := self._unsent[:]):
                return
            del self._unsent[: len(pieces)]
            if self._items:
                pieces, self._items = [_encode_items(*each) if type(each) is list else each for each in pieces], None
            data = b"".join(pieces)
            try:
                sent = 0 if backlog.waiting else self._socket.send(data)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                backlog.fail(error)
                return
            if sent < len(data):
                backlog.send(memoryview(data)[sent:])

    def read(self, scratch: memoryview) -> None:
        """Delivers every frame that has arrived, or reports that the link is lost."""
        try:
            while not self.closed:
                into = self._unfilled[0] if self._unfilled else scratch
                try:
                    count, ancillary, flags, _ = self._socket.recvmsg_into([into], _DESCRIPTOR_SPACE, _RECEIVE_FLAGS)
                except BlockingIOError:
                    return
                except OSError as error:
                    count, self._read_error = 0, error.with_traceback(None)
                if not count:
                    break
                if has_descriptors := ancillary or flags & _TRUNCATED:
                    self._keep_descriptors(ancillary, flags)
                if into is not scratch:
                    self._count_raw(count)
                else:
                    self._parse(self._add_to_partial(scratch[:count]) if self._partial else scratch[:count].tobytes())
                if count < len(into) and not has_descriptors:  # The kernel ends a read early at a descriptor.
                    return
        except Exception as error:  # A closed link fails its requests, and a damaged one would hang them.
            self._lose(error)
        else:
            self._lose(None)

    def _lose(self, error: Exception | None) -> None:
        if not self.closed:
            self._reactor.disconnect(self)
            self._on_lost(self, error)

    def _parse(self, data: bytes) -> None:
        start, size, on_frame = 0, len(data), self._on_frame
        while (route_start := start + _HEADER_BYTES) <= size:
            kind, form, route_size, request, edge, amount, payload_size = _unpack_header(data, start)
            payload_start = route_start + route_size
            if (end := payload_start + payload_size) > size:
                if payload_size > _LARGEST:
                    raise ProtocolError(f"a frame claims {payload_size} bytes, so the link is damaged")
                self._missing = end - size
                break
            route, payload, start = data[route_start:payload_start], data[payload_start:end], end
            if form == INLINE and kind < MESSAGE:
                on_frame(self, kind, route, request, edge, amount, payload)
            elif form == PARTS:
                start += self._receive_large((kind, route, request, edge, amount), payload, memoryview(data)[end:])
            else:
                self._deliver(kind, route, request, edge, amount, _decode_items(payload) if form else payload)
        if start < size:
            self._partial += memoryview(data)[start:]

    def _keep_descriptors(self, ancillary: list[tuple[int, int, bytes]], flags: int) -> None:
        for _, _, data in ancillary:
            self._descriptors.extend(array.array("i", data))
        if flags & _TRUNCATED:
            self._descriptors.append(None)

    def _add_to_partial(self, more: memoryview) -> bytes:
        """Gives nothing until the frame is whole, so that a long frame is copied only once."""
        self._partial += more
        self._missing -= len(more)
        if self._missing > 0:
            return b""
        data, self._partial = bytes(self._partial), bytearray()
        return data

    def _receive_large(self, fields: tuple[Any, ...], places: bytes, at_hand: memoryview) -> int:
        """Gives how many of the bytes `at_hand` were the value's. The rest of its bytes are read into place."""
        parts = [each if type(each) is bytes else self._part_at(each) for each in _decode_parts(places)]
        self._held, used = (*fields, [parts] if fields[0] == ITEMS else parts), 0
        if not self._unfilled:
            self._count_raw(0)
        while self._unfilled and (count := min(len(self._unfilled[0]), len(at_hand) - used)):
            self._unfilled[0][:count] = at_hand[used : (used := used + count)]
            self._count_raw(count)
        return used

    def _part_at(self, place: Any) -> Any:
        if type(place) is tuple:
            return self._incoming.view(*place)
        if not 0 < place < _LARGEST:
            raise ProtocolError(f"a value claims {place} bytes, so the link is damaged")
        self._unfilled.append(pool.take(place))
        return self._unfilled[-1]

    def _count_raw(self, count: int) -> None:
        if count and (rest := self._unfilled.popleft()[count:]):
            self._unfilled.appendleft(rest)
        if not self._unfilled:
            frame, self._held = self._held, ()
            self._deliver(*frame)

    def _deliver(self, kind: int, *fields: Any) -> None:
        if kind < MESSAGE:
            self._on_frame(self, kind, *fields)
            return
        if kind > MESSAGE:
            raise ProtocolError(f"a frame is of the unknown kind {kind}, so the link is damaged")
        encoded, call, _, _, attachment = fields
        match message := messages.decode(encoded):
            case messages.FreeSlab():
                self._outgoing.free(message.index, message.start)
            case messages.AddSegment():
                self._incoming.add_segment(self.take_descriptor)
            case messages.SegmentLost():
                self._outgoing.abandon(message.index)
            case _:
                self._on_message(self, message, call, attachment)

    def finish(self, timeout: float) -> None:
        """Blocks until the peer can read all that was sent."""
        self.flush()
        self._backlog.wait(timeout)

    def shut_down(self) -> None:
        """Any thread may call it. The reactor then finds the link closed."""
        self._backlog.shut_down()

    def close(self) -> None:
        """Only the reactor calls it, because that must stop watching the socket first."""
        self.closed = True
        self._backlog.close()
        self._unsent, self._items, self._held = [], None, ()
        self._unfilled.clear()
        self._outgoing.close()
        self._incoming.close()
        while self._descriptors:
            with contextlib.suppress(OSError):
                os.close(self.take_descriptor())


def _encode_items(address: tuple[bytes, int, int], *items: bytes) -> bytes:
    return frames.encode(ITEMS, LIST, *address, 0, msgspec.msgpack.encode(items))


def read_messages(sock: socket.socket) -> Iterator[tuple[Message, int, bytes]]:
    """This is the far end of a link, for a thread that may block. It takes only messages with small attachments."""
    with contextlib.suppress(OSError), sock.makefile("rb") as file:
        while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
            _, _, message_size, call, _, _, attachment_size = HEADER.unpack(header)
            if len(body := file.read(message_size + attachment_size)) == message_size + attachment_size:
                yield messages.decode(body[:message_size]), call, body[message_size:]
