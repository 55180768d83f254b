"""An update starts a Dag's next version, switches to it in one step, and retires the old one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from aiodag.driver.api.versions import Version, Versions
from aiodag.driver.requests.moving import move_unstarted
from aiodag.errors import ClosedError


class Update:
    """`start` comes first. If that succeeds, `switch` or `discard` must follow: other updates wait for it."""

    new: Version

    def __init__(
        self,
        versions: Versions,
        make: Callable[[Version], Version],
        open_version: Callable[[Version], Awaitable[None]],
        on_switch: Callable[[Version], None],
    ) -> None:
        """`make` is given the version in service, and gives the next."""
        self._versions = versions
        self._make = make
        self._open = open_version
        self._on_switch = on_switch

    async def run(self, overlap: bool, is_ordered: bool, timeout: float | None) -> None:
        """Makes the whole update. If it is cancelled before the switch, the old version stays in service."""
        task = asyncio.create_task(self._start_and_switch(overlap, is_ordered, timeout), name="aiodag updating a graph")
        self._versions.updates.add(task)
        task.add_done_callback(self._versions.updates.discard)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.cancel()
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            await asyncio.wait([task])
            raise
        if task.cancelled():
            raise ClosedError("the graph was closed during its update")
        await asyncio.wait([task.result()])

    async def _start_and_switch(self, overlap: bool, is_ordered: bool, timeout: float | None) -> asyncio.Task[None]:
        await self.start(overlap, is_ordered, timeout)
        return self.switch(timeout)

    async def start(self, overlap: bool = True, is_ordered: bool = False, timeout: float | None = None) -> None:
        versions = self._versions
        await versions.changing.acquire()
        old = versions.current
        try:
            if old.client.table.is_closed:
                raise ClosedError("the graph is closed")
            self.new = versions.staged = self._make(old)
        except BaseException:
            versions.changing.release()
            raise
        try:
            if self.new.own_controller:
                await self.new.own_controller.keep()
            if not overlap:
                await self._make_room(old, timeout)
            await self._open(self.new)
            if overlap and is_ordered:  # A kept actor must end the old requests before it begins any new one.
                await self._pause_and_finish(old, timeout)
        except BaseException as error:
            await self.discard()
            if isinstance(error, Exception) and not overlap and old.own_controller:
                await old.own_controller.started()
            raise

    async def _pause_and_finish(self, old: Version, timeout: float | None) -> None:
        self._versions.share_limits(old)
        old.client.table.pause()
        old.client.perform()
        deadline = None if timeout is None else old.client.loop.time() + timeout
        await asyncio.gather(*(each.finish(deadline) for each in self._versions.serving))

    async def _make_room(self, old: Version, timeout: float | None) -> None:
        assert old.own_controller is not None
        await self._pause_and_finish(old, timeout)
        if self._versions.retiring:
            await asyncio.wait(self._versions.retiring.values())
        await old.own_controller.refresh()
        await old.own_controller.suspend()

    async def discard(self) -> None:
        await asyncio.shield(self._versions.in_background(self._discard()))

    async def _discard(self) -> None:
        versions = self._versions
        try:
            await asyncio.wait([self.new.close()])
        finally:
            old, versions.staged = versions.current, None
            if old.own_controller and (old.client.table.parked.size or not old.client.table.is_closed):
                old.own_controller.resume()
            old.client.table.resume()
            versions.share_limits_if_needed()
            versions.changing.release()

    def switch(self, timeout: float | None = None) -> asyncio.Task[None]:
        """Gives the task that ends when the old version has stopped."""
        versions, new = self._versions, self.new
        if versions.staged is not new:
            raise ClosedError("the graph was closed during its update")
        old, versions.current, versions.staged = versions.current, new, None
        versions.share_limits(old)
        versions.share_limits(new)
        if new.own_controller:
            new.own_controller.take_over()
        self._on_switch(new)
        retiring = versions.retire(old, None if timeout is None else old.client.loop.time() + timeout)
        move_unstarted(old.client, new.client)
        if old.client.table.is_closed:
            new.client.table.close()
        versions.changing.release()
        return retiring
