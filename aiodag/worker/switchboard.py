"""An actor's sockets, from when the caller has them made until they are put to use. Each goes by a *ticket*.

Where both ends are on the caller's host, it hands each a descriptor. Otherwise one opens a door, and one knocks.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable

from aiodag.channels.doors import Door, Invitation, knock
from aiodag.channels.tcp import family_of


class Switchboard:
    def __init__(self) -> None:
        self._sockets: dict[int, socket.socket] = {}
        self._on_their_way: dict[int, asyncio.Task[None]] = {}

    def put(self, ticket: int, sock: socket.socket) -> None:
        self._sockets[ticket] = sock

    def open_door(self, ticket: int, host: str | None) -> Invitation:
        door = Door(host)
        self._expect(ticket, door.admit).add_done_callback(lambda _: door.close())
        return door.invitation

    def knock(self, ticket: int, invitation: Invitation) -> None:
        self._expect(ticket, lambda: knock(invitation))

    def listen(self, ticket: int, host: str) -> int:
        """For a process group's store. Gives the port."""
        self.put(ticket, listener := socket.create_server((host, 0), family=family_of(host)))
        return int(listener.getsockname()[1])

    def _expect(self, ticket: int, connect: Callable[[], Awaitable[socket.socket]]) -> asyncio.Task[None]:
        async def wait() -> None:
            self.put(ticket, await connect())

        task = self._on_their_way[ticket] = asyncio.create_task(wait())
        return task

    async def take(self, ticket: int) -> socket.socket:
        if task := self._on_their_way.get(ticket):
            await task
        return self._sockets.pop(ticket)

    def discard(self, ticket: int) -> None:
        if (task := self._on_their_way.pop(ticket, None)) and not task.cancel() and not task.cancelled():
            task.exception()  # The caller has had it, or no longer cares.
        if sock := self._sockets.pop(ticket, None):
            sock.close()

    def close(self) -> None:
        for ticket in [*self._on_their_way, *self._sockets]:
            self.discard(ticket)
