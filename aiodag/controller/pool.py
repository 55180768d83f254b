"""An actor pool holds the actors that one loop has started with one launcher. Open graphs share them through leases."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from aiodag import launchers
from aiodag.collectives.coordinator import Coordinator
from aiodag.compiler.placement import gpu_ties
from aiodag.compiler.plan import Plan
from aiodag.concurrency import all_or_none
from aiodag.controller.replicas import Directory, Replica, specs_for
from aiodag.controller.workers import Context, WorkerHandle
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import Ties
from aiodag.protocol.messages import Arrive, DeploymentReport, Verdict
from aiodag.transport.link import OnFrame
from aiodag.transport.reactor import Reactor

_pools: dict[tuple[asyncio.AbstractEventLoop, str], ActorPool] = {}


@dataclass
class ReplicaSet:
    replicas: list[Replica]
    users: int = 1
    """This many leases hold it."""

    @property
    def lives(self) -> list[asyncio.Task[None]]:
        return [replica.life for replica in self.replicas]

    async def started(self) -> None:
        """An actor that is serving already is joined as it is, unless none of its replicas is ready."""
        if not (self.users > 1 and all(each.pid for each in self.replicas) and any(r.leader for r in self.replicas)):
            await all_or_none(replica.started() for replica in self.replicas)


class ActorPool:
    def __init__(self, launcher: str, on_frame: OnFrame) -> None:
        self.launcher_name = launcher
        self.launcher = launchers.make_launcher(launcher)
        self.reactor = Reactor(asyncio.get_running_loop(), self.launcher.poll_seconds)
        self.coordinator = Coordinator()
        self.deployments: dict[int, Callable[[WorkerHandle, DeploymentReport, bytes], None]] = {}
        """Each open deployment has a handler here for what its workers report."""
        self.replica_sets: dict[Actor, ReplicaSet] = {}
        self.leases = 0
        self._context = Context(self.launcher, self.reactor, on_frame, self._on_report)
        self._starting = asyncio.Lock()

    def _on_report(self, worker: WorkerHandle, report: DeploymentReport, attachment: bytes) -> None:
        if handle := self.deployments.get(report.deployment):
            handle(worker, report, attachment)
        elif isinstance(report, Arrive):
            worker.data.tell(Verdict(report.ticket, error="the barrier's graph is closed"))

    async def acquire(self, actors: Mapping[Actor, str], ties: Ties, into: dict[Actor, ReplicaSet]) -> None:
        """Counts one more user of each actor, and starts those that are not running."""
        async with self._starting:
            for actor, name in actors.items():
                self._check_not_elsewhere(actor, name)
                if (running := self.replica_sets.get(actor)) and running.users:
                    running.users += 1
                    into[actor] = running
                elif running:  # It may hold a GPU or a port that its successor needs.
                    await asyncio.wait(running.lives)
            new = {actor: specs_for(actor, name, self.launcher) for actor, name in actors.items() if actor not in into}
            if new:
                await self.launcher.prepare([spec for each in new.values() for specs in each for spec in specs], ties)
            for actor, replicas in new.items():
                into[actor] = self.replica_sets[actor] = ReplicaSet([Replica(each, self._context) for each in replicas])
                for replica in into[actor].replicas:
                    replica.watchers[self._on_change] = None

    def _on_change(self, replica: Replica) -> None:
        if replica.leader is None:
            self.coordinator.on_death(replica)

    def _check_not_elsewhere(self, actor: Actor, name: str) -> None:
        for (loop, launcher), pool in list(_pools.items()):
            running = pool.replica_sets.get(actor)
            if pool is not self and running and running.users and not all(life.done() for life in running.lives):
                where = f"with the {launcher} launcher" if loop is self.reactor.loop else "on another event loop"
                raise GraphError(
                    f"{name} is running {where}: open graphs that share an actor must use the same "
                    "launcher and event loop"
                )


class Lease:
    """It keeps actors running until it is released."""

    def __init__(self, launcher: str, on_frame: OnFrame) -> None:
        self._key = (asyncio.get_running_loop(), launchers.resolve_name(launcher))
        if self._key not in _pools:
            _pools[self._key] = ActorPool(self._key[1], on_frame)
        self.pool = _pools[self._key]
        self.pool.leases += 1
        self._held: dict[Actor, ReplicaSet] = {}

    async def take(self, plan: Plan) -> Directory:
        await self.pool.acquire({actor: plan.actors[actor] for actor in plan.stages()}, gpu_ties(plan), self._held)
        await all_or_none(each.started() for each in self._held.values())
        return {actor: (name, self._held[actor].replicas) for actor, name in plan.actors.items()}

    async def release(self) -> None:
        pool = self.pool
        for each in self._held.values():
            each.users -= 1
        unused = {actor: each for actor, each in self._held.items() if not each.users}
        replicas = [replica for each in unused.values() for replica in each.replicas]
        for replica in replicas:
            replica.stop()
        try:
            if replicas:
                await asyncio.wait([replica.life for replica in replicas])
        finally:
            for actor, each in unused.items():
                if pool.replica_sets.get(actor) is each:
                    del pool.replica_sets[actor]
            pool.leases -= 1
            if not pool.leases:
                del _pools[self._key]
                pool.reactor.close()
