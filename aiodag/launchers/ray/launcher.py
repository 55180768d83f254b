"""Runs actors as Ray actors. Ray starts the process; after that, no request involves it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import GoneForGoodError, Launcher, Process, Template, Ties, WorkerSpec
from aiodag.launchers.ray import attached, cluster, placement
from aiodag.launchers.ray.host import HANDSHAKE_SECONDS, Location, RayHost
from aiodag.launchers.ray.placement import Node, Resources
from aiodag.ray_interop.actors import OBSTACLES, AttachedActor
from aiodag.transport.handshake import connect

logger = logging.getLogger("aiodag")

_PLACEMENT_SECONDS = 60
_PLACEMENT_NOTICE_SECONDS = 5
_SHUN_SECONDS = 60
_OWN_PLACEMENT = {"scheduling_strategy", "placement_group", "label_selector", "accelerator_type", "fallback_strategy"}


class RayProcess(Process):
    reason_seconds = 0.0  # Ray knows no more than that the process is gone, and learns it late.

    def __init__(self, sock: socket.socket, serving: Any, end: Callable[[], object]) -> None:
        """`serving` refers to the call in which the worker runs. In an attached actor there is none."""
        self.socket = sock
        self._serving = serving and serving.future()
        self._end = end

    def exit_reason(self) -> str | None:
        if self._serving is None:
            return "its process is gone"
        if not self._serving.done():
            return None
        error = self._serving.exception()
        return "its worker stopped" if error is None else f"Ray reports: {' '.join(str(error).split())}"

    async def kill(self) -> None:
        self._end()


class RayLauncher(Launcher):
    def __init__(self) -> None:
        super().__init__()
        self._forces_tcp = os.environ.get("AIODAG_FORCE_TCP", "0") not in ("", "0")
        self._nodes: weakref.WeakKeyDictionary[WorkerSpec, str] = weakref.WeakKeyDictionary()
        """It says where each spec is to run, runs or last ran."""
        self._holding: weakref.WeakSet[WorkerSpec] = weakref.WeakSet()
        """These hold their resources or are about to, which Ray's counts show only later."""
        self._known: weakref.WeakSet[Template] = weakref.WeakSet()
        """Replicas have been placed from these before."""
        self._shunned_until: dict[str, float] = {}

    def needs_blueprint(self, actor: Actor) -> bool:
        return not isinstance(actor, AttachedActor)

    def shun(self, host: str | None, but_not: str | None = None) -> None:
        self._shunned_until.pop(but_not or "", None)
        if host is not None:
            self._shunned_until[host] = time.monotonic() + _SHUN_SECONDS

    def release(self, specs: Sequence[WorkerSpec]) -> None:
        self._holding.difference_update(specs)

    async def _read_nodes(self) -> tuple[list[Node], list[Node]]:
        """Gives the nodes twice: with what they would have free if no other program used them, and as they are."""
        shunned = {node for node, until in self._shunned_until.items() if until > time.monotonic()}
        at_best, now = [], []
        for node in await cluster.read_nodes(self._here, shunned):
            room = node.total
            for spec in self._holding:
                room = placement.less(room, _demand(spec.actor)) if self._nodes[spec] == node.id else room
            at_best.append(dataclasses.replace(node, free=room))
            now.append(dataclasses.replace(node, free={key: min(room[key], node.free.get(key, 0)) for key in room}))
        return at_best, now

    async def prepare(self, specs: Sequence[WorkerSpec], ties: Ties = (), *, is_restart: bool = False) -> None:
        self._here = await cluster.connect()
        at_best, now = await self._read_nodes()
        demands = {spec: _demand(spec.actor) for spec in specs if not _places_itself(spec.actor)}
        chosen = placement.choose_nodes(demands, now, dict(self._nodes))
        if len(chosen) < len(demands) or is_restart:  # Ray still counts what a dead process held.
            chosen = placement.choose_nodes(demands, at_best, dict(self._nodes))
        # After a death it waits instead, because a lost node may be replaced.
        if not (is_restart or all(self._may_wait(spec, at_best) for spec in demands.keys() - chosen.keys())):
            raise GraphError(placement.shortage(demands, at_best))
        self._known.update(spec.template for spec in specs)
        for spec in specs:
            self._nodes.pop(spec, None)
        self._nodes.update(chosen)
        self._holding.update(chosen)

    def _may_wait(self, spec: WorkerSpec, nodes: Sequence[Node]) -> bool:
        """Ray's autoscaler sees an actor that waits. One that no node was ever large enough for is likely a mistake."""
        is_possible = spec.template in self._known or any(placement.fits(_demand(spec.actor), n.total) for n in nodes)
        return spec.may_wait and is_possible

    async def start(self, spec: WorkerSpec) -> Process:
        drivers_node = None if self._forces_tcp else self._here
        with contextlib.ExitStack() as on_end:
            if isinstance(spec.actor, AttachedActor):
                serving = None
                where = await self._placed(attached.start_worker(spec.actor, drivers_node, self.poll_seconds), spec)
            else:
                on_end.callback(self._holding.discard, spec)
                on_end.callback(_kill, host := self._create(spec))
                where = await self._placed(host.listen.remote(drivers_node, spec.template.environment.sources), spec)
                self._nodes[spec] = where.node
                self._holding.add(spec)
                serving = self._serve(host, spec)
            process = RayProcess(await _reach(where, spec), serving, on_end.pop_all().close)
        process.host, process.address = uuid.uuid4().hex if self._forces_tcp else where.node, where.address
        return process

    def _serve(self, host: Any, spec: WorkerSpec) -> Any:
        environment = spec.template.environment
        return host.serve.remote(
            environment.import_path,
            environment.folder,
            **self._settings(spec, bool(_ray_options(spec.actor)["num_gpus"])),
        )

    def _create(self, spec: WorkerSpec) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options = _ray_options(spec.actor)
        if node := self._nodes.get(spec):
            # If the node is lost, or another program has taken its room meanwhile, any other will do. But Ray puts an
            # actor that asks for nothing on a random node, unless it is tied to one.
            soft = bool(_demand(spec.actor))
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft, _spill_on_unavailable=soft)
        try:
            return _host_class().options(**options).remote()
        except (TypeError, ValueError) as error:
            raise GraphError(f"Ray refused the options of {spec.name}: {error}") from error

    async def _placed(self, answer: Any, spec: WorkerSpec) -> Location:
        import ray

        placing = asyncio.wrap_future(answer.future())
        started, said = time.monotonic(), None
        try:
            while not (await asyncio.wait([placing], timeout=_PLACEMENT_NOTICE_SECONDS))[0]:
                obstacle, may_be_starting = await self._obstacle(spec)
                if time.monotonic() - started > _PLACEMENT_SECONDS * (10 if may_be_starting or spec.may_wait else 1):
                    raise GraphError(f"Ray did not start {spec.name} in time: {obstacle}")
                if said != (said := obstacle):
                    logger.warning("%s waits for Ray: %s", spec.name, obstacle)
            return placing.result()  # type: ignore[no-any-return]
        except ray.exceptions.RayError as error:
            # Only Ray can restart an attached actor, and this error says that it will not.
            is_attached = isinstance(spec.actor, AttachedActor)
            is_gone = is_attached and isinstance(error, ray.exceptions.ActorDiedError)
            raise (GoneForGoodError if is_gone else GraphError)(f"Ray could not start {spec.name}: {error}") from error
        finally:
            placing.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _obstacle(self, spec: WorkerSpec) -> tuple[str, bool]:
        """The second result says whether it may have its room already. Ray does not tell reservations apart."""
        if isinstance(spec.actor, AttachedActor):
            return OBSTACLES, False
        options, demand = _ray_options(spec.actor), _demand(spec.actor)
        nodes = await cluster.read_nodes(self._here, ())
        if asked := sorted(_OWN_PLACEMENT & options.keys()):
            lack = f"it asks for {placement.describe(demand)}, where its {asked[0]} allows"
        elif not placement.choose_nodes({spec: demand}, nodes, {}):
            lack = placement.shortage({spec: demand}, nodes) + " free"
        elif demand.get("GPU", 0) % 1:
            lack = f"no one GPU has {demand['GPU']:g} free, or its process is slow to start"
        else:
            return "its process or its runtime environment is being set up", True
        return (
            (f"its runtime environment is being set up, or {lack}", True) if "runtime_env" in options else (lack, False)
        )


@functools.cache
def _host_class() -> Any:
    """Ray keeps every class that it has made remote for as long as the process lives."""
    import ray

    return ray.remote(RayHost)


async def _reach(where: Location, spec: WorkerSpec) -> socket.socket:
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            return await connect(where.endpoint)
    except OSError as error:
        raise GraphError(f"{spec.name} cannot be reached at {where.endpoint.address}: {error!r}") from error


def _kill(host: Any) -> None:
    import ray

    # Ray's calls start a cluster when there is no connection.
    if ray.is_initialized():
        ray.kill(host)


def _ray_options(actor: Actor) -> dict[str, Any]:
    options = actor._options
    return {"num_cpus": options.num_cpus, "num_gpus": options.num_gpus, **(options.ray_options or {})}


def _places_itself(actor: Actor) -> bool:
    return isinstance(actor, AttachedActor) or not _OWN_PLACEMENT.isdisjoint(_ray_options(actor))


def _demand(actor: Actor) -> Resources:
    options = _ray_options(actor)
    named = {"CPU": options["num_cpus"], "GPU": options["num_gpus"], "memory": options.get("memory")}
    return {name: amount for name, amount in {**named, **(options.get("resources") or {})}.items() if amount}
