"""A link joins two processes over one Unix or TCP socket. Frames arrive in the order in which they were sent.

On one host, an end that takes data frames offers its peer a ring. The peer says on the socket that it accepts, and
writes every later frame to the ring. That direction of the socket then only wakes the reader, brings descriptors and
reports a death.

Each large part of a value goes through the link's arena. Where there is none, it follows its frame as raw bytes.
"""

from __future__ import annotations

import array
import asyncio
import contextlib
import os
import pickle
import select
import socket
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Final

import msgspec

from aiodag.protocol import frames, messages
from aiodag.protocol.frames import HEADER, INLINE, ITEMS, LIST, MESSAGE, PARTS, ProtocolError
from aiodag.protocol.messages import Message
from aiodag.serialization.failures import pack_failure
from aiodag.serialization.values import LARGE, Large, Packed, Packer
from aiodag.transport import rings, tcp
from aiodag.transport.arena import Arena
from aiodag.transport.backlog import Backlog
from aiodag.transport.decoder import Decoder
from aiodag.transport.segments import SharedMemory, Slab
from aiodag.transport.sockets import keep_private

if TYPE_CHECKING:
    from aiodag.transport._ring import Ring

OnFrame = Callable[["Link", int, bytes, int, int, int, Any], None]
"""It is given the link, the kind, the route, the request, the edge, the amount and the payload."""
OnMessage = Callable[["Link", Message, int, Any], None]
"""It is given the link, the message, its call number and its attachment."""
OnLost = Callable[["Link", Exception | None], None]
"""The link has closed. Its peer is gone or, with an exception, a frame could not be handled."""

_pack_header: Final = HEADER.pack
_DESCRIPTOR_SPACE: Final = socket.CMSG_SPACE(16 * array.array("i").itemsize)
_RECEIVE_FLAGS: Final = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED: Final = int(socket.MSG_CTRUNC)
_HUNG_UP: Final = int(select.POLLHUP | select.POLLERR)


class Owner:
    """A link needs this much of its reactor."""

    def __init__(self, loop: asyncio.AbstractEventLoop, hands_on: bool) -> None:
        self.loop = loop
        self.packer = Packer()
        self.shared_memory = SharedMemory(hands_on)
        self.scratch = memoryview(bytearray(256 * 1024))
        self.unflushed: set[Link] = set()
        self.is_awake = False
        """It is true if another turn will come before the loop sleeps."""

    def wake(self) -> None:
        raise NotImplementedError

    def watch_ring(self, link: Link) -> None:
        raise NotImplementedError

    def disconnect(self, link: Link) -> None:
        raise NotImplementedError


def unexpected(link: Link, what: object, *_: object) -> None:
    raise ProtocolError(f"this link does not take {what}")


class Link(Decoder):
    def __init__(
        self, reactor: Owner, sock: socket.socket, peer: int, on_lost: OnLost, on_frame: OnFrame, on_message: OnMessage
    ) -> None:
        super().__init__()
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
        self._events = select.poll()
        self._events.register(sock, select.POLLIN)
        self._backlog = Backlog(sock)
        self._unsent: list[Any] = []
        self._items: list[Any] | None = None
        """This is the latest run of small items in `_unsent`. Its first entry is their route, request and edge."""
        self._read_error: OSError | None = None
        self._descriptors: deque[int | None] = deque()
        """These have arrived ahead of their messages. None stands for one that this process had no room for."""
        self._arena = Arena(reactor.shared_memory, self._tell_soon, self.send_descriptor)
        self.fileno = sock.fileno
        self.takes_frames = on_frame is not unexpected
        self.ring: Ring | None = None
        """The peer's frames come through this, once it has accepted it."""
        self.is_read_deferred = False
        """It is true if the reactor left the socket unread the last time that it was readable."""
        self._offered_ring: Ring | None = None
        if self.takes_frames and self.is_unix and rings.AVAILABLE:
            self._offer_ring()

    def _offer_ring(self) -> None:
        with contextlib.suppress(OSError):  # A process that is short of descriptors keeps to its sockets.
            ring, descriptor = rings.create()
            try:
                socket.send_fds(self._socket, [_encode_message(messages.OfferRing())], [descriptor])
            finally:
                os.close(descriptor)
            self._offered_ring = ring

    def _accept_ring(self) -> None:
        with contextlib.suppress(OSError), open(self.take_descriptor(), "rb", buffering=0) as file:
            if rings.AVAILABLE:
                ring = rings.attach(file.fileno())
                with self._backlog.lock:
                    self._backlog.send(_encode_message(messages.UseRing()))
                    self._backlog.ring = ring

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
        if isinstance(packed, Large):
            return self._send_large(kind, route, request, edge, packed)
        header = _pack_header(kind, INLINE, len(route), request, edge, amount, len(packed))
        self._unsent.extend((header, route, packed))  # It is one step, because any thread may add a message.
        return len(packed)

    def send_item(self, address: Any, packed: Packed) -> int:
        """Small items that follow each other share a frame, and so the cost of delivering it.

        The address is a route, a request and an edge. It is `Any`, or compiled code would rebuild it for each item.
        """
        if isinstance(packed, Large) or self.closed:
            return self.send(ITEMS, address[0], address[1], address[2], 0, packed)
        lock = self._backlog.lock
        lock.acquire()  # Otherwise another thread could flush the frame before the item is in it.
        try:
            if (items := self._items) is not None and self._unsent[-1] is items and items[0] == address:
                items.append(packed)
                return len(packed)
            self._items = [address, packed]
            self._unsent.append(self._items)
        finally:
            lock.release()
        self._reactor.unflushed.add(self)
        if not self._reactor.is_awake:
            self._reactor.wake()
        return len(packed)

    def _send_large(self, kind: int, route: bytes, request: int, edge: int, value: Large) -> int:
        pickled, size = value.chunks, sum(map(len, value.chunks))
        raw: list[Any] = []
        parts = [b"".join(pickled) if size < LARGE else self._store_part(pickled, size, raw)]
        for buffer in value.buffers:
            parts.append(self._store_part([buffer], len(buffer), raw))
            size += len(buffer)
        frame = frames.encode(kind, PARTS, route, request, edge, 0, msgspec.msgpack.encode(parts))
        if raw:
            self.flush()
            self._backlog.send_lent([frame, *raw])
        else:
            self._unsent.append(frame)
            self.flush()  # Freeing the original takes a while too, and the receiver need not wait for that.
        return size

    def _store_part(self, pieces: list[Any], size: int, raw: list[Any]) -> tuple[int, int, int] | int:
        """Gives the part's location in shared memory. Failing that, it adds the part to `raw` and gives its size."""
        if type(slab := pieces[0]) is Slab:
            if self.is_unix and self._arena.hand_on(slab):
                return slab.segment.id, slab.start, size
            pieces = [slab.read()]
        if self.is_unix and (location := self._arena.store(pieces, size)):
            return location[0], location[1], size
        raw += pieces
        return size

    def tell(self, message: Message, call: int = 0, attachment: Packed = b"") -> None:
        """Sends a message at once. Any thread may, unless the attachment is Large."""
        if isinstance(attachment, Large):
            self.send(MESSAGE, messages.encode(message), call, 0, 0, attachment)
        elif not self.closed:
            self._unsent.append(_encode_message(message, call, attachment))
        self.flush()

    def _tell_soon(self, message: Message) -> None:
        """The collector calls this on any thread, so it takes no lock. The message may share another's write."""
        self._unsent.append(_encode_message(message))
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
            self._backlog.send(_encode_message(message), descriptor)

    def take_descriptor(self) -> int:
        with contextlib.suppress(BlockingIOError):
            # It was sent before the message was written to the ring.
            while self.ring is not None and not self._descriptors and self._receive(self._reactor.scratch):
                pass
        if not self._descriptors:
            raise ProtocolError("a message came without its descriptor, so the link is damaged")
        if (descriptor := self._descriptors.popleft()) is None:
            raise OSError("a descriptor was lost: this process has too many open files")
        return descriptor

    def flush(self) -> None:
        """Any thread may call it."""
        lock = self._backlog.lock
        lock.acquire()  # In the compiled form, `with` costs as much as the write.
        try:
            if pieces := self._unsent.copy():
                del self._unsent[: len(pieces)]
                if self._items is not None:
                    self._items = None
                    pieces = [_encode_items(each) if type(each) is list else each for each in pieces]
                self._backlog.send(b"".join(pieces))
        finally:
            lock.release()

    def has_hung_up(self) -> bool:
        """Says whether the connection has ended, and this link has yet to read to that end."""
        events = [] if self.closed else self._events.poll(0)
        return bool(events and events[0][1] & _HUNG_UP)

    def read_ring(self) -> None:
        """Delivers every frame that is in the ring."""
        try:
            if self.ring is not None:
                self.feed(self.ring.read())
        except Exception as error:
            self._lose(error)

    def read(self) -> None:
        """Delivers every frame that has arrived, or reports that the link is lost."""
        scratch = self._reactor.scratch
        try:
            while not self.closed:
                has_ring = self.ring is not None
                into = self.unfilled[0] if self.unfilled and not has_ring else scratch
                descriptors = len(self._descriptors)
                try:
                    count = self._receive(into)
                except BlockingIOError:
                    self.read_ring()
                    return
                if not count:
                    self.read_ring()  # The peer may have written to it until the moment that it died.
                    break
                # The kernel ends a read early at a descriptor.
                is_drained = count < len(into) and len(self._descriptors) == descriptors
                if into is not scratch:
                    self.count_raw(count)
                elif not has_ring:
                    self.feed(scratch[:count].tobytes())
                    if self.ring is not None:
                        self.discard_partial()  # Only a signal can follow the socket's last frame.
                if is_drained:
                    self.read_ring()
                    return
        except Exception as error:  # A closed link fails its requests, and a damaged one would hang them.
            self._lose(error)
        else:
            self._lose(None)

    def _receive(self, into: memoryview) -> int:
        """Reads from the socket once, and keeps any descriptors. Gives 0 if the peer is gone."""
        try:
            count, ancillary, flags, _ = self._socket.recvmsg_into([into], _DESCRIPTOR_SPACE, _RECEIVE_FLAGS)
        except BlockingIOError:
            raise
        except OSError as error:
            self._read_error = error.with_traceback(None)
            return 0
        for _, _, data in ancillary:
            self._descriptors.extend(array.array("i", data))
        if flags & _TRUNCATED:
            self._descriptors.append(None)
        return count

    def _lose(self, error: Exception | None) -> None:
        if not self.closed:
            self._reactor.disconnect(self)
            is_damaged = isinstance(self._backlog.error, ValueError)
            self._on_lost(self, error or (self._backlog.error if is_damaged else None))

    def view_slab(self, segment: int, start: int, size: int) -> Any:
        return self._arena.view(segment, start, size)

    def deliver(self, kind: int, route: bytes, request: int, edge: int, amount: int, payload: Any) -> None:
        if kind < MESSAGE:
            self._on_frame(self, kind, route, request, edge, amount, payload)
        elif not isinstance(message := messages.decode(route), messages.MemoryReport):
            self._on_message(self, message, request, payload)
        elif isinstance(message, messages.OfferRing):
            self._accept_ring()
        elif isinstance(message, messages.UseRing) and self._offered_ring is not None:
            self.ring, self._offered_ring = self._offered_ring, None
            self._reactor.watch_ring(self)
        else:
            self._arena.on_message(message, self.take_descriptor)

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
        self._unsent, self._items = [], None
        self.ring = self._offered_ring = None
        self.discard_partial()
        self._arena.close()
        while self._descriptors:
            with contextlib.suppress(OSError):
                os.close(self.take_descriptor())


def _encode_message(message: Message, call: int = 0, attachment: bytes = b"") -> bytes:
    return frames.encode(MESSAGE, INLINE, messages.encode(message), call, 0, 0, attachment)


def _encode_items(run: list[Any]) -> bytes:
    route, request, edge = run[0]
    return frames.encode(ITEMS, LIST, route, request, edge, 0, msgspec.msgpack.encode(run[1:]))


def read_messages(sock: socket.socket) -> Iterator[tuple[Message, int, bytes]]:
    """This is the far end of a link, for a thread that may block. It takes only messages with small attachments."""
    with contextlib.suppress(OSError), sock.makefile("rb") as file:
        while len(header := file.read(HEADER.size)) == HEADER.size:
            _, _, message_size, call, _, _, attachment_size = HEADER.unpack(header)
            if len(body := file.read(message_size + attachment_size)) == message_size + attachment_size:
                yield messages.decode(body[:message_size]), call, body[message_size:]
