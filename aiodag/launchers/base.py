"""Every launcher provides this interface."""

from __future__ import annotations

import abc
import asyncio
import logging
import socket
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiodag.compiler.placement import Tie
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor, Blueprint
from aiodag.launchers.environment import Environment
from aiodag.logs import configured_format, configured_level
from aiodag.transport.polling import configured_poll_seconds

LOOPBACK = "127.0.0.1"

Ties = Collection[Tie[Actor]]


@dataclass(eq=False)
class Template:
    """All the replicas of a running actor start from this, however much later they are added."""

    blueprint: Blueprint
    environment: Environment = field(repr=False)
    pickled: bytes | None = field(default=None, repr=False)
    """The blueprint is pickled before the first start, unless no worker is sent it."""


@dataclass(eq=False)
class WorkerSpec:
    """A spec describes one of an actor's processes, through all its restarts."""

    actor: Actor
    name: str
    replica: int
    rank: int
    template: Template
    may_wait: bool = False
    """It is added to a running graph, so it waits for a cluster to grow instead of being refused."""
    partitions: int = 0
    """It has been restarted this often because it could not reach another worker."""


class GoneForGoodError(GraphError):
    """No later try to start this actor can succeed."""


def warn_of_ray_options(specs: Sequence[WorkerSpec], launcher: str) -> None:
    for actor in dict.fromkeys(spec.actor for spec in specs if not spec.replica):
        if options := actor._options.ray_options:
            message = 'the %s launcher ignores these ray_options of %s: %s. They need launcher="ray"'
            logging.getLogger("aiodag").warning(message, launcher, actor, ", ".join(options))


class Process(abc.ABC):
    """One worker runs in this process."""

    socket: socket.socket
    """It leads to its worker's control thread."""
    host: str | None = None
    """It is equal for processes that can share memory."""
    address = LOOPBACK
    """Other hosts reach it at this address."""
    reason_seconds = 0.05
    """The news of its death may wait this long for `exit_reason`."""

    @abc.abstractmethod
    def exit_reason(self) -> str | None:
        """Says how it ended, or gives None while it runs."""

    @abc.abstractmethod
    async def kill(self) -> None:
        """End it if it still runs, and free all that it held."""

    def watch(self, on_exit: Callable[[], None]) -> None:  # noqa: B027
        """Call `on_exit` when it ends. Its closed socket says so too, unless a child of it holds that open."""

    async def wait(self, timeout: float) -> str | None:
        """Gives `exit_reason` as soon as there is one."""
        deadline = asyncio.get_running_loop().time() + timeout
        while (reason := self.exit_reason()) is None and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.002)
        return reason


class Launcher(abc.ABC):
    shares_memory = False
    """It is true if workers live in this process."""

    def __init__(self) -> None:
        self.poll_seconds = configured_poll_seconds()
        self._log_settings = {"log_format": configured_format(), "log_level": configured_level()}

    def _settings(self, spec: WorkerSpec, has_gpu: bool) -> dict[str, Any]:
        """Gives the keywords of `run_worker`."""
        return {
            "name": spec.name,
            **self._log_settings,
            "threads": spec.actor._options.threads,
            "poll_seconds": self.poll_seconds,
            "has_gpu": has_gpu,
        }

    def needs_blueprint(self, actor: Actor) -> bool:
        """Says whether the worker must be sent the class and its constructor's arguments."""
        return not self.shares_memory

    def shun(self, host: str | None, but_not: str | None = None) -> None:  # noqa: B027
        """That host, or a link to it, has failed. Most launchers have only one."""

    def release(self, specs: Sequence[WorkerSpec]) -> None:  # noqa: B027
        """Free what `prepare` has set aside for these, which will not start again."""

    @abc.abstractmethod
    async def prepare(self, specs: Sequence[WorkerSpec], ties: Ties = (), *, is_restart: bool = False) -> None:
        """Get ready to start these, which are in the order of their stages, or raise a GraphError that says why not.

        A launcher that chooses GPUs follows `ties` where it can. The driver refuses a graph that cannot work as placed.
        """

    @abc.abstractmethod
    async def start(self, spec: WorkerSpec) -> Process:
        """If this fails or is cancelled, nothing is left running."""
