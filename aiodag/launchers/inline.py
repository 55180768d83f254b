"""Runs actors in this process. Each has a thread and a loop, so that it behaves as it would elsewhere."""

import copy
import dataclasses
import socket
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.actors import Actor, Blueprint
from aiodag.launchers.base import Launcher, Process, Template, Ties, WorkerSpec, warn_of_ray_options
from aiodag.worker.host.actor_loop import run_actor_loop
from aiodag.worker.host.worker import Worker


class InlineProcess(Process):
    def __init__(self, actor: Actor, name: str, blueprint: Blueprint) -> None:
        self.socket, theirs = socket.socketpair()
        torch = sys.modules.get("torch")
        has_gpu = bool(actor._options.num_gpus and torch and torch.cuda.is_available())

        async def serve() -> None:
            await Worker(theirs, poll_seconds=0, has_gpu=has_gpu, blueprint=blueprint).serve()

        self._thread = threading.Thread(target=lambda: run_actor_loop(serve()), name=f"aiodag {name}", daemon=True)
        self._thread.start()

    def exit_reason(self) -> str | None:
        return None if self._thread.is_alive() else "its thread ended"

    async def kill(self) -> None:
        """A thread cannot be killed. It ends by itself once its method returns and it finds the link closed."""
        await self.wait(0.1)


class InlineLauncher(Launcher):
    shares_memory = True

    def __init__(self) -> None:
        self.poll_seconds = 0  # Polling would only keep the GIL from the actors.
        self._originals: weakref.WeakKeyDictionary[Template, Blueprint] = weakref.WeakKeyDictionary()
        """These hold copies of the constructors' arguments, from before their first start."""
        self._unstarted: weakref.WeakSet[WorkerSpec] = weakref.WeakSet()

    async def prepare(self, specs: Sequence[WorkerSpec], ties: Ties = (), *, is_restart: bool = False) -> None:
        """Resources are ignored."""
        for spec in specs:
            if spec.actor._options.ranks > 1:
                raise GraphError(
                    f"{spec.actor} has ranks, and torch.distributed has one default group per process: "
                    'use launcher="local"'
                )
        if not is_restart:
            warn_of_ray_options(specs, "inline")
        for spec in specs:
            if spec.template not in self._originals:
                self._originals[spec.template] = _copied(spec.template.blueprint)
                self._unstarted.update(each for each in specs if each.template is spec.template)

    async def start(self, spec: WorkerSpec) -> Process:
        """The first replicas get the driver's own objects, so that a test can hand an actor a mock and look at it."""
        blueprint = spec.template.blueprint if spec in self._unstarted else _copied(self._originals[spec.template])
        self._unstarted.discard(spec)
        return InlineProcess(spec.actor, spec.name, blueprint)


def _copied(blueprint: Blueprint) -> Blueprint:
    def copy_of(value: Any) -> Any:
        try:
            return copy.deepcopy(value)
        except Exception:  # A lock or a connection, say, which only this launcher can pass at all.
            return value

    kwargs = {name: copy_of(value) for name, value in blueprint.kwargs.items()}
    return dataclasses.replace(blueprint, args=tuple(map(copy_of, blueprint.args)), kwargs=kwargs)
