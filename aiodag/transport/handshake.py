"""Connects two processes that cannot be handed a socket pair.

Links carry pickles, so both ends first prove that they know a token, without sending it. A listener accepts one
connection that has the token, and then closes. Other connections are dropped, and cannot hold that one up.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
import tempfile
from dataclasses import dataclass, field

from aiodag.transport.tcp import family_of, tune

_TOKEN_BYTES = 32
_MOST_UNPROVEN = 64


@dataclass(frozen=True)
class Endpoint:
    address: str | tuple[str, int]
    """It is a Unix socket's path, or a host and a port."""
    token: bytes = field(repr=False)


class Listener:
    def __init__(self, host: str | None) -> None:
        """Listens on TCP at `host` or, with None, on a Unix socket in a private folder."""
        with contextlib.ExitStack() as stack:
            address: str | tuple[str, int]
            if host is None:
                address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="aiodag-")), "link")
                self._listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            else:
                self._listener = stack.enter_context(socket.create_server((host, 0), family=family_of(host)))
                address = (host, self._listener.getsockname()[1])
            self.close = stack.pop_all().close
        self._listener.setblocking(False)
        self.endpoint = Endpoint(address, secrets.token_bytes(_TOKEN_BYTES))

    async def accept(self) -> socket.socket:
        """Waits for the connection that has the token. However that ends, the listener is closed."""
        loop = asyncio.get_running_loop()
        accepted: asyncio.Future[None] = loop.create_future()
        unproven: dict[asyncio.Task[None], socket.socket] = {}
        proven: list[socket.socket] = []

        async def check(sock: socket.socket) -> None:
            with contextlib.suppress(OSError):
                await _prove(sock, self.endpoint.token, b"listener", b"connector")
                if not accepted.done():
                    proven.append(socket.socket(fileno=sock.detach()))
                    accepted.set_result(None)

        def on_connection() -> None:
            with contextlib.suppress(OSError):
                sock = self._listener.accept()[0]
                sock.setblocking(False)
                unproven[task := loop.create_task(check(sock))] = sock
                task.add_done_callback(lambda _: unproven.pop(task).close())
                if len(unproven) > _MOST_UNPROVEN:
                    next(iter(unproven)).cancel()

        loop.add_reader(self._listener.fileno(), on_connection)
        try:
            await accepted
            return proven.pop()
        finally:
            loop.remove_reader(self._listener.fileno())
            self.close()
            for task in unproven:
                task.cancel()
            for sock in proven:
                sock.close()


async def connect(endpoint: Endpoint) -> socket.socket:
    """Raises OSError if the listener is gone, or does not have the token."""
    address = endpoint.address
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(
            socket.socket(socket.AF_UNIX if isinstance(address, str) else family_of(address[0]))
        )
        sock.setblocking(False)
        if not isinstance(address, str):
            tune(sock)
        await asyncio.get_running_loop().sock_connect(sock, address)
        await _prove(sock, endpoint.token, b"connector", b"listener")
        on_failure.pop_all()
    return sock


async def _prove(sock: socket.socket, token: bytes, role: bytes, peers_role: bytes) -> None:
    """The roles keep one end's proof from being played back to it as the other's."""
    ours = secrets.token_bytes(_TOKEN_BYTES)
    theirs = await _swap(sock, ours)
    proof = await _swap(sock, hmac.digest(token, role + theirs + ours, "sha256"))
    if not hmac.compare_digest(proof, hmac.digest(token, peers_role + ours + theirs, "sha256")):
        raise ConnectionRefusedError("the other end does not know the link's token")


async def _swap(sock: socket.socket, ours: bytes) -> bytes:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(sock, ours)
    received = b""
    while len(received) < _TOKEN_BYTES:
        if not (more := await loop.sock_recv(sock, _TOKEN_BYTES - len(received))):
            raise ConnectionResetError("the other end left before it had proved the link's token")
        received += more
    return received
