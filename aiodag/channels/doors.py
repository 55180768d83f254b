"""How two processes that cannot be handed a socket pair get a link.

Links carry pickles, so both ends first prove that they know a secret, without sending it. A *door* listens until the
holder of its invitation has come, and then no longer exists. Strangers are dropped, and cannot hold that guest up.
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

from aiodag.channels.tcp import family_of, tune

_TOKEN_BYTES = 32
_MOST_CALLERS = 64


@dataclass(frozen=True)
class Invitation:
    address: str | tuple[str, int]
    """A Unix socket's path, or a host and a port."""
    secret: bytes = field(repr=False)


class Door:
    def __init__(self, host: str | None) -> None:
        """Listens on TCP at `host` or, with None, on a Unix socket in a private folder."""
        with contextlib.ExitStack() as stack:
            address: str | tuple[str, int]
            if host is None:
                address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="aiodag-")), "door")
                self._listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            else:
                self._listener = stack.enter_context(socket.create_server((host, 0), family=family_of(host)))
                address = (host, self._listener.getsockname()[1])
            self.close = stack.pop_all().close
        self._listener.setblocking(False)
        self.invitation = Invitation(address, secrets.token_bytes(_TOKEN_BYTES))

    async def admit(self) -> socket.socket:
        """Waits for the guest. However it ends, the door is closed."""
        loop = asyncio.get_running_loop()
        guest: asyncio.Future[None] = loop.create_future()
        callers: dict[asyncio.Task[None], socket.socket] = {}
        admitted: list[socket.socket] = []

        async def question(sock: socket.socket) -> None:
            with contextlib.suppress(OSError):
                await _prove(sock, self.invitation.secret, b"door", b"guest")
                if not guest.done():
                    admitted.append(socket.socket(fileno=sock.detach()))
                    guest.set_result(None)

        def on_caller() -> None:
            with contextlib.suppress(OSError):
                sock = self._listener.accept()[0]
                sock.setblocking(False)
                callers[task := loop.create_task(question(sock))] = sock
                task.add_done_callback(lambda _: callers.pop(task).close())
                if len(callers) > _MOST_CALLERS:
                    next(iter(callers)).cancel()

        loop.add_reader(self._listener.fileno(), on_caller)
        try:
            await guest
            return admitted.pop()
        finally:
            loop.remove_reader(self._listener.fileno())
            self.close()
            for task in callers:
                task.cancel()
            for sock in admitted:
                sock.close()


async def knock(invitation: Invitation) -> socket.socket:
    """Raises OSError if the door is gone, or is not the one that made the invitation."""
    address = invitation.address
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(
            socket.socket(socket.AF_UNIX if isinstance(address, str) else family_of(address[0]))
        )
        sock.setblocking(False)
        if not isinstance(address, str):
            tune(sock)
        await asyncio.get_running_loop().sock_connect(sock, address)
        await _prove(sock, invitation.secret, b"guest", b"door")
        on_failure.pop_all()
    return sock


async def _prove(sock: socket.socket, secret: bytes, role: bytes, peers_role: bytes) -> None:
    """The roles keep one end's proof from being played back to it as the other's."""
    ours = secrets.token_bytes(_TOKEN_BYTES)
    theirs = await _swap(sock, ours)
    proof = await _swap(sock, hmac.digest(secret, role + theirs + ours, "sha256"))
    if not hmac.compare_digest(proof, hmac.digest(secret, peers_role + ours + theirs, "sha256")):
        raise ConnectionRefusedError("the other end does not know the link's secret")


async def _swap(sock: socket.socket, token: bytes) -> bytes:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(sock, token)
    received = b""
    while len(received) < _TOKEN_BYTES:
        if not (more := await loop.sock_recv(sock, _TOKEN_BYTES - len(received))):
            raise ConnectionResetError("the other end left before it had proved the link's secret")
        received += more
    return received
