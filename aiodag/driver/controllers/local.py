"""The process that opens a graph controls its actors."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Any

from aiodag.compiler.plan import GraphPlan, Plan
from aiodag.controller import inspection
from aiodag.controller.counters import Counters
from aiodag.controller.deployment import Deployment, Offer
from aiodag.controller.leases import Lease
from aiodag.controller.pool import ActorPool
from aiodag.controller.replica_sets import Directory, ReplicaSet
from aiodag.driver.controllers.base import Controller
from aiodag.driver.controllers.calls import RemoteCalls
from aiodag.driver.controllers.stats import Stats, read_stats
from aiodag.driver.requests.endpoint import LOCAL
from aiodag.errors import ClosedError, GraphError
from aiodag.graph.actors import Actor
from aiodag.graph.autoscale import Autoscale
from aiodag.ray_interop.actors import AttachedActor

_FRONT_END_CHECK_SECONDS = 0.02


class LocalController(Controller):
    endpoint = LOCAL

    def __init__(
        self,
        plan: Plan,
        launcher: str,
        call_timeout: float | None,
        open_graphs: Callable[..., Any],
        before: LocalController | None,
    ) -> None:
        """`before` is the controller of the version that this one will replace."""
        pool = ActorPool.enter(
            before.offer.pool.launcher_name if before else launcher, LOCAL.on_frame, LOCAL.on_message
        )
        self._lease = Lease(pool, plan, call_timeout, open_graphs)
        counters = before.offer.counters if before else Counters()
        self.offer: Offer = Offer(plan, pool, {}, call_timeout, counters, forward=self.manage)
        self._before = before
        self._calls = RemoteCalls(self.offer)
        self._is_released = False

    async def keep(self) -> None:
        """Holds the actors that are running already. Call it before `start`."""
        launcher = self.offer.pool.launcher_name
        if launcher != "ray" and any(isinstance(actor, AttachedActor) for actor in self.offer.plan.all_actors):
            raise GraphError(f'the graph holds Ray actors, so its launcher must be "ray", not {launcher!r}')
        await self._lease.keep(self._before._lease if self._before else None)

    async def start(self) -> None:
        await self._lease.start()
        self.offer.directory = self._lease.directory

    def take_over(self) -> None:
        """Its version is in service now. An actor that has replaced another goes on from that one's counters."""
        replaced = dict(self._before.offer.directory.values()) if self._before else {}
        for name, running in self.offer.directory.values():
            running.go_on_from(replaced.get(name))
        self._before = None

    async def suspend(self) -> None:
        """Stops the actors that nothing else holds, to make room for their successors."""
        for group in self._lease.holders_first():
            await asyncio.gather(*(each.suspend() for each in group))

    def resume(self) -> None:
        for each in self._lease.replica_sets:
            each.resume()

    async def started(self) -> None:
        """Waits until each actor has a replica again, or has given up."""
        await asyncio.gather(*(each.started() for each in self._lease.replica_sets), return_exceptions=True)

    async def deploy(self, prefix: str, plan: GraphPlan) -> Deployment:
        if self._is_released:
            raise ClosedError("the graph is closed")
        return self.offer.deploy(prefix)

    def _directory(self, prefix: str) -> Directory:
        return {actor: self.offer.directory[actor] for actor in self._part(prefix).all_actors}

    def _part(self, prefix: str) -> Plan:
        return dict(self.offer.plan.parts())[prefix]

    def name_of(self, actor: Actor) -> str | None:
        """It also knows an actor by the declarations of earlier versions, if updates have kept it."""
        running = self.offer.pool.replica_sets.get(actor)
        return next((name for name, each in self.offer.directory.values() if each is running), None)

    def _find(self, name: str) -> tuple[Actor, ReplicaSet]:
        return next((actor, running) for actor, (each, running) in self.offer.directory.items() if each == name)

    async def manage(self, method: str, *arguments: Any) -> Any:
        if self._is_released and method in ("call", "scale"):
            raise ClosedError("the graph is closed")
        work: dict[str, Callable[..., Any]] = {
            "call": self._call,
            "scale": self._scale,
            "record": self._record,
            "metrics": self._metrics,
        }
        return self.actors_stats(*arguments) if method == "stats" else await work[method](*arguments)

    async def _call(self, name: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return await self._calls.call(self._find(name)[0].__getattr__(method), args, kwargs)

    async def _scale(self, name: str, policy: int | Autoscale) -> None:
        actor, running = self._find(name)
        if policy != 1 and isinstance(actor, AttachedActor):
            raise GraphError(f"{name} cannot have replicas: it is a Ray actor that aiodag did not start")
        if policy not in (0, 1) and not actor._options.scalable:
            raise GraphError(
                f"{name} cannot have replicas, because it is declared with scalable=False. "
                "A language model's actors are: give the model its replicas when you declare it"
            )
        is_fixed_by_an_open_graph = any(each.needs_one_replica(running) for each in running.watchers)
        if policy != 1 and (is_fixed_by_an_open_graph or actor in self.offer.plan.fixed_actors()):
            raise GraphError(
                f"{name} cannot have replicas: it takes part in a collective or has a tensor transport, and those "
                'join fixed processes. A hint with transport="shm" allows replicas'
            )
        if running.is_suspended:
            raise GraphError(f"{name} cannot be scaled now, because an update has stopped it")
        await running.scale(policy)

    async def _record(self, prefix: str, seconds: float) -> dict[str, Any]:
        stages = dict.fromkeys(actor for _, part in self._part(prefix).all_parts() for actor in part.stages())
        replicas = [each for actor in stages for each in self.offer.directory[actor][1].everyone]
        return await inspection.record(replicas, seconds)

    async def _metrics(self, prefix: str) -> dict[str, list[Any]]:
        # Inline actors use this process's registry.
        is_inline = self.offer.pool.launcher.shares_memory
        return {} if is_inline else await inspection.collect_metrics(self._directory(prefix))

    def actors_stats(self, prefix: str) -> Stats:
        now, calls = perf_counter(), self._calls.clients.values()
        waiting = [
            each for client in calls for each in (*client.waiting(now), *client.deployment.watchdog.waiting(now))
        ]
        return read_stats(self._part(prefix), prefix, self._directory(prefix), self.offer.counters, waiting)

    async def drain(self) -> None:
        await self._calls.drain()
        while any(each.peer is not None for each in self.offer.deployments):  # A front end still has requests here.
            await asyncio.sleep(_FRONT_END_CHECK_SECONDS)

    async def refresh(self) -> None:
        await asyncio.gather(*(each.watchdog.refresh() for each in self.offer.deployments))

    async def release(self) -> None:
        self._is_released, self._before = True, None
        try:
            await self._calls.close()
            await asyncio.gather(*(each.close() for each in list(self.offer.deployments)))
        finally:
            await self._lease.release()
            self.offer.forward = None
