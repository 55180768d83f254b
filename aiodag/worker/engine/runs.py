"""The engine keeps this for each request on a worker, beside the state that the table keeps."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiodag.protocol.frames import Route
from aiodag.transport.link import Link
from aiodag.transport.streams import Inbox, Reader, Sender, Writer
from aiodag.worker.engine.table import RequestState, WorkerTable


class LinkedRoute(Route):
    """This is a route, with the links that lead along it from this worker."""

    def __init__(self, key: bytes) -> None:
        super().__init__(key)
        self.links: dict[int, Link] = {}
        """These links lead to the client and to each neighbour, by place."""
        self.senders: dict[int, Link | Sender] = {}
        """Each edge has its link, or what stands in for that if the edge has a tensor transport."""
        self.communicator: Any = None


class Streams:
    """A request's channels on one worker are kept by edge, and its readers by call."""

    def __init__(self) -> None:
        self.writers: dict[int, Writer] = {}
        self.inboxes: dict[int, Inbox] = {}
        self.readers: dict[int, list[Reader]] = {}

    def cancel_reads(self) -> None:
        """No more items will come. A method may swallow its cancellation, and must not wait for one after that."""
        for inbox in self.inboxes.values():
            inbox.end(asyncio.CancelledError)

    def close(self) -> None:
        """Frees unread items now. A channel's ends refer to each other, so they would wait for the collector."""
        for inbox in self.inboxes.values():
            inbox.end()
        for readers in self.readers.values():
            for reader in readers:
                reader.leave()


class Run(RequestState):
    def __init__(self, table: WorkerTable[Any], attempt: int, route: LinkedRoute, values: dict[int, Any]) -> None:
        super().__init__(table, attempt, route)
        self.links = route.links
        self.senders = route.senders
        self.communicator = route.communicator
        self.values = values
        """The values are kept by slot."""
        self.streams: Streams | None = None
        self.name: str | None = None
        """The client may have named the request."""
        self.parent_span: bytes | None = None
        self.has_context = False
        self.inner_requests = 0
        """Its calls have this many requests out to the graphs that the actor holds."""
        self.cancellers: tuple[Callable[[], object], ...] = ()
        """Each cancels a piece of its running user code."""
