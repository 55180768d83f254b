"""Accepts connections while the process has descriptors to spare, so that a flood cannot starve the runtime."""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import Callable

from aiodag_server.http.problems import Problem, logger
from aiodag_server.http.server.refusals import refusal

_WANTED_DESCRIPTORS = 16384
_BACKLOG = 2048
_ACCEPTS_PER_TURN = 64
_RETRY_SECONDS = 0.1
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
        self, listener: socket.socket, new_protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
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

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock = self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # The listener stays readable, so trying again at once would spin.
                self._loop.remove_reader(self._listener.fileno())
                self._retry = self._loop.call_later(_RETRY_SECONDS, self._listen)
                return
            # A new descriptor has the lowest free number, so this one says how many the whole process holds.
            if sock.fileno() < self._limit:
                self._connecting.add(task := self._loop.create_task(self._connect(sock)))
                task.add_done_callback(self._connecting.discard)
            else:
                self._refuse(sock)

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
