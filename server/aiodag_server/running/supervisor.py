"""The controller of `aiodag serve --workers` starts the front ends, restarts those that die, and updates them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from typing import Any

from aiodag import hosting
from aiodag_server.errors import UsageError
from aiodag_server.http.front_ends import ServiceMetrics
from aiodag_server.http.metrics import RequestMetrics
from aiodag_server.running.channel import Channel, ChannelError, GoneError
from aiodag_server.running.counts import SharedCounts
from aiodag_server.running.garbage import collecting_after
from aiodag_server.running.listeners import Serving
from aiodag_server.running.reloading import Starting, stage_again
from aiodag_server.running.roles import ControllerRole, Tickets
from aiodag_server.running.sites import make_site
from aiodag_server.running.targets import Loaded, Target

logger = logging.getLogger("aiodag.server")

_IMPORT_PATH = [os.path.abspath(each) for each in sys.path]
"""Front ends start with this path. It lacks the TARGET's folder, whose modules could hide those that they need."""
_EXIT_CHECK_SECONDS = 0.005
_METRICS_SECONDS = 1.0
"""A front end's metrics are read this often, and are waited for this long."""
_EXIT_GRACE_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0


class _FrontEnd:
    def __init__(self, supervisor: Supervisor, index: int, shared: list[int], size: int) -> None:
        self.index = index
        self.requests: dict[str, RequestMetrics] = {}
        self.families: list[Any] = []
        """These are the metrics that its own Prometheus registry had at the last scrape."""
        self.is_open = False
        self._supervisor = supervisor
        (channel, far_channel), (library, far_library) = socket.socketpair(), socket.socketpair()
        with far_channel, far_library:
            descriptors = [far_channel.fileno(), far_library.fileno(), *shared]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "aiodag_server.running.front_end", *map(str, (*descriptors, size, index))],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_IMPORT_PATH)},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # Ctrl-C then reaches only the controller.
            )
        self.channel = Channel(channel, self)
        self._client = supervisor.role.host.serve(f"front end {index}", library)

    async def on_gather(self, with_families: bool) -> ServiceMetrics:
        return await self._supervisor.gather(with_families)

    async def on_report(self, requests: dict[str, RequestMetrics]) -> None:
        self.requests = requests

    async def read_metrics(self, with_families: bool) -> None:
        """A front end that is busy or gone is counted with its last metrics."""
        with contextlib.suppress(ChannelError, TimeoutError):
            async with asyncio.timeout(_METRICS_SECONDS):
                self.requests, families = await self.channel.call("read_metrics", with_families)
                if with_families:
                    self.families = families

    async def ended(self) -> None:
        """It polls too, because a child of the process may hold the channel open."""
        while self.process.poll() is None and not self.channel.life.done():
            await asyncio.wait([self.channel.life], timeout=_METRICS_SECONDS)
            await self.read_metrics(False)

    async def kill(self) -> None:
        self.is_open = False
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        while self.process.poll() is None:
            await asyncio.sleep(_EXIT_CHECK_SECONDS)
        for task in (self.channel.life, self._client):
            task.cancel()
        await asyncio.wait([self.channel.life, self._client])


class Supervisor:
    def __init__(self, target: Target, loaded: Loaded, serving: Serving, listener: socket.socket, size: int) -> None:
        self.role = ControllerRole()
        self.site = make_site(loaded, serving.settings, self.role)
        self._target, self._serving, self._listener, self._size = target, serving, listener, size
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self._file.truncate(SharedCounts.size(size))
        self._counts = SharedCounts(self._file.fileno(), size)
        self._front_ends: dict[int, _FrontEnd] = {}
        self._requests_of_dead: dict[str, RequestMetrics] = {}
        self._sources = hosting.read_sources()
        self._tickets: Tickets = {}
        self._changing = asyncio.Lock()
        """It is held while a front end starts and during an update, so that all front ends have one version."""

    def _start(self, index: int) -> _FrontEnd:
        self._counts.clear(index)
        self._front_ends[index] = _FrontEnd(self, index, [self._listener.fileno(), self._file.fileno()], self._size)
        return self._front_ends[index]

    async def _load(self, front_end: _FrontEnd, listens: bool) -> None:
        await front_end.channel.call("load", self._target, self._serving, self._sources, sys.path, listens)

    async def _open(self, front_end: _FrontEnd) -> None:
        await front_end.channel.call("open", self._tickets)
        front_end.is_open = True

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        first = [self._start(index) for index in range(self._size)]
        loading = asyncio.ensure_future(_all(self._load(each, listens=True) for each in first))
        keeping: list[asyncio.Task[None]] = []
        try:
            async with self.site.running():
                try:
                    self._tickets, self.role.tickets = self.role.tickets, {}
                    try:
                        await loading
                        await _all(map(self._open, first))
                    except ChannelError as error:
                        raise UsageError(f"a front end could not start: {error}") from None
                    keeping = [asyncio.create_task(self._keep_running(each)) for each in first]
                    yield
                    await _cancel(keeping)
                    await self._drain()
                finally:
                    await _cancel([loading, *keeping])
                    await self._kill_all()
        finally:
            await _cancel([loading])
            await self._kill_all()

    async def _drain(self) -> None:
        self._listener.close()
        for each in self._front_ends.values():
            each.process.send_signal(signal.SIGTERM if each.is_open else signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._serving.settings.drain_timeout + _EXIT_GRACE_SECONDS):
                await _all(each.ended() for each in self._front_ends.values())

    async def _kill_all(self) -> None:
        await _all(self._remove(each) for each in list(self._front_ends.values()))

    async def _remove(self, front_end: _FrontEnd) -> None:
        await front_end.kill()
        if self._front_ends.pop(front_end.index, None):
            _add(self._requests_of_dead, front_end.requests)
            self._counts.clear(front_end.index)

    async def _keep_running(self, front_end: _FrontEnd) -> None:
        while True:
            await front_end.ended()
            await self._remove(front_end)
            status = front_end.process.returncode
            logger.warning("front end %d ended with status %d; it will be restarted", front_end.index, status)
            front_end = await self._restart(front_end.index)

    async def _restart(self, index: int) -> _FrontEnd:
        pause = _FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            pause = min(4 * pause, _LONGEST_PAUSE)
            async with self._changing:
                try:
                    await self._load(front_end := self._start(index), listens=False)
                    await self._open(front_end)
                    return front_end
                except (ChannelError, OSError) as error:
                    logger.error("front end %d could not start; the next try is in %g s: %s", index, pause, error)
                    if index in self._front_ends:
                        await self._remove(self._front_ends[index])

    async def reload(self, starting: Starting) -> Awaitable[Any]:
        """Every process starts the new version before any takes a request on it."""
        async with self._changing:
            self.role.tickets = {}
            staged = await stage_again(self._target, self.site, starting)
            try:
                sources = await asyncio.to_thread(hosting.read_sources)
                await self._call_all("stage", self.role.tickets, sources)
            except BaseException as error:
                if isinstance(error, Exception):
                    await self._call_all("discard", self._sources)
                await staged.discard()
                raise
            self._tickets, self._sources = self.role.tickets, sources
            try:
                await self._call_all("switch")
            finally:
                ending = staged.switch()
            return collecting_after(ending)

    async def _call_all(self, method: str, *arguments: Any) -> None:
        """A front end that dies meanwhile is left out. It comes back with whichever version is then in service."""

        async def call(front_end: _FrontEnd) -> None:
            with contextlib.suppress(GoneError):
                await front_end.channel.call(method, *arguments)

        await _all(call(each) for each in self._front_ends.values() if each.is_open)

    async def gather(self, with_families: bool) -> ServiceMetrics:
        await _all(each.read_metrics(with_families) for each in self._front_ends.values())
        requests: dict[str, RequestMetrics] = {}
        families = []
        _add(requests, self._requests_of_dead)
        for each in self._front_ends.values():
            _add(requests, each.requests)
            families += [(each.index, family) for family in each.families if with_families]
        return ServiceMetrics(requests, families, sum(each.is_open for each in self._front_ends.values()))


def _add(totals: dict[str, RequestMetrics], more: dict[str, RequestMetrics]) -> None:
    for name, metrics in more.items():
        totals.setdefault(name, RequestMetrics()).add(metrics)


async def _all(work: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Waits for all of them, and only then raises the first error."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
