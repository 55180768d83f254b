"""One process of an actor, as the caller sees it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

from aiodag.channels import frames
from aiodag.channels.failures import summarize, unpack_failure
from aiodag.channels.hub import Hub
from aiodag.channels.link import Link
from aiodag.channels.tcp import CUT_SECONDS
from aiodag.channels.values import Packed
from aiodag.driver import wiring
from aiodag.driver.together import all_or_none
from aiodag.errors import ActorDiedError
from aiodag.launchers.base import Launcher, Process, Seat
from aiodag.worker.worker import RankSetup, Setup

DEATH_SECONDS = 0.25
"""Others may notice a death before the caller does. So long is left for the real cause to be reported."""
_ANSWER_SECONDS = 1.0
"""An actor that has not answered STOP by then is inside a `def` that nobody waits for."""
_EXIT_SECONDS = 30.0
_FIRST_ANSWER_SECONDS = 60.0

_numbers = itertools.count(1)


class Grounds(Protocol):
    """What the members of one fleet share."""

    launcher: Launcher
    hub: Hub
    by_link: dict[Link, Member]


class Member:
    """One task owns the process from start to end, so that a loop which shuts down takes the process along."""

    link: Link
    reporter: Link
    courier: Link
    host: str | None
    address: str

    def __init__(self, seat: Seat, grounds: Grounds, on_death: Callable[[Member], None]) -> None:
        self.name = seat.name
        self.hub = grounds.hub
        self.number = next(_numbers)
        self.pid: int | None = None
        self.aborts: set[asyncio.Task[None]] = set()
        """Each waits until this actor and its peers have aborted a graph's NCCL groups."""
        self.death: str | None = None
        self.busy_seconds = 0.0
        self._seat = seat
        self._grounds = grounds
        self._on_death = on_death
        self._links: list[Link] = []
        self._wirings: dict[Member | str, asyncio.Task[None]] = {}
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._launch_error: Exception | None = None
        self._link_error: Exception | None = None
        self._launched = asyncio.Event()
        self._ending = asyncio.Event()
        self._lost = asyncio.Event()
        self.life = asyncio.create_task(self._live(), name=f"aiodag actor {self.name}")
        self.life.add_done_callback(lambda _: self._declare_dead(f"the actor {self.name} died: it was stopped"))

    async def launched(self) -> None:
        """Until its process runs and can be wired."""
        await self._launched.wait()
        if self._launch_error is not None:
            raise self._launch_error
        if self.death is not None:
            raise ActorDiedError(self.death)
        async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
            self.reporter = self._adopt(await wiring.side_socket(self, "reporter"))

    async def build(self, ranks: RankSetup | None) -> None:
        setup = self.hub.packer.pack(Setup(self.name, self._seat.blueprint, ranks))
        self.pid = await self.ask(frames.BUILD, 0, setup)

    async def join(self, other: Member) -> None:
        """Give the two actors a link, unless they have one."""
        if other not in self._wirings:
            other._wirings[self] = self._begin_wiring(other, wiring.join(self, other))
        await asyncio.shield(self._wirings[other])

    async def join_if_apart(self, fellows: Iterable[Member]) -> None:
        """A process group waits half an hour for a host that it cannot reach. An idle link beside it notices."""
        await all_or_none(self.join(each) for each in fellows if each.host != self.host)

    async def start_courier(self) -> None:
        """The thread that launches transfers and collectives, unless it runs."""

        async def connect() -> None:
            self.courier = self._adopt(await wiring.side_socket(self, "courier"))

        if "courier" not in self._wirings:
            self._begin_wiring("courier", connect())
        await asyncio.shield(self._wirings["courier"])

    def _begin_wiring(self, key: Member | str, steps: Awaitable[None]) -> asyncio.Task[None]:
        """As a task, because several graphs may wait for it. Either end's death ends it."""

        def forget_if_failed(task: asyncio.Task[None]) -> None:
            if task.cancelled() or task.exception():
                self._unwire(key)

        task = self._wirings[key] = asyncio.ensure_future(steps)
        task.add_done_callback(forget_if_failed)
        return task

    def _unwire(self, key: Member | str) -> None:
        self._wirings.pop(key, None)
        if isinstance(key, Member):
            key._wirings.pop(self, None)

    def _adopt(self, sock: Any) -> Link:
        if self.death is not None:
            sock.close()
            raise ActorDiedError(self.death)
        self._links.append(link := self.hub.connect(sock))
        self._grounds.by_link[link] = self
        return link

    async def ask(self, kind: int, graph: int = 0, packed: Packed = b"", link: Link | None = None) -> Any:
        """Send a frame and return its REPLY, or raise the exception that it carries."""
        if isinstance(reply := await self.question(kind, graph, packed, link), Exception):
            raise reply
        return reply

    def question(
        self, kind: int, graph: int = 0, packed: Packed = b"", link: Link | None = None
    ) -> asyncio.Future[Any]:
        """Send a frame now. The future's result is its REPLY, or an exception, as when the actor dies."""
        answer = self.hub.loop.create_future()
        if self.death is not None:
            answer.set_result(ActorDiedError(self.death))
            return answer
        number = next(_numbers)
        (link or self.link).send_value(kind, graph, number, 0, packed)
        self._questions[number] = answer
        answer.add_done_callback(lambda _: self._questions.pop(number))
        return answer

    def on_reply(self, number: int, has_failed: int, payload: bytes) -> None:
        if (answer := self._questions.get(number)) and not answer.done():
            answer.set_result(unpack_failure(payload) if has_failed else pickle.loads(payload))

    def check_links(self) -> None:
        if self.death is None and any(link.is_cut for link in self._links):
            self._grounds.launcher.shun(self.host)
            self.kill(f"the actor {self.name} died: its host, {self.address}, did not answer for {CUT_SECONDS} s")

    def on_lost(self, link: Link, error: Exception | None) -> None:
        self.check_links()
        if link is self.link or error is not None:
            self._link_error = error
            self._lost.set()
            self._ending.set()
        else:
            # Its own link should close next, and may carry a last word before it does.
            self.hub.loop.call_later(DEATH_SECONDS, self.kill_unless_ending, "a link to one of its threads closed")

    def on_severed(self, number: int) -> None:
        if peer := next((each for each in self._wirings if isinstance(each, Member) and each.number == number), None):
            self.hub.loop.call_later(DEATH_SECONDS, self.part_from, peer)

    def part_from(self, peer: Member) -> None:
        """Two that live and cannot reach each other: one must start again, if possible elsewhere."""
        # They take turns, because one of them may have nowhere else to go.
        victim, other = sorted((peer, self), key=lambda each: (each._seat.partings, each.link.is_unix))
        if not (victim._ending.is_set() or other._ending.is_set()):
            victim._seat.partings += 1
            self._grounds.launcher.shun(victim.host, but_not=other.host)
            victim.kill_unless_ending(f"its link to {other.name} was cut")

    def kill_unless_ending(self, cause: str) -> None:
        if not self._ending.is_set():
            self.kill(f"the actor {self.name} was stopped: {cause}")

    def stop(self) -> None:
        """`life` ends once nothing of it is left."""
        self._ending.set()
        if self.pid is None and self.death is None:
            self.life.cancel()

    def kill(self, death: str) -> None:
        self._ending.set()
        self._declare_dead(death)

    async def _live(self) -> None:
        try:
            process = await self._grounds.launcher.start(self._seat)
        except Exception as error:
            self._launch_error = error
            return
        self.host, self.address = process.host, process.address
        try:
            self.link = self._adopt(process.socket)
            process.watch(self.link.shut_down)  # What it has written is still read, and then the link is found closed.
            self._launched.set()
            await self._ending.wait()
            if self._lost.is_set():
                self._declare_dead(f"the actor {self.name} died: {await self._cause_of_death(process)}")
            elif self.death is None:
                await self._stop_in_order(process)
        finally:
            for link in self._links:
                self.hub.disconnect(link)
                del self._grounds.by_link[link]
            self._declare_dead(f"the actor {self.name} died: it was stopped")
            await process.kill()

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
            for answer in self._questions.values():
                if not answer.done():
                    answer.set_result(ActorDiedError(death))
            for key in list(self._wirings):
                self._unwire(key)
                if isinstance(key, Member):
                    key.link.send(frames.GONE, edge=self.number)
            self._launched.set()
            self._on_death(self)
