"""A worker handle is one process of an actor, as the controller sees it."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiodag.controller.peers import DEATH_SECONDS, Peer
from aiodag.errors import ActorDiedError
from aiodag.launchers.base import Launcher, Process, WorkerSpec
from aiodag.observability import tracing
from aiodag.protocol import messages
from aiodag.protocol.messages import Message
from aiodag.serialization.failures import summarize
from aiodag.transport.link import Link, OnFrame, OnMessage, unexpected
from aiodag.transport.reactor import Reactor
from aiodag.transport.tcp import CUT_SECONDS

_ANSWER_SECONDS = 1.0
"""A worker that has not answered Stop by then is inside a `def` that nobody waits for."""
_EXIT_SECONDS = 30.0


class State(enum.Enum):
    """A worker goes through these states, and so does a replica."""

    STARTING = enum.auto()
    READY = enum.auto()
    DRAINING = enum.auto()
    """It is on its way out, and gets no new work."""
    STOPPED = enum.auto()


@dataclass(frozen=True)
class Context:
    """All the workers of one pool share this."""

    launcher: Launcher
    reactor: Reactor
    on_frame: OnFrame
    on_message: OnMessage
    """These two are the client's handlers for what arrives on data links."""
    on_report: Callable[[WorkerHandle, messages.DeploymentReport, bytes], None]
    on_down: Callable[[Any], None]
    """It is given each replica that no longer has a process to run calls."""


class WorkerHandle(Peer):
    """One task owns the process from start to end, so that a loop which shuts down takes the process along."""

    data: Link
    """This is the client's link to the worker's engine."""
    orders: Link
    """This is the link to the worker's communication thread."""

    def __init__(
        self,
        spec: WorkerSpec,
        context: Context,
        on_death: Callable[[WorkerHandle], None],
        on_unhealthy: Callable[[str], None],
    ) -> None:
        super().__init__(spec.name)
        self.spec = spec
        self.state = State.STARTING
        self.pid: int | None = None
        self.busy_seconds = 0.0
        self.heartbeats = 0
        self.dependants: list[asyncio.Task[None]] = []
        """These tasks end soon after `life` does."""
        self.aborts: set[asyncio.Task[None]] = set()
        """Each task waits until this worker and its peers have aborted a graph's NCCL groups."""
        self._context = context
        self._on_death = on_death
        self._links: list[Link] = []
        self._on_unhealthy = on_unhealthy
        self._launch_error: Exception | None = None
        self._cause: str | None = None
        """It says why it has to end, if that is known before its process has."""
        self._launched, self._draining = asyncio.Event(), asyncio.Event()
        self._closed = asyncio.Event()
        self.life = asyncio.create_task(self._live(), name=f"aiodag actor {self.name}")
        self.life.add_done_callback(lambda _: self._declare_dead(f"the actor {self.name} died: it was stopped"))

    @property
    def is_leaving(self) -> bool:
        return self.state in (State.DRAINING, State.STOPPED)

    async def launched(self) -> None:
        """Waits until its process runs, and it has a control link."""
        await self._launched.wait()
        if self._launch_error is not None:
            raise self._launch_error

    async def build(self, ranks: messages.RankSetup | None) -> None:
        blueprint = self._context.reactor.packer.pack(self.spec.template.pickled)
        interval = float(self.spec.actor._options.health_interval)
        self.pid = await self.ask(messages.Build(self.name, ranks, interval), blueprint)
        if self.state is State.STARTING:
            self.state = State.READY

    def use_for_data(self, sock: socket.socket) -> None:
        self.data = self._adopt(sock, on_frame=self._context.on_frame, on_message=self._context.on_message)

    def use_for_orders(self, sock: socket.socket) -> None:
        self.orders = self._adopt(sock)

    def _adopt(self, sock: socket.socket, **handlers: Any) -> Link:
        if self.death is not None:
            sock.close()
            raise ActorDiedError(self.death)
        self._links.append(link := self._context.reactor.connect(sock, self._on_lost, peer=self.id, **handlers))
        return link

    def _on_message(self, link: Link, message: Message, call: int, attachment: bytes) -> None:
        match message:
            case messages.DeploymentReport():
                self._context.on_report(self, message, attachment)
            case messages.Reply():
                self._on_reply(message, call, attachment)
            case messages.Heartbeat():
                self.heartbeats += 1
            case messages.Span():
                tracing.export(self.name, message)
            case messages.PeerLost():
                self._on_peer_lost(message)
            case messages.Unhealthy():
                self._on_unhealthy(message.cause)
            case messages.Fatal():
                self._drain(f"the actor {self.name.rsplit(' rank ', 1)[0]} was stopped: {message.cause}")
            case _:
                unexpected(link, message)

    def check_links(self) -> None:
        if self.death is None and any(link.is_cut for link in self._links):
            self._context.launcher.shun(self.host)
            self.kill(f"the actor {self.name} died: its host, {self.address}, did not answer for {CUT_SECONDS} s")

    def _on_lost(self, link: Link, error: Exception | None) -> None:
        self.check_links()
        if link is self.control or error is not None:
            self._closed.set()
            self._drain(f"the actor {self.name} died: its link failed with {summarize(error)}" if error else None)
        else:  # Its control link should close next, and may carry a last word before it does.
            self._context.reactor.loop.call_later(DEATH_SECONDS, self.kill_unless_draining, "one of its links closed")

    def on_partition(self, peer: Peer) -> None:
        """Restarts one of the two workers, on another host if possible."""
        if not isinstance(peer, WorkerHandle):
            if not self.is_leaving:
                peer.on_partition(self)
            return
        # They take turns, because one of them may have nowhere else to go.
        victim, other = sorted((peer, self), key=lambda each: (each.spec.partitions, each.control.is_unix))
        if not (victim.is_leaving or other.is_leaving):
            victim.spec.partitions += 1
            self._context.launcher.shun(victim.host, but_not=other.host)
            victim.kill_unless_draining(f"its link to {other.name} was cut")

    def _drain(self, cause: str | None = None) -> None:
        self._cause = self._cause or cause
        self._draining.set()
        if self.state is not State.STOPPED:
            self.state = State.DRAINING

    def stop(self) -> None:
        """`life` ends once nothing of it is left."""
        if self.pid is None and self.death is None:
            self.life.cancel()
        self._drain()

    def kill(self, death: str) -> None:
        self._drain()
        self._declare_dead(death)

    def kill_unless_draining(self, cause: str) -> None:
        if not self.is_leaving:
            self.kill(f"the actor {self.name} was stopped: {cause}")

    async def _live(self) -> None:
        try:
            process = await self._context.launcher.start(self.spec)
        except Exception as error:
            self._launch_error = error
            return
        self.host, self.address = process.host, process.address
        try:
            self.control = self._adopt(process.socket, on_message=self._on_message)
            process.watch(self.control.shut_down)  # What it has written is still read, and then the link is lost.
            self._launched.set()
            await self._draining.wait()
            if self.death is None and (self._cause or self._closed.is_set()):
                reason = self._cause or await process.wait(process.reason_seconds) or "its process is gone"
                self._context.reactor.check()  # Its last results and errors may be unread on its data link.
                self._declare_dead(self._cause or f"the actor {self.name} died: {reason}")
            elif self.death is None:
                await self._stop_in_order(process)
        finally:
            for link in self._links:
                self._context.reactor.disconnect(link)
            self._declare_dead(f"the actor {self.name} died: it was stopped")
            await process.kill()

    async def _stop_in_order(self, process: Process) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self.call(messages.Stop())
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._closed.wait()
            await process.wait(_ANSWER_SECONDS)

    def _declare_dead(self, death: str) -> None:
        if self.death is not None:
            return
        self._fail_calls(death)
        self.state = State.STOPPED
        self._draining.set()
        self._launched.set()
        self._disconnect_peers()
        self._on_death(self)
