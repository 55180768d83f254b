"""Keeps one replica of an actor running: one process, or one for each rank, which live and die together."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable

from aiodag.channels.failures import summarize
from aiodag.channels.values import pickle_with_code
from aiodag.driver import backoff, wiring
from aiodag.driver.members import Grounds, Member
from aiodag.driver.together import all_or_none
from aiodag.errors import ActorDiedError, GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import GoneForGoodError, Launcher, Seat
from aiodag.worker.worker import RankSetup

logger = logging.getLogger("aiodag")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
"""After a death. Short, because a request may have caused it, and the others should not pay for that."""
_STEADY_SECONDS = 10.0
"""A replica that has lived this long is restarted after the shortest pause again."""


def seats_for(actor: Actor, name: str, launcher: Launcher) -> list[list[Seat]]:
    """By replica and rank."""
    options = actor._options
    blueprint = _pickled_blueprint(actor, name) if launcher.needs_blueprint(actor) else None
    replicas = [f"{name}[{index}]" for index in range(options.replicas)] if options.replicas > 1 else [name]
    return [
        [
            Seat(actor, f"{label} rank {n}" if options.ranks > 1 else label, index, n, blueprint=blueprint)
            for n in range(options.ranks)
        ]
        for index, label in enumerate(replicas)
    ]


def _pickled_blueprint(actor: Actor, name: str) -> bytes:
    try:
        return pickle_with_code(actor._blueprint)
    except Exception as error:
        raise GraphError(
            f"the class or the constructor's arguments of {name} cannot be pickled: {summarize(error)}"
        ) from error


class Replica:
    def __init__(self, seats: list[Seat], grounds: Grounds) -> None:
        """The launcher must have prepared the seats."""
        self.name = seats[0].name.removesuffix(" rank 0")
        self.leader: Member | None = None
        """The process that takes its calls, while it is up."""
        self.pid: int | None = None
        self.loss: str | None = None
        """Why it will not come back."""
        self.outage: str | None = None
        """Why nobody should wait for it: it is lost, or its starts keep failing."""
        self.restarts = 0
        self.start_seconds = 0.0
        self.load = 0
        """Its requests and open sequences, in graphs that have a choice of replicas."""
        self.watchers: set[Callable[[], None]] = set()
        """Told when it comes up, goes down, begins an outage or is lost."""
        self._seats = seats
        self._busy_before = 0.0
        self._grounds = grounds
        self._members: list[Member] = []
        self._start_error: Exception | None = None
        self._changed = asyncio.Event()
        self._ending = asyncio.Event()
        self._stopping = False
        self.life = asyncio.create_task(self._live(), name=f"aiodag actor {self.name}")
        self.life.add_done_callback(lambda _: grounds.launcher.release(seats))
        self.life.add_done_callback(lambda _: self._lose(f"the actor {self.name} was stopped"))

    @property
    def busy_seconds(self) -> float:
        return self._busy_before + sum(member.busy_seconds for member in self._members[:1])

    @property
    def ranks(self) -> list[Member]:
        """Its processes, while it is up."""
        return self._members if self.leader else []

    async def started(self) -> None:
        while self.leader is None:
            if self.outage is not None:
                raise self._start_error or ActorDiedError(self.outage)
            await self._changed.wait()

    def stop(self) -> None:
        """`life` ends once nothing of it is left."""
        self._stopping = True
        self._ending.set()
        if self.leader is None:
            self.life.cancel()

    async def _live(self) -> None:
        loop = asyncio.get_running_loop()
        pause, failed_starts = _FIRST_PAUSE, 0
        while True:
            born = loop.time()
            try:
                await self._start()
                self.start_seconds = loop.time() - born
                failed_starts = 0
                await self._ending.wait()
            except Exception as error:
                failed_starts += 1
                self._on_failed_start(error, failed_starts)
            finally:
                await self._end_members()
            if self._stopping or self.loss is not None:
                return
            if loop.time() - born > _STEADY_SECONDS:
                pause = _FIRST_PAUSE
            await asyncio.sleep(backoff.pause_after(failed_starts) if failed_starts else pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self.restarts += 1

    async def _start(self) -> None:
        grounds = self._grounds
        self._ending.clear()
        if self.restarts:
            await grounds.launcher.prepare(self._seats, is_restart=True)
        self._busy_before = self.busy_seconds
        self._members = members = [Member(seat, grounds, self._on_death) for seat in self._seats]
        await all_or_none(member.launched() for member in members)
        with contextlib.ExitStack() as tickets:
            try:
                await all_or_none(member.join_if_apart(members) for member in members)
            except wiring.UnreachableError as error:
                error.members[0].part_from(error.members[1])
                raise
            setups = await _join_ranks(members, tickets)
            await all_or_none(member.build(setup) for member, setup in zip(members, setups, strict=True))
        for member in self._members:
            if member.death is not None:
                raise ActorDiedError(member.death)
        if self.outage is not None:
            logger.warning("the actor %s is back", self.name)
        self.leader, self.outage = self._members[0], None
        self.pid = self.leader.pid
        self._announce()

    def _on_failed_start(self, error: Exception, count: int) -> None:
        cause = f"the actor {self.name} failed to restart: {summarize(error)}"
        if not self.restarts:
            self._start_error = error
            self._lose(cause)
        elif isinstance(error, GoneForGoodError) or not self._may_restart():
            self._give_up(cause)
        else:
            logger.error("%s; the next try is in %g s", cause, backoff.pause_after(count))
            if count >= backoff.TRIES_BEFORE_OUTAGE:
                self.outage = cause
                self._announce()

    def _may_restart(self) -> bool:
        limit = self._seats[0].actor._options.max_restarts
        return limit is None or limit < 0 or self.restarts < limit

    def _on_death(self, member: Member) -> None:
        if self.leader is None or self._stopping or self.life.cancelling():
            return
        assert member.death is not None
        self.leader = None
        self._ending.set()
        for each in self._members:
            each.kill(member.death)
        if self._may_restart():
            logger.warning("%s; it will be restarted", member.death)
            self._announce()
        else:
            self._give_up(member.death)

    def _give_up(self, cause: str) -> None:
        logger.error("%s; it has no restarts left, so it is lost for good", cause)
        self._lose(cause)

    def _lose(self, cause: str) -> None:
        if self.loss is None:
            self.leader, self.loss, self.outage = None, cause, cause
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
        for watcher in list(self.watchers):
            watcher()

    async def _end_members(self) -> None:
        for member in self._members:
            member.stop()
        while lives := [member.life for member in self._members if not member.life.done()]:
            with contextlib.suppress(asyncio.CancelledError):  # `stop` has been noted, and they end soon.
                await asyncio.wait(lives)


async def _join_ranks(members: list[Member], stack: contextlib.ExitStack) -> list[RankSetup | None]:
    """What each rank needs to find the others."""
    if len(members) == 1:
        return [None]
    tickets = [stack.enter_context(wiring.new_ticket(*members)) for _ in members]
    addresses, port = await wiring.open_store(members, tickets[0])
    for follower, ticket in zip(members[1:], tickets[1:], strict=True):
        await wiring.connect(members[0], follower, ticket)
    is_local = wiring.are_local(members)
    return [
        RankSetup(rank, len(members), (addresses[0], port), address, is_local, [tickets[rank]] if rank else tickets)
        for rank, address in enumerate(addresses)
    ]
