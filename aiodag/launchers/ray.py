"""Actors as Ray actors. Ray places the process; after that, no request involves it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from aiodag.channels.doors import Door, Invitation, knock
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import Launcher, Process, Seat
from aiodag.launchers.gpus import NO_GPU_ADVICE
from aiodag.worker.process import run_worker

_PLACEMENT_SECONDS = 120
_HANDSHAKE_SECONDS = 30


class RayHost:
    """The Ray actor. It lets the caller in through a socket that exists only until the caller has connected."""

    def listen(self) -> Invitation:
        self._door = Door(None)
        return self._door.invitation

    def serve(self, import_paths: list[str], folder: str, **settings: Any) -> None:
        import ray

        if not ray.get_runtime_context().runtime_env.get("working_dir"):
            os.chdir(folder)  # So that a relative path means what it does in the caller.
        sys.path += [path for path in import_paths if path not in sys.path]
        run_worker(asyncio.run(asyncio.wait_for(self._door.admit(), _HANDSHAKE_SECONDS)), **settings)


class RayProcess(Process):
    reason_seconds = 0.0  # Ray knows no more than that the process is gone, and learns it late.

    def __init__(self, host: Any, serving: Any, sock: socket.socket) -> None:
        self.socket = sock
        self._host = host
        self._serving = serving.future()

    def exit_reason(self) -> str | None:
        if not self._serving.done():
            return None
        error = self._serving.exception()
        return "its worker stopped" if error is None else f"Ray reports: {' '.join(str(error).split())}"

    async def kill(self) -> None:
        _kill(self._host)


def _kill(host: Any) -> None:
    import ray

    # Ray's calls start a cluster when there is no connection.
    if ray.is_initialized():
        ray.kill(host)


class RayLauncher(Launcher):
    async def prepare(self, seats: Sequence[Seat]) -> None:
        node = await asyncio.to_thread(_connect)
        wanted: Counter[str] = Counter()
        for seat in seats:
            options = _ray_options(seat.actor)
            if "scheduling_strategy" not in options:
                wanted.update({"CPU": options["num_cpus"], "GPU": options["num_gpus"]})
                wanted.update(options.get("resources") or {})
        for resource, amount in wanted.items():
            if amount > (there := node["Resources"].get(resource, 0)) + 1e-6:
                raise GraphError(
                    f"the actors ({', '.join(seat.name for seat in seats)}) ask for {amount:g} {resource} in all, "
                    f"but this machine's Ray node has {there:g}"
                    + (NO_GPU_ADVICE if resource == "GPU" and not there else "")
                )
        self._node_id = node["NodeID"]

    async def start(self, seat: Seat) -> Process:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        actor, name = seat.actor, seat.name
        # Links are Unix sockets, so the actor must share this machine.
        options = {"scheduling_strategy": NodeAffinitySchedulingStrategy(self._node_id, soft=False)}
        options |= _ray_options(actor)
        try:
            host = ray.remote(RayHost).options(**options).remote()
        except (TypeError, ValueError) as error:
            raise GraphError(f"Ray refused the options of {name}: {error}") from error
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_kill, host)
            invitation = await _placed(host, name)
            serving = host.serve.remote(
                [os.path.abspath(each) for each in sys.path],
                os.getcwd(),
                threads=actor._options.threads,
                poll_window=self.poll_window,
                has_gpu=bool(options["num_gpus"]),
            )
            try:
                sock = await asyncio.wait_for(knock(invitation), _HANDSHAKE_SECONDS)
            except OSError as error:
                raise GraphError(f"{name} cannot be reached: actors must run on the caller's machine") from error
            on_failure.pop_all()
        return RayProcess(host, serving, sock)


def _ray_options(actor: Actor) -> dict[str, Any]:
    options = actor._options
    return {"num_cpus": options.num_cpus, "num_gpus": options.num_gpus, **(options.ray_options or {})}


def _connect() -> dict[str, Any]:
    """Connect to Ray if need be, and describe this machine's node.

    On a thread, because it blocks, and because Ray replaces the SIGTERM handler from the main one.
    """
    import ray

    if not ray.is_initialized():
        try:
            ray.init(address="auto", ignore_reinit_error=True)
        except ConnectionError as error:
            raise GraphError(
                "cannot connect to a Ray cluster, and aiodag never starts one: run `ray start --head`, call "
                f'ray.init() first, or use launcher="local". Ray says: {error}'
            ) from error
    here = ray.get_runtime_context().get_node_id()
    return next(dict(node) for node in ray.nodes() if node["NodeID"] == here)


async def _placed(host: Any, name: str) -> Any:
    import ray

    try:
        async with asyncio.timeout(_PLACEMENT_SECONDS):
            return await host.listen.remote()
    except TimeoutError:
        raise GraphError(
            f"Ray did not place {name} within {_PLACEMENT_SECONDS} s: other work holds the resources it needs"
        ) from None
    except ray.exceptions.RayError as error:
        raise GraphError(f"Ray could not start {name}: {error}") from error
