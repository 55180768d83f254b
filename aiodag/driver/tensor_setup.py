"""Sets up and takes down what carries one installation's tensors: couriers, process groups and shared GPU memory.

NCCL cannot be trusted to end by itself. So every actor must confirm that it has aborted its groups, and one that does
not is restarted. Until then, no new group is formed on it.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from aiodag.channels import frames
from aiodag.channels.failures import summarize
from aiodag.compiler.placement import (
    CONNECT_SECONDS,
    Gpu,
    GroupSetup,
    Placement,
    gpu_places,
    needed_groups,
    resolve_transports,
)
from aiodag.compiler.plan import Edge, GraphPlan
from aiodag.driver import wiring
from aiodag.driver.members import Member
from aiodag.driver.sequencer import Sequencer
from aiodag.driver.together import all_or_none
from aiodag.errors import ActorDiedError, CollectiveError, GraphError

logger = logging.getLogger("aiodag")

HALT_SECONDS = 2.0
ABORT_SECONDS = 30.0
"""An abort waits for the kernels that the actor has queued, so this is far more than it takes by itself."""
_DRAIN_SECONDS = 5.0
"""For what was agreed on before the graph closed. Aborting it would cost Gloo a thread."""

_closing: set[asyncio.Task[None]] = set()
"""The loop holds its tasks only weakly."""


class TensorSetup:
    def __init__(self, graph: int, plan: GraphPlan, members: Sequence[Member], in_one_process: bool) -> None:
        """`members` is by place. Only an actor without replicas has transports, so one stands for each."""
        self._graph = graph
        self._plan = plan
        self._members = members
        self._in_one_process = in_one_process
        self._gpus: dict[int, Gpu] = {}
        self._backends: dict[tuple[int, ...], set[str]] = {}
        self._is_connecting = False
        self.closing: asyncio.Task[None] | None = None
        """Once it has ended, the actors that had died without the caller's noticing are known to be dead."""
        self._couriers: dict[int, Member] = {}
        """By place: those that have been told to open a port for this graph."""
        self.sequencer = Sequencer(graph, plan, {}, ())

    async def prepare(self, placement: Placement, tickets: contextlib.ExitStack) -> Placement:
        """Adds the transports, and the groups' addresses, which hold while `tickets` is open."""
        await all_or_none(map(self._find_gpu, gpu_places(self._plan)))
        transports = resolve_transports(self._plan, self._gpus, self._in_one_process)
        await self._try_cuda_ipc(transports)
        self._backends = needed_groups(self._plan, transports, self._gpus)
        places = {place for number in transports for place in self._plan.edges[number].ends}
        couriers = {place: self._members[place] for place in places.union(*self._backends)}
        await all_or_none(map(self._wire, couriers))
        groups = [await self._open_store(ranks, tickets) for ranks in self._backends]
        self._couriers = couriers
        links = {place: member.courier for place, member in couriers.items()}
        self.sequencer = Sequencer(self._graph, self._plan, links, self._gpus.keys())
        return dataclasses.replace(placement, transports=transports, groups=groups, couriers=frozenset(couriers))

    async def _find_gpu(self, place: int) -> None:
        member = self._members[place]
        await member.start_courier()
        if gpu := await member.ask(frames.GPU):
            self._gpus[place] = gpu

    async def _try_cuda_ipc(self, transports: dict[int, str]) -> None:
        """Containers and drivers can forbid it. An edge that left the choice open then goes through the host."""
        obstacles: dict[tuple[int, int], str | None] = {}
        for edge in [self._plan.edges[number] for number, each in transports.items() if each == "cuda_ipc"]:
            if edge.ends not in obstacles:
                obstacles[edge.ends] = await self._obstacle_to_cuda_ipc(edge)
            if (obstacle := obstacles[edge.ends]) is None:
                continue
            way = f"from {self._plan.source_name(edge.source)} to {self._members[edge.receiver].name}"
            if edge.transport != "auto":
                raise GraphError(f'transport="cuda_ipc" {way} does not work here: {obstacle}. Use "shm" or "auto"')
            logger.warning("tensors %s go through the host, because CUDA IPC does not work here: %s", way, obstacle)
            del transports[edge.number]

    async def _obstacle_to_cuda_ipc(self, edge: Edge) -> str | None:
        sender, receiver = self._members[edge.sender], self._members[edge.receiver]
        try:
            await receiver.ask(frames.MAP, 0, await sender.ask(frames.SHARE, link=sender.courier), receiver.courier)
        except ActorDiedError:
            raise
        except Exception as error:
            return summarize(error)
        return None

    async def _wire(self, place: int) -> None:
        member = self._members[place]
        await member.join_if_apart(
            {self._members[each] for ranks in self._backends if place in ranks for each in ranks}
        )
        await member.start_courier()
        if member.aborts:
            await asyncio.wait(member.aborts)

    async def _open_store(self, places: tuple[int, ...], tickets: contextlib.ExitStack) -> GroupSetup:
        ranks = [self._members[place] for place in places]
        ticket = tickets.enter_context(wiring.new_ticket(ranks[0]))
        addresses, port = await wiring.open_store(ranks, ticket)
        return GroupSetup(places, frozenset(self._backends[places]), addresses, port, ticket, wiring.are_local(ranks))

    async def connect(self) -> None:
        """Once every actor has loaded the graph. The couriers are told at one moment, as for any operation."""
        self._is_connecting = True
        answers = self._ask_all(frames.CONNECT)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await all_or_none(_connected(member, answer) for member, answer in answers.items())
        except TimeoutError:
            late = ", ".join(member.name for member, answer in answers.items() if answer.cancelled())
            raise CollectiveError(f"NCCL did not connect on {late} within {CONNECT_SECONDS:g} s") from None
        except CollectiveError:
            # NCCL may have noticed a death first. Whoever answers is alive.
            await asyncio.wait(self._ask_all(frames.HALT).values(), timeout=ABORT_SECONDS)
            if death := self.death:
                raise ActorDiedError(death) from None
            raise
        self._is_connecting = False

    @property
    def death(self) -> str | None:
        return next((each.death for each in self._couriers.values() if each.death), None)

    def _ask_all(self, kind: int) -> dict[Member, asyncio.Future[Any]]:
        # These two take the reporter's link, because the actor's loop and its courier may both wait for a dead peer.
        interrupts = kind in (frames.HALT, frames.DISBAND)
        return {
            each: each.question(kind, self._graph, link=each.reporter if interrupts else each.courier)
            for each in self._couriers.values()
        }

    def close(self, *, drain: bool) -> None:
        """With `drain`, the operations that have been agreed on end first."""
        if self.closing is not None or not self._couriers:
            return
        drained = list(self._ask_all(frames.DRAIN).values()) if drain and not self.death else []
        self.closing = asyncio.create_task(self._abort(drained), name="aiodag closing process groups")
        for tasks in (_closing, *(member.aborts for member in self._on_nccl())):
            tasks.add(self.closing)
            self.closing.add_done_callback(tasks.discard)

    def _on_nccl(self) -> set[Member]:
        return {self._members[place] for ranks, names in self._backends.items() if "nccl" in names for place in ranks}

    async def _abort(self, drained: list[asyncio.Future[Any]]) -> None:
        if drained:
            # An actor that is left alone in the middle of connecting can only be restarted.
            await asyncio.wait(drained, timeout=ABORT_SECONDS if self._is_connecting else _DRAIN_SECONDS)
        is_idle = bool(drained) and all(each.done() for each in drained)
        if not is_idle:
            # An aborted kernel may end its peers' kernels with garbage, so all stop delivering before any aborts.
            await asyncio.wait(self._ask_all(frames.HALT).values(), timeout=HALT_SECONDS)
        answers = self._ask_all(frames.DISBAND)
        await asyncio.wait(answers.values(), timeout=ABORT_SECONDS)
        # With no operation in progress, a late abort only waits for the actor's own work.
        for member in () if is_idle else self._on_nccl():
            if not answers[member].done():
                member.kill_unless_ending(f"it did not abort its NCCL operations within {ABORT_SECONDS:g} s")
        for member in answers:
            member.courier.send(frames.UNSHARE, self._graph)


async def _connected(member: Member, answer: asyncio.Future[Any]) -> None:
    if isinstance(error := await answer, ActorDiedError):
        raise error
    if error is not None:
        raise CollectiveError(f"NCCL could not connect on {member.name}: {summarize(error)}") from error
