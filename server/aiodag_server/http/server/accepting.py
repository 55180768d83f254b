"""Accepts connections while the process has descriptors to spare, so that a flood cannot starve the runtime."""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import Callable, Sized
from typing import Any

from aiodag_server.http.problems import Problem, logger
from aiodag_server.http.server.refusals import refusal

_WANTED_DESCRIPTORS = 16384
_BACKLOG = 2048
_ACCEPTS_PER_TURN = 64
_RETRY_SECONDS = 0.1
_DEFER_SECONDS = 0.001
_PATIENCE_SECONDS = 0.05
_OVERLOADED_SECONDS = 10.0
"""The server counts as overloaded for this long after it has refused a connection."""


def _connection_limit() -> int:
    """Raise the soft limit on open files if it is low, and return how many of them connections may use.

    A quarter of the limit is kept for links and restarts.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return (_WANTED_DESCRIPTORS if soft == resource.RLIM_INFINITY else soft) * 3 // 4


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        counts: Any,
        connections: Sized,
    ) -> None:
        """With `counts`, other front ends accept from the same listener, and it keeps to its share."""
        self._counts = counts
        self._connections = connections
        self._deferred_at = self._deferring_since = self._fewest = 0.0
        self._listener = listener
        self._new_protocol = new_protocol
        self._tls = tls
        self._limit = _connection_limit()
        self._loop = asyncio.get_running_loop()
        self._overloaded_until = 0.0
        self._connecting: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._listen()

    @property
    def is_overloaded(self) -> bool:
        return self._loop.time() < self._overloaded_until

    def publish(self) -> None:
        if self._counts is not None:
            self._counts.set_connections(self._count if self._listener.fileno() >= 0 else None)

    @property
    def _count(self) -> int:
        return len(self._connections) + len(self._connecting)

    def _has_more_than_its_share(self) -> bool:
        """Whoever wakes first would take a whole burst of connections, and those may stay open for hours."""
        self.publish()
        return bool(self._count - self._count // 4 > self._counts.fewest_connections())

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._retry = self._loop.call_later(seconds, self._listen)

    def _listen(self) -> None:
        self.publish()
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if self._counts is not None and self._has_more_than_its_share() and self._may_defer():
                self._pause(_DEFER_SECONDS)
                return
            try:
                sock = self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # The listener stays readable, so trying again at once would spin.
                self._pause(_RETRY_SECONDS)
                return
            # A new descriptor has the lowest free number, so this one says how many the whole process holds.
            if sock.fileno() < self._limit:
                self._connecting.add(task := self._loop.create_task(self._connect(sock)))
                task.add_done_callback(self._connecting.discard)
            else:
                self._refuse(sock)

    def _may_defer(self) -> bool:
        """The others may be stuck, so connections that none of them takes are taken after all."""
        now, fewest = self._loop.time(), self._counts.fewest_connections()
        if now - self._deferred_at > _PATIENCE_SECONDS or fewest != self._fewest:
            self._deferring_since = now
        self._deferred_at, self._fewest = now, fewest
        return now - self._deferring_since < _PATIENCE_SECONDS

    async def _connect(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client left, or its TLS handshake failed.
            await self._loop.connect_accepted_socket(self._new_protocol, sock, ssl=self._tls)

    def _refuse(self, sock: socket.socket) -> None:
        detail = f"the server has too many connections: it keeps at most {self._limit} files open"
        if not self.is_overloaded:
            logger.warning("%s. Raise `ulimit -n` to allow more", detail)
        self._overloaded_until = self._loop.time() + _OVERLOADED_SECONDS
        with sock, contextlib.suppress(OSError):
            if self._tls is None:
                sock.send(refusal(Problem(503, detail)), socket.MSG_DONTWAIT)
                sock.recv(1 << 16, socket.MSG_DONTWAIT)  # Closing on unread bytes would reset the connection.

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        for task in self._connecting:
            task.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        self.publish()
