"""A peer is a worker, or a client in another process, as the controller sees it: the far end of a control link."""

from __future__ import annotations

import asyncio
import itertools
import pickle
from typing import Any

from aiodag.errors import ActorDiedError
from aiodag.protocol import messages
from aiodag.protocol.messages import Message
from aiodag.serialization.failures import unpack_failure
from aiodag.serialization.values import Packed
from aiodag.transport.link import Link

DEATH_SECONDS = 0.25
"""Others may notice a death before the controller does. This long is left for the real cause to be reported."""

_ids = itertools.count(1)
_call_numbers = itertools.count(1)


class RpcStub:
    """It sends messages on a control link, and matches their replies to them."""

    control: Link

    def __init__(self) -> None:
        self.death: str | None = None
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, message: Message, attachment: Packed = b"", link: Link | None = None) -> Any:
        """Sends a message, and gives its reply or raises the exception that the reply carries."""
        if isinstance(reply := await self.call(message, attachment, link), Exception):
            raise reply
        return reply

    def call(self, message: Message, attachment: Packed = b"", link: Link | None = None) -> asyncio.Future[Any]:
        """Sends a message now. The future's result is the reply, or an exception, as when the other end dies."""
        reply = self._loop.create_future()
        if self.death is not None:
            reply.set_result(ActorDiedError(self.death))
            return reply
        (link or self.control).tell(message, number := next(_call_numbers), attachment)
        self._calls[number] = reply
        reply.add_done_callback(lambda _: self._calls.pop(number))
        return reply

    def _on_reply(self, message: messages.Reply, call: int, attachment: bytes) -> None:
        if (reply := self._calls.get(call)) and not reply.done():
            try:
                reply.set_result(unpack_failure(attachment) if message.has_failed else pickle.loads(attachment))
            except Exception as error:  # A forwarded call's result may be of a class that cannot be loaded here.
                reply.set_result(error)

    def _fail_calls(self, death: str) -> None:
        self.death = death
        for reply in self._calls.values():
            if not reply.done():
                reply.set_result(ActorDiedError(death))


class Peer(RpcStub):
    host: str | None
    address: str

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.id = next(_ids)
        self.connections: dict[Peer | None, asyncio.Task[Any]] = {}
        """Each task connects it to a peer or, under None, starts a worker's communication thread."""

    def on_partition(self, peer: Peer) -> None:
        """Both peers are alive, but cannot reach each other. So one of them must be restarted."""
        raise NotImplementedError

    def _on_peer_lost(self, message: messages.PeerLost) -> None:
        for peer in (each for each in self.connections if each and each.id == message.peer):
            self._loop.call_later(DEATH_SECONDS, self.on_partition, peer)

    def _disconnect_peers(self) -> None:
        for peer in filter(None, self.connections):
            peer.connections.pop(self, None)
            peer.control.tell(messages.RemovePeer(self.id))
        self.connections.clear()
