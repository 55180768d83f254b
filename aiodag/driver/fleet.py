"""The actors that one loop has started with one launcher. Open graphs share them through leases."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from aiodag import launchers
from aiodag.channels import frames
from aiodag.channels.hub import Hub
from aiodag.channels.link import Link
from aiodag.compiler.placement import gpu_ties
from aiodag.compiler.plan import Plan
from aiodag.driver import tracing
from aiodag.driver.barriers import Barriers
from aiodag.driver.members import Member
from aiodag.driver.replicas import Replica, seats_for
from aiodag.driver.together import all_or_none
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import Ties

_fleets: dict[tuple[asyncio.AbstractEventLoop, str], Fleet] = {}


@dataclass
class Crew:
    """An actor's replicas, and how many leases use them."""

    replicas: list[Replica]
    users: int = 1

    @property
    def lives(self) -> list[asyncio.Task[None]]:
        return [replica.life for replica in self.replicas]


class Fleet:
    def __init__(self, launcher: str) -> None:
        self.launcher_name = launcher
        self.launcher = launchers.make_launcher(launcher)
        self.hub = Hub(self, self.launcher.poll_window)
        self.graphs: dict[int, Callable[[Link, int, int, int, Any], None]] = {}
        """Who handles each open graph's frames."""
        self.crews: dict[Actor, Crew] = {}
        self.barriers = Barriers()
        self.leases = 0
        self.by_link: dict[Link, Member] = {}
        self._starting = asyncio.Lock()

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        if handle := self.graphs.get(graph):
            handle(link, kind, request, edge, payload)
        elif kind == frames.REPLY:
            self.by_link[link].on_reply(request, edge, payload)
        elif kind == frames.SPAN:
            tracing.export(self.by_link[link].name, payload)
        elif kind == frames.FIGURES and not graph:
            member = self.by_link[link]
            member.busy_seconds = max(member.busy_seconds, payload)  # It comes by two links.
        elif kind == frames.SEVERED:
            self.by_link[link].on_severed(edge)
        elif kind == frames.FATAL:
            member = self.by_link[link]
            member.kill(f"the actor {member.name.rsplit(' rank ', 1)[0]} was stopped: {payload}")

    def on_lost(self, link: Link, error: Exception | None) -> None:
        self.by_link[link].on_lost(link, error)

    def work(self) -> bool:
        """Results wake their own tasks."""
        return False

    def needs_loop(self) -> bool:
        return True

    async def enlist(self, actors: Mapping[Actor, str], ties: Ties, into: dict[Actor, Crew]) -> None:
        """Count one more user of each actor, and start those that are not running."""
        async with self._starting:
            for actor, name in actors.items():
                self._check_not_elsewhere(actor, name)
                if (crew := self.crews.get(actor)) and crew.users:
                    crew.users += 1
                    into[actor] = crew
                elif crew:
                    # It may hold a GPU or a port that its successor needs.
                    await asyncio.wait(crew.lives)
            new = {actor: seats_for(actor, name, self.launcher) for actor, name in actors.items() if actor not in into}
            if new:
                starting = [seat for replicas in new.values() for seats in replicas for seat in seats]
                await self.launcher.prepare(starting, ties)
            for actor, replicas in new.items():
                crew = into[actor] = self.crews[actor] = Crew([Replica(seats, self) for seats in replicas])
                for replica in crew.replicas:
                    replica.watchers.add(self.barriers.on_change)

    def _check_not_elsewhere(self, actor: Actor, name: str) -> None:
        for (loop, launcher), fleet in list(_fleets.items()):
            crew = fleet.crews.get(actor)
            if fleet is not self and crew and crew.users and not all(life.done() for life in crew.lives):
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
        self.crews: dict[Actor, Crew] = {}

    async def take(self, plan: Plan) -> None:
        await self.fleet.enlist({actor: plan.actors[actor] for actor in plan.stages()}, gpu_ties(plan), self.crews)
        await all_or_none(_started(crew) for crew in self.crews.values())

    async def release(self) -> None:
        fleet = self.fleet
        for crew in self.crews.values():
            crew.users -= 1
        unused = {actor: crew for actor, crew in self.crews.items() if not crew.users}
        for crew in unused.values():
            for replica in crew.replicas:
                replica.stop()
        try:
            if unused:
                await asyncio.wait([life for crew in unused.values() for life in crew.lives])
        finally:
            for actor, crew in unused.items():
                if fleet.crews.get(actor) is crew:
                    del fleet.crews[actor]
            fleet.leases -= 1
            if not fleet.leases:
                del _fleets[self._key]
                fleet.hub.close()


async def _started(crew: Crew) -> None:
    """An actor that is already serving is joined as it is, unless none of its replicas is up."""
    if not (crew.users > 1 and all(each.pid for each in crew.replicas) and any(each.leader for each in crew.replicas)):
        await all_or_none(replica.started() for replica in crew.replicas)
