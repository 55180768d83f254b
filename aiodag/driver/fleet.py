"""The actors that one loop has started with one launcher. Open graphs share them through leases."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from aiodag import launchers
from aiodag.channels import frames
from aiodag.channels.hub import Hub
from aiodag.channels.link import Link
from aiodag.driver.members import Member
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor

_fleets: dict[tuple[asyncio.AbstractEventLoop, str], Fleet] = {}


class Fleet:
    def __init__(self, launcher: str) -> None:
        self.launcher_name = launcher
        self.launcher = launchers.make_launcher(launcher)
        self.hub = Hub(self, self.launcher.poll_window)
        self.graphs: dict[int, Callable[[Link, int, int, int, Any], None]] = {}
        """Who handles each open graph's frames."""
        self.members: dict[Actor, Member] = {}
        self.leases = 0
        self._by_link: dict[Link, Member] = {}
        self._starting = asyncio.Lock()

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        if handle := self.graphs.get(graph):
            handle(link, kind, request, edge, payload)
        elif kind == frames.REPLY:
            self._by_link[link].on_reply(request, payload)

    def on_lost(self, link: Link, error: Exception | None) -> None:
        self._by_link[link].on_lost(error)

    def work(self) -> bool:
        """Results wake their own tasks."""
        return False

    async def enlist(self, actors: Mapping[Actor, str], into: dict[Actor, Member]) -> None:
        """Count one more user of each actor, and start those that are not running."""
        async with self._starting:
            for actor, name in actors.items():
                self._check_not_elsewhere(actor, name)
                if (member := self.members.get(actor)) and member.users:
                    member.users += 1
                    into[actor] = member
                elif member:
                    # It may hold a GPU or a port that its successor needs.
                    await asyncio.wait([member.life])
            new = {actor: name for actor, name in actors.items() if actor not in into}
            if new:
                await self.launcher.prepare(new)
            for actor, name in new.items():
                member = Member(actor, name, self.launcher, self.hub, self._by_link)
                member.users = 1
                into[actor] = self.members[actor] = member

    def _check_not_elsewhere(self, actor: Actor, name: str) -> None:
        for (loop, launcher), fleet in list(_fleets.items()):
            member = fleet.members.get(actor)
            if fleet is not self and member and member.users and not member.life.done():
                where = f"with the {launcher} launcher" if loop is self.hub.loop else "on another event loop"
                raise GraphError(
                    f"{name} is running {where}: open graphs that share an actor must use the same "
                    "launcher and event loop"
                )


class Lease:
    """Keeps actors running until it is released."""

    def __init__(self, launcher: str) -> None:
        self._key = (asyncio.get_running_loop(), launchers.resolve_name(launcher))
        if self._key not in _fleets:
            _fleets[self._key] = Fleet(self._key[1])
        self.fleet = _fleets[self._key]
        self.fleet.leases += 1
        self.members: dict[Actor, Member] = {}

    async def take(self, actors: Mapping[Actor, str]) -> None:
        await self.fleet.enlist(actors, self.members)
        await all_or_none(member.started() for member in self.members.values())

    async def release(self) -> None:
        fleet = self.fleet
        for member in self.members.values():
            member.users -= 1
        unused = [member for member in self.members.values() if not member.users]
        for member in unused:
            member.stop()
        try:
            if unused:
                await asyncio.wait([member.life for member in unused])
        finally:
            for member in unused:
                if fleet.members.get(member.actor) is member:
                    del fleet.members[member.actor]
            fleet.leases -= 1
            if not fleet.leases:
                del _fleets[self._key]
                fleet.hub.close()


async def all_or_none(coroutines: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Run these side by side. The first error cancels the rest, and is raised as it is."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
