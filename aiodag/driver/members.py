"""One process of an actor, as the caller sees it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable, Sequence
from typing import Any

from aiodag.channels import frames
from aiodag.channels.failures import summarize, unpack_failure
from aiodag.channels.hub import Hub
from aiodag.channels.link import Link
from aiodag.channels.values import Packed, pickle_with_code
from aiodag.errors import ActorDiedError, GraphError
from aiodag.launchers.base import Launcher, Process, Seat
from aiodag.worker.worker import RankSetup, Setup

_ANSWER_SECONDS = 1.0
"""An actor that has not answered STOP by then is inside a `def` that nobody waits for."""
_EXIT_SECONDS = 30.0

_numbers = itertools.count(1)


class Member:
    """One task owns the process from start to end, so that a loop which shuts down takes the process along."""

    link: Link
    reporter: Link
    """To the thread that tells how far requests have got."""

    def __init__(
        self,
        seat: Seat,
        launcher: Launcher,
        hub: Hub,
        by_link: dict[Link, Member],
        ranks: RankSetup | None,
        sockets: Sequence[socket.socket],
        on_death: Callable[[Member], None],
    ) -> None:
        """`sockets` are for the other ranks, and are given away."""
        self.name = name = seat.name
        self.hub = hub
        self.number = next(_numbers)
        self.pid: int | None = None
        self.gpu: str | None = None
        self.death: str | None = None
        self._seat = seat
        self._ranks = ranks
        self._sockets = sockets
        self._on_death = on_death
        self._courier: Link | None = None
        self._by_link = by_link
        self._peers: set[int] = set()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._start_error: Exception | None = None
        self._link_error: Exception | None = None
        self._started = asyncio.Event()
        self._ending = asyncio.Event()
        self._lost = asyncio.Event()
        self.life = asyncio.create_task(self._live(launcher), name=f"aiodag actor {name}")
        self.life.add_done_callback(self._after_life)

    def _after_life(self, _: object) -> None:
        for sock in self._sockets:
            sock.close()
        self._declare_dead(f"the actor {self.name} died: it was stopped")

    async def started(self) -> None:
        await self._started.wait()
        if self._start_error is not None:
            raise self._start_error
        if self.death is not None:
            raise ActorDiedError(self.death)

    def join(self, other: Member) -> None:
        """Give the two actors a link, unless they have one."""
        if other.number not in self._peers:
            for one, peer, end in zip((self, other), (other, self), socket.socketpair(), strict=True):
                one._peers.add(peer.number)
                one.link.send_descriptor((frames.CONNECT, 0, 0, peer.number, None), end.detach())

    def courier(self) -> Link:
        """The link for orders to launch transfers and collectives. The actor starts its courier on first need."""
        if self._courier is None:
            self._courier = self._side_link(frames.COURIER)
        return self._courier

    def _side_link(self, kind: int) -> Link:
        ours, theirs = socket.socketpair()
        self.link.send_descriptor((kind, 0, 0, 0, None), theirs.detach())
        return self.hub.connect(ours)

    async def ask(self, kind: int, graph: int = 0, packed: Packed = b"", sockets: Sequence[socket.socket] = ()) -> Any:
        """Send a frame and return its REPLY, or raise the exception that it carries."""
        for sock in sockets:
            self.link.send_descriptor((frames.SOCKET, 0, 0, 0, None), sock.detach())
        if self.death is not None:
            raise ActorDiedError(self.death)
        number = next(_numbers)
        self.link.send_value(kind, graph, number, 0, packed)
        answer = self._questions[number] = self.hub.loop.create_future()
        try:
            reply = await answer
        finally:
            del self._questions[number]
        if isinstance(reply, bytes):
            raise unpack_failure(reply)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def on_reply(self, number: int, reply: Any) -> None:
        if (answer := self._questions.get(number)) and not answer.done():
            answer.set_result(reply)

    def on_lost(self, error: Exception | None) -> None:
        self._link_error = error
        self._lost.set()
        self._ending.set()

    def stop(self) -> None:
        """`life` ends once nothing of it is left."""
        self._ending.set()
        if not self._started.is_set():
            self.life.cancel()

    def kill(self, death: str) -> None:
        self._ending.set()
        self._declare_dead(death)

    async def _live(self, launcher: Launcher) -> None:
        try:
            setup = Setup(self.name, None if launcher.shares_memory else self._pickle_blueprint(), self._ranks)
            process = await launcher.start(self._seat)
        except Exception as error:
            self._start_error = error
            return
        self.link = self.hub.connect(process.socket)
        self._by_link[self.link] = self
        self.reporter = self._side_link(frames.REPORTER)
        building = asyncio.create_task(self._build(setup))
        try:
            await self._ending.wait()
            if self._lost.is_set():
                self._declare_dead(f"the actor {self.name} died: {await self._cause_of_death(process)}")
            elif self.death is None:
                await self._stop_in_order(process)
        finally:
            building.cancel()
            self.hub.disconnect(self.link)
            self.hub.disconnect(self.reporter)
            if self._courier is not None:
                self.hub.disconnect(self._courier)
            del self._by_link[self.link]
            await process.kill()

    def _pickle_blueprint(self) -> bytes:
        try:
            return pickle_with_code(self._seat.actor._blueprint)
        except Exception as error:
            raise GraphError(
                f"the class or the constructor's arguments of {self.name} cannot be pickled: {summarize(error)}"
            ) from error

    async def _build(self, setup: Setup) -> None:
        try:
            facts = await self.ask(frames.BUILD, 0, self.hub.packer.pack(setup), self._sockets)
            self.pid, self.gpu = facts["pid"], facts["gpu"]
        except Exception as error:
            self._start_error = error
        self._started.set()

    async def _cause_of_death(self, process: Process) -> str:
        if self._link_error is not None:
            return f"its link failed with {summarize(self._link_error)}"
        return await process.wait(process.reason_seconds) or "its process is gone"

    async def _stop_in_order(self, process: Process) -> None:
        with contextlib.suppress(TimeoutError, ActorDiedError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self.ask(frames.STOP)
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._lost.wait()
            await process.wait(_ANSWER_SECONDS)

    def _declare_dead(self, death: str) -> None:
        if self.death is None:
            self.death = death
            for number in self._questions:
                self.on_reply(number, ActorDiedError(self.death))
            self._started.set()
            self._on_death(self)
