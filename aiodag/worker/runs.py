"""One request's progress on one actor."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from aiodag.channels.channel import Inbox, Reader, Writer
from aiodag.channels.link import Link

if TYPE_CHECKING:
    from aiodag.worker.batches import Entry
    from aiodag.worker.graphs import InstalledGraph
    from aiodag.worker.steps import Step
    from aiodag.worker.tags import Tag


class Streams:
    """A request's channels on one actor, by edge, and its readers, by call."""

    def __init__(self) -> None:
        self.writers: dict[int, Writer] = {}
        self.inboxes: dict[int, Inbox] = {}
        self.readers: dict[int, list[Reader]] = {}

    def close(self) -> None:
        """Free unread items now. A channel's ends refer to each other, so they would wait for the collector."""
        for inbox in self.inboxes.values():
            inbox.end()
        for readers in self.readers.values():
            for reader in readers:
                reader.leave()


class Run:
    streams: Streams

    def __init__(self, graph: InstalledGraph, request: int) -> None:
        self.graph = graph
        self.request = request
        self.links = graph.only_links or graph.links_on(request % graph.routes)
        """To the caller and to each peer on its route, by place."""
        self.values: dict[int, Any] = graph.constants.copy()
        self.unfinished = graph.endings
        """Calls, and streams from other actors, that have not ended."""
        self.arrived = 0
        """A bit for each source that has ended."""
        self.cursor = 0
        """The index of the call whose turn it is."""
        self.queued = False
        """Whether that call is on its way to starting."""
        self.ready_at = 0.0
        """Since when."""
        self.skips = False
        """Whether that call is to be skipped."""
        self.aborted = False
        self.running = 0
        """Tasks that were created, and entries of batches that have begun, which have not ended."""
        self.tasks: tuple[asyncio.Task[None] | Entry, ...] = ()
        """Those of them that have begun."""
        self.parked: tuple[Step, ...] = ()
        """Calls over a stream whose turn has passed, and whose other arguments are still to come."""
        self.debts: tuple[tuple[int, int], ...] = ()
        """The edge and size of each large value for which TAKEN is owed."""
        self.unheard: set[Link] | None = None
        """Once it is cancelled: the links on which frames about it could still come."""
        self.tag: Tag | None = None
        self.failure: tuple[Step, str] | None = None
        """The call that raised, and the exception's type."""

    @property
    def name(self) -> int | str:
        return (self.tag and self.tag.request_id) or self.request
