"""The engine keeps this for each request on a worker, beside the state that the table keeps."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiodag.protocol.frames import Route
from aiodag.transport.link import Link
from aiodag.transport.streams import Inbox, Reader, Sender, Writer
from aiodag.worker.engine.table import RequestState


class LinkedRoute(Route):
    """This is a route, with the links that lead along it from this worker."""

    links: dict[int, Link] = {}  # noqa: RUF012 (msgspec copies it)
    """These links lead to the client and to each neighbour, by place."""
    senders: dict[int, Sender] = {}  # noqa: RUF012
    """Each edge has its link, or what stands in for that if the edge has a tensor transport."""
    communicator: Any = None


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
    """Few requests change these fields, so they are defaults on the class."""

    route: LinkedRoute
    values: dict[int, Any]
    """The values are kept by slot."""
    streams: Streams | None = None
    name: str | None = None
    """The client may have named the request."""
    parent_span: bytes | None = None
    has_context: bool = False
    cancellers: tuple[Callable[[], object], ...] = ()
    """Each cancels a piece of its running user code."""
