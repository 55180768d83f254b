"""Imports the TARGET again, on SIGHUP or when one of its files changes, and updates what is served."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiodag
from aiodag import hosting
from aiodag_server.errors import UsageError, report_of
from aiodag_server.running import reimporting
from aiodag_server.running.channel import ChannelError
from aiodag_server.running.output import say
from aiodag_server.running.sites import Site, Staged
from aiodag_server.running.targets import Target

logger = logging.getLogger("aiodag.server")

_PROGRESS_SECONDS = 10

Starting = Callable[[], contextlib.AbstractAsyncContextManager[None]]
"""It surrounds the start of a new version's actors, and may end that with an error."""


async def stage_again(target: Target, site: Site, starting: Starting = contextlib.nullcontext) -> Staged:
    """If the import or the start fails, or the result is discarded, the old modules are as they were."""
    old = target.modules()
    with contextlib.ExitStack() as on_failure:
        hosting.pin_modules(site.dags, old)
        # Whichever version is in service in the end has the modules that are then loaded.
        on_failure.callback(lambda: hosting.pin_modules(site.dags, None))
        on_failure.enter_context(reimporting.replacing(old, *target.home))
        # In a thread, because requests go on meanwhile, and the module may start a loop of its own.
        loaded = await asyncio.to_thread(target.load)
        async with starting():
            staged = await site.stage(loaded)
        ending = on_failure.pop_all()

    def switch() -> Awaitable[Any]:
        with ending:
            return staged.switch()

    async def discard() -> None:
        with contextlib.suppress(_Discarded), ending:
            await staged.discard()
            raise _Discarded

    return Staged(switch, discard)


class _Discarded(Exception):
    pass


class _Superseded(Exception):
    pass


async def show_progress(started: float) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        say(f"Still starting after {time.monotonic() - started:.0f} s")


class Reloader:
    """It does one reload at a time. A new request cancels a reload whose actors are still starting, or are stuck."""

    def __init__(
        self, target: Target, reload: Callable[[Starting], Awaitable[Awaitable[Any]]], watches_files: bool
    ) -> None:
        """`reload` returns once it has switched, and gives what ends when the old version has stopped."""
        self._target = target
        self._reload = reload
        self._watches_files = watches_files
        self._wanted = asyncio.Event()
        self._limit: asyncio.Timeout | None = None
        self._has_failed = False
        self._files: set[str] = set()
        self._watcher: asyncio.Task[None] | None = None

    def request(self) -> None:
        self._wanted.set()
        if self._limit is not None and not self._limit.expired():
            self._limit.reschedule(0)

    @contextlib.asynccontextmanager
    async def _starting(self) -> AsyncIterator[None]:
        progress = asyncio.create_task(show_progress(time.monotonic()))
        try:
            async with asyncio.timeout(0 if self._wanted.is_set() else None) as self._limit:
                yield
        except TimeoutError:
            if self._limit is not None and self._limit.expired():
                raise _Superseded from None
            raise
        finally:
            self._limit = None
            progress.cancel()

    async def run(self) -> None:
        try:
            while True:
                self._watch_files()
                await self._wanted.wait()
                self._wanted.clear()
                await self._reload_once()
        finally:
            if self._watcher is not None:
                self._watcher.cancel()

    async def _reload_once(self) -> None:
        if self._target.name is None:
            say("There is no TARGET to import again", "WARNING")
            return
        say(f"Importing {self._target.name} again")
        started, self._has_failed = time.monotonic(), True
        try:
            report_failure(await self._reload(self._starting))
        except _Superseded:
            say("That start is given up for a newer version")
        except (UsageError, aiodag.GraphError, ChannelError) as error:
            logger.error("the update failed, and the old version goes on: %s", error)
        except (Exception, SystemExit) as error:
            logger.error("the update failed, and the old version goes on\n%s", report_of(error))
        else:
            self._has_failed = False
            say(f"Updated after {time.monotonic() - started:.1f} s")

    def _watch_files(self) -> None:
        if not self._watches_files:
            return
        before = {os.path.dirname(each) for each in self._files}
        self._files |= {file for each in self._target.modules().values() if (file := vars(each).get("__file__"))}
        # These include the modules beside them, which a method or a flow may import later.
        home = os.path.join(self._target.home[0], "")
        self._files |= {each.file for each in hosting.read_sources().values() if each.file.startswith(home)}
        if (folders := {os.path.dirname(each) for each in self._files}) != before:
            if self._watcher is not None:
                self._watcher.cancel()
            self._watcher = asyncio.create_task(self._watch(folders))

    async def _watch(self, folders: set[str]) -> None:
        """It watches folders, because an editor may replace a file. A failed import may have needed any file there."""
        import watchfiles

        def matters(_: object, path: str) -> bool:
            return path in self._files or (self._has_failed and path.endswith(".py"))

        async for _ in watchfiles.awatch(*filter(os.path.isdir, folders), watch_filter=matters, recursive=False):
            self.request()


def report_failure(ending: Awaitable[Any]) -> None:
    """Log the error if an old version fails while it stops, because nothing else waits for `ending`."""
    asyncio.ensure_future(ending).add_done_callback(_on_old_version_end)


def _on_old_version_end(ending: asyncio.Future[Any]) -> None:
    if not ending.cancelled() and (error := ending.exception()):
        logger.error("the old version failed while it stopped", exc_info=error)
