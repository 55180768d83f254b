"""This program is one front end of `aiodag serve --workers`. Its controller starts it."""

from __future__ import annotations

import asyncio
import ctypes
import os
import signal
import socket
import sys
from typing import Any

import uvloop
from prometheus_client import REGISTRY

from aiodag import hosting
from aiodag_server.http import front_ends
from aiodag_server.http.front_ends import ServiceMetrics
from aiodag_server.http.streaming import StreamAborted
from aiodag_server.running.channel import Channel
from aiodag_server.running.counts import SharedCounts
from aiodag_server.running.listeners import Serving, SiteServer
from aiodag_server.running.output import set_up_logging
from aiodag_server.running.reloading import report_failure, stage_again
from aiodag_server.running.roles import FrontEndRole, Tickets
from aiodag_server.running.sites import Staged, make_site
from aiodag_server.running.targets import Target

_PR_SET_PDEATHSIG = 1


class FrontEnd:
    """The controller calls its `on_` methods: `load`, then `open`, then any of the others."""

    def __init__(self, channel: int, library: int, listener: int, counts: int, size: int, index: int) -> None:
        self.counts = SharedCounts(counts, size, index)
        self._listener = socket.socket(fileno=listener)
        self._role = FrontEndRole(hosting.FrontEnd(socket.socket(fileno=library)), self.counts)
        self._channel = Channel(socket.socket(fileno=channel), self)
        self._serving: asyncio.Task[None] | None = None
        self._staged: Staged | None = None
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        front_ends.others = self
        self._channel.life.add_done_callback(lambda _: os._exit(1))  # The controller is gone, and so are the actors.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stopping.set)
        await self._stopping.wait()
        if self._serving is not None:
            await asyncio.wait([self._serving])
        await self._role.front_end.close()

    async def gather(self, with_families: bool) -> ServiceMetrics:
        return await self._channel.call("gather", with_families)  # type: ignore[no-any-return]

    async def on_load(self, target: Target, serving: Serving, sources: Any, path: list[str], listens: bool) -> None:
        """A front end that replaces another does not listen until it can serve, because the others can."""
        sys.path[:] = path
        hosting.use_sources(sources)
        self._target = target
        # In a thread, because the module may start a loop of its own.
        loaded = await asyncio.to_thread(target.load)
        set_up_logging(ignored=StreamAborted)
        await self._role.front_end.open()
        self._server = SiteServer(make_site(loaded, serving.settings, self._role), serving, self._listener, self.counts)
        if listens:
            self._server.listen()

    async def on_open(self, tickets: Tickets) -> None:
        self._role.tickets = tickets
        opened = asyncio.get_running_loop().create_future()

        async def serve() -> None:
            async with self._server.running():
                opened.set_result(None)
                await self._stopping.wait()
            await self._channel.call("report", front_ends.request_metrics())

        self._serving = asyncio.create_task(serve())
        await asyncio.wait([opened, self._serving], return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            await self._serving

    async def on_stage(self, tickets: Tickets, sources: Any) -> None:
        if self._stopping.is_set():
            return
        self._role.tickets = tickets
        hosting.use_sources(sources)
        self._staged = await stage_again(self._target, self._server.site)

    async def on_discard(self, sources: Any) -> None:
        hosting.use_sources(sources)
        if (staged := self._staged) is not None:
            self._staged = None
            await staged.discard()

    async def on_switch(self) -> None:
        if (staged := self._staged) is not None:
            self._staged = None
            report_failure(self._server.switch(staged))

    async def on_read_metrics(self, with_families: bool) -> tuple[Any, list[Any]]:
        return front_ends.request_metrics(), list(REGISTRY.collect()) if with_families else []


def main() -> None:
    if sys.platform == "linux":
        # The kernel does it, because a flow that computes would keep the loop from noticing.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # They are the controller's to act on.
    numbers = list(map(int, sys.argv[1:]))
    for descriptor in numbers[:4]:
        os.set_inheritable(descriptor, False)

    async def run() -> None:
        await FrontEnd(*numbers).run()
        sys.stdout.flush()
        os._exit(0)  # The end of the channel's task would be taken for the controller's death.

    uvloop.run(run())


if __name__ == "__main__":
    main()
