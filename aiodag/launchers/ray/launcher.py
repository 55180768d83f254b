"""Actors as Ray actors. Ray starts the process; after that, no request involves it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
import socket
import sys
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from aiodag.channels.doors import knock
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import Launcher, Process, Seat
from aiodag.launchers.ray import attached, cluster, modules, placement
from aiodag.launchers.ray.host import HANDSHAKE_SECONDS, RayHost, Whereabouts
from aiodag.launchers.ray.placement import Node, Resources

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
        self._nodes: weakref.WeakKeyDictionary[Seat, str] = weakref.WeakKeyDictionary()
        """Where each seat is to run, runs or last ran."""
        self._holding: weakref.WeakSet[Seat] = weakref.WeakSet()
        """Those that hold their resources or are about to, which Ray's figures show only later."""
        self._shunned_until: dict[str, float] = {}
        self._modules: dict[str, modules.Source] | None = None

    def needs_blueprint(self, seat: Seat) -> bool:
        return not isinstance(seat.actor, attached.AttachedActor)

    def shun(self, host: str | None) -> None:
        if host is not None:
            self._shunned_until[host] = time.monotonic() + _SHUN_SECONDS

    async def _read_nodes(self) -> tuple[list[Node], list[Node]]:
        """With what they would have free if no other program used them, and with what they do have free."""
        shunned = {node for node, until in self._shunned_until.items() if until > time.monotonic()}
        at_best, now = [], []
        for node in await asyncio.to_thread(cluster.read_nodes, self._here, shunned):
            room = node.total
            for seat in self._holding:
                room = placement.less(room, _demand(seat.actor)) if self._nodes[seat] == node.id else room
            at_best.append(dataclasses.replace(node, free=room))
            now.append(dataclasses.replace(node, free={key: min(room[key], node.free.get(key, 0)) for key in room}))
        return at_best, now

    async def prepare(self, seats: Sequence[Seat], *, is_restart: bool = False) -> None:
        self._here = await cluster.connect()
        at_best, now = await self._read_nodes()
        demands = {seat: _demand(seat.actor) for seat in seats if not _places_itself(seat.actor)}
        chosen = placement.choose_nodes(demands, now, dict(self._nodes))
        if len(chosen) < len(demands) or is_restart:  # Ray still counts what a dead process held.
            chosen = placement.choose_nodes(demands, at_best, dict(self._nodes))
        # After a death it waits instead, because a lost node may be replaced.
        if len(chosen) < len(demands) and not is_restart:
            raise GraphError(placement.shortage(demands, at_best))
        for seat in seats:
            self._nodes.pop(seat, None)
        self._nodes.update(chosen)
        self._holding.update(chosen)
        if not is_restart:
            self._modules = None

    async def start(self, seat: Seat) -> Process:
        callers_node = None if self._forces_tcp else self._here
        with contextlib.ExitStack() as on_end:
            if isinstance(seat.actor, attached.AttachedActor):
                serving = None
                where = await self._placed(attached.start_worker(seat.actor, callers_node, self.poll_window), seat)
            else:
                on_end.callback(self._holding.discard, seat)
                on_end.callback(_kill, host := self._create(seat))
                where = await self._placed(host.listen.remote(callers_node), seat)
                self._nodes[seat] = where.node
                self._holding.add(seat)
                serving = await self._serve(host, seat, where)
            process = RayProcess(await _reach(where, seat), serving, on_end.pop_all().close)
        process.host, process.address = uuid.uuid4().hex if self._forces_tcp else where.node, where.address
        return process

    async def _serve(self, host: Any, seat: Seat, where: Whereabouts) -> Any:
        return host.serve.remote(
            [os.path.abspath(each) for each in sys.path],
            os.getcwd(),
            {} if where.node == self._here else await self._own_modules(),
            **self._settings(seat, bool(_ray_options(seat.actor)["num_gpus"])),
        )

    async def _own_modules(self) -> dict[str, modules.Source]:
        """Not read again for a restart, so that replicas do not come to differ."""
        if self._modules is None:
            self._modules = await asyncio.to_thread(modules.collect)
        return self._modules

    def _create(self, seat: Seat) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options = _ray_options(seat.actor)
        if node := self._nodes.get(seat):
            # If the node is lost, or another program has taken its room meanwhile, any other will do. But Ray puts an
            # actor that asks for nothing on a random node, unless it is tied to one.
            soft = bool(_demand(seat.actor))
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft, _spill_on_unavailable=soft)
        try:
            return ray.remote(RayHost).options(**options).remote()
        except (TypeError, ValueError) as error:
            raise GraphError(f"Ray refused the options of {seat.name}: {error}") from error

    async def _placed(self, answer: Any, seat: Seat) -> Whereabouts:
        import ray

        placing = asyncio.wrap_future(answer.future())
        give_up_at, said = time.monotonic() + _PLACEMENT_SECONDS, None
        try:
            while not (await asyncio.wait([placing], timeout=_PLACEMENT_NOTICE_SECONDS))[0]:
                obstacle = await self._obstacle(seat)
                if obstacle is None:  # It has its room, and is slow to start: a runtime environment, say.
                    give_up_at += _PLACEMENT_NOTICE_SECONDS * 0.9
                if time.monotonic() > give_up_at:
                    raise GraphError(f"Ray did not start {seat.name} in time: {obstacle or 'it gives no reason'}")
                if said != (said := obstacle or "its process or its runtime environment is being set up"):
                    logger.warning("%s waits for Ray: %s", seat.name, said)
            return placing.result()  # type: ignore[no-any-return]
        except ray.exceptions.RayError as error:
            raise GraphError(f"Ray could not start {seat.name}: {error}") from error
        finally:
            placing.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _obstacle(self, seat: Seat) -> str | None:
        if isinstance(seat.actor, attached.AttachedActor):
            return "it is busy with other calls, or Ray is restarting it"
        options = _ray_options(seat.actor)
        if asked := sorted(_OWN_PLACEMENT & options.keys()):
            return f"it asks for {placement.describe(_demand(seat.actor))}, where its {asked[0]} allows"
        demands = {seat: _demand(seat.actor)}
        nodes = await asyncio.to_thread(cluster.read_nodes, self._here, ())
        if "runtime_env" in options or placement.choose_nodes(demands, nodes, {}):
            return None
        return placement.shortage(demands, nodes) + " free"


async def _reach(where: Whereabouts, seat: Seat) -> socket.socket:
    try:
        return await asyncio.wait_for(knock(where.invitation), HANDSHAKE_SECONDS)
    except OSError as error:
        raise GraphError(f"{seat.name} cannot be reached at {where.invitation.address}: {error!r}") from error


def _kill(host: Any) -> None:
    import ray

    # Ray's calls start a cluster when there is no connection.
    if ray.is_initialized():
        ray.kill(host)


def _ray_options(actor: Actor) -> dict[str, Any]:
    options = actor._options
    return {"num_cpus": options.num_cpus, "num_gpus": options.num_gpus, **(options.ray_options or {})}


def _places_itself(actor: Actor) -> bool:
    return isinstance(actor, attached.AttachedActor) or not _OWN_PLACEMENT.isdisjoint(_ray_options(actor))


def _demand(actor: Actor) -> Resources:
    options = _ray_options(actor)
    named = {"CPU": options["num_cpus"], "GPU": options["num_gpus"], "memory": options.get("memory")}
    return {name: amount for name, amount in {**named, **(options.get("resources") or {})}.items() if amount}
