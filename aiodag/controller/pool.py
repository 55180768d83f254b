"""An actor pool holds what all the actors that one loop has started with one launcher have in common."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable

from aiodag import launchers
from aiodag.collectives.coordinator import Coordinator
from aiodag.controller.replica_sets import ReplicaSet
from aiodag.controller.workers import Context, WorkerHandle
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.protocol.messages import Arrive, DeploymentReport, Verdict
from aiodag.transport.link import OnFrame, OnMessage
from aiodag.transport.reactor import Reactor

_pools: dict[tuple[asyncio.AbstractEventLoop, str], ActorPool] = {}


class ActorPool:
    def __init__(self, launcher: str, on_frame: OnFrame, on_message: OnMessage) -> None:
        self.launcher_name = launcher
        self.launcher = launchers.make_launcher(launcher)
        self.reactor = Reactor(asyncio.get_running_loop(), self.launcher.poll_seconds)
        self.coordinator = Coordinator()
        self.deployments: dict[int, Callable[[WorkerHandle, DeploymentReport, bytes], None]] = {}
        """Each open deployment has a handler here for what its workers report."""
        self.replica_sets: weakref.WeakKeyDictionary[Actor, ReplicaSet] = weakref.WeakKeyDictionary()
        """An actor that an update has kept is found under each of its declarations."""
        self.context = Context(
            self.launcher, self.reactor, on_frame, on_message, self._on_report, self.coordinator.on_death
        )
        self.starting = asyncio.Lock()
        self._users = 0

    @staticmethod
    def enter(launcher: str, on_frame: OnFrame, on_message: OnMessage) -> ActorPool:
        """Gives the running loop's pool for this launcher. `leave` must follow."""
        if (key := (asyncio.get_running_loop(), launchers.resolve_name(launcher))) not in _pools:
            _pools[key] = ActorPool(key[1], on_frame, on_message)
        _pools[key]._users += 1
        return _pools[key]

    def leave(self) -> None:
        self._users -= 1
        if not self._users:
            del _pools[self.reactor.loop, self.launcher_name]
            self.reactor.close()

    def forget(self, stopped: ReplicaSet) -> None:
        for actor in [actor for actor, each in self.replica_sets.items() if each is stopped]:
            del self.replica_sets[actor]

    def _on_report(self, worker: WorkerHandle, report: DeploymentReport, attachment: bytes) -> None:
        if handle := self.deployments.get(report.deployment):
            handle(worker, report, attachment)
        elif isinstance(report, Arrive):
            worker.data.tell(Verdict(report.ticket, error="the barrier's graph is closed"))

    def check_not_elsewhere(self, actor: Actor, name: str) -> None:
        for (loop, launcher), pool in list(_pools.items()):
            running = pool.replica_sets.get(actor)
            if pool is self or not (running and running.users) or loop.is_closed():
                continue
            if not (running.replicas and all(each.life.done() for each in running.replicas)):
                where = f"with the {launcher} launcher" if loop is self.reactor.loop else "on another event loop"
                raise GraphError(
                    f"{name} is running {where}: open graphs that share an actor must use the same "
                    "launcher and event loop"
                )
