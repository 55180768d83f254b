"""Serves a site on a socket, for a process that serves alone and for a front end alike."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiodag_server.http.server import listening
from aiodag_server.http.server.connections import Server
from aiodag_server.running.garbage import collect_rarely, collecting_after
from aiodag_server.running.sites import Site, Staged
from aiodag_server.settings import Settings


@dataclass(frozen=True)
class Serving:
    """These are the flags that say how to serve."""

    settings: Settings
    keep_alive: float
    tls_cert: Path | None
    tls_key: Path | None


class SiteServer:
    def __init__(self, site: Site, serving: Serving, listener: socket.socket, counts: Any = None) -> None:
        self.site = site
        self.server = Server(
            site.app, serving.settings.body_timeout, serving.keep_alive, serving.settings.max_body_bytes
        )
        self._tls = listening.tls_context(serving.tls_cert, serving.tls_key)
        self._drain_timeout = serving.settings.drain_timeout
        self._listener = listener
        self._counts = counts
        self._serving: asyncio.Task[None] | None = None

    def listen(self) -> None:
        """If this comes before `running`, probes are answered while the actors start."""
        self._serving = self._serving or asyncio.create_task(
            self.server.serve_on(self._listener, self._tls, self._counts)
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Afterwards the requests end, then the actors stop, and then the connections close."""
        try:
            async with self.site.running():
                collect_rarely()
                self.listen()
                yield
                deadline = asyncio.get_running_loop().time() + self._drain_timeout
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self.server.flush()
        finally:
            self.server.should_exit = True
            if self._serving is not None:
                await self._serving

    def switch(self, staged: Staged) -> Awaitable[Any]:
        ending = collecting_after(staged.switch())
        self.server.set_app(self.site.app)
        return ending
