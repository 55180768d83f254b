"""Sets up and takes down what carries one deployment's tensors: process groups and shared GPU memory.

Groups are never repaired. After a failure or a death they are aborted, and new ones are formed under a new epoch, so
that no tensor from before can be mistaken for a later one.

NCCL cannot be trusted to end by itself. So every worker must confirm that it has aborted its groups, and one that does
not is restarted. Until then, no new group is formed on it.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import pickle
from collections.abc import Mapping
from typing import Any

from aiodag.compiler import placement
from aiodag.compiler.placement import CONNECT_SECONDS, Gpu, GroupSetup, Placement
from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import Edge, Program
from aiodag.concurrency import all_or_none
from aiodag.controller import connections
from aiodag.controller.workers import WorkerHandle
from aiodag.errors import ActorDiedError, CollectiveError, GraphError
from aiodag.protocol import messages
from aiodag.serialization.failures import summarize

logger = logging.getLogger("aiodag")

HALT_SECONDS = 2.0
ABORT_SECONDS = 30.0
"""An abort waits for the kernels that the actor has queued, so this is far more than it takes by itself."""
_DRAIN_SECONDS = 5.0
"""Operations that were agreed on before a close get this long to end. Aborting one would cost Gloo a thread."""

_closing: set[asyncio.Task[None]] = set()
"""The loop holds its tasks only weakly."""


class ProcessGroups:
    def __init__(self, deployment: int, epoch: int, plan: GraphPlan, workers: Mapping[int, WorkerHandle]) -> None:
        """`workers` has the one worker of each place that process groups may join."""
        self.epoch = epoch
        self.gpus: dict[int, Gpu] = {}
        self.transports: dict[int, str] = {}
        self.participants: dict[int, WorkerHandle] = {}
        """These workers have been told to form the groups. They are listed by place."""
        self.closing: asyncio.Task[None] | None = None
        """This task aborts the groups. Once it has ended, the controller knows of every participant that had died."""
        self._deployment = deployment
        self._plan = plan
        self._workers = workers
        self._backends: dict[tuple[int, ...], set[str]] = {}
        self._is_connecting = False

    @property
    def death(self) -> str | None:
        return next((each.death for each in self.participants.values() if each.death), None)

    async def form(self, in_one_process: bool) -> None:
        plan = self._plan
        await all_or_none(map(self._find_gpu, placement.gpu_places(plan)))
        self.transports = placement.resolve_transports(plan, self.gpus, in_one_process)
        await self._try_cuda_ipc()
        self._backends = placement.needed_groups(plan, self.transports, self.gpus)
        places = {place for edge in self.transports for place in plan.edges[edge].ends}.union(*self._backends)
        await all_or_none(map(self._prepare, places))
        with contextlib.ExitStack() as tickets:
            layout = Placement(self.transports, [await self._open_store(ranks, tickets) for ranks in self._backends])
            self.participants = {place: self._workers[place] for place in places}
            order = messages.FormGroups(self._deployment, self.epoch)
            await all_or_none(
                worker.ask(order, pickle.dumps((_outline(plan.programs[place]), layout)))
                for place, worker in self.participants.items()
            )
        await self._warm_up()

    async def _find_gpu(self, place: int) -> None:
        if gpu := await connections.start_communication(self._workers[place]):
            self.gpus[place] = gpu

    async def _try_cuda_ipc(self) -> None:
        """Containers and drivers can forbid it. An edge that left the choice open then goes through the host."""
        obstacles: dict[tuple[int, int], str | None] = {}
        for edge in [self._plan.edges[number] for number, each in self.transports.items() if each == "cuda_ipc"]:
            if edge.ends not in obstacles:
                obstacles[edge.ends] = await self._obstacle_to_cuda_ipc(edge)
            if (obstacle := obstacles[edge.ends]) is None:
                continue
            between = f"from {self._plan.source_name(edge.source)} to {self._workers[edge.receiver].name}"
            if edge.transport != "auto":
                raise GraphError(f'transport="cuda_ipc" {between} does not work here: {obstacle}. Use "shm" or "auto"')
            logger.warning("tensors %s go through the host, because CUDA IPC does not work here: %s", between, obstacle)
            del self.transports[edge.number]

    async def _obstacle_to_cuda_ipc(self, edge: Edge) -> str | None:
        sender, receiver = self._workers[edge.sender], self._workers[edge.receiver]
        try:
            handle = await sender.ask(messages.TryCudaIpc(), link=sender.orders)
            await receiver.ask(messages.TryCudaIpc(handle), link=receiver.orders)
        except ActorDiedError:
            raise
        except Exception as error:
            return summarize(error)
        return None

    async def _prepare(self, place: int) -> None:
        worker = self._workers[place]
        peers = {self._workers[each] for ranks in self._backends if place in ranks for each in ranks}
        await connections.join_if_apart(worker, peers)
        await connections.start_communication(worker)
        if worker.aborts:
            await asyncio.wait(worker.aborts)

    async def _open_store(self, places: tuple[int, ...], tickets: contextlib.ExitStack) -> GroupSetup:
        ranks = [self._workers[place] for place in places]
        ticket = tickets.enter_context(connections.new_ticket(ranks[0]))
        addresses, port = await connections.open_store(ranks, ticket)
        backends = frozenset(self._backends[places])
        return GroupSetup(places, backends, addresses, port, ticket, connections.are_local(ranks))

    async def _warm_up(self) -> None:
        """The communication threads are all told at one moment, as for any operation."""
        self._is_connecting = True
        replies = self._call_all(messages.WarmUp(self.epoch))
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await all_or_none(_connected(worker, reply) for worker, reply in replies.items())
        except TimeoutError:
            late = ", ".join(worker.name for worker, reply in replies.items() if reply.cancelled())
            raise CollectiveError(f"NCCL did not connect on {late} within {CONNECT_SECONDS:g} s") from None
        except CollectiveError:
            # NCCL may have noticed a death first. Whoever answers is alive.
            await asyncio.wait(self._call_all(messages.Halt(self.epoch)).values(), timeout=ABORT_SECONDS)
            if death := self.death:
                raise ActorDiedError(death) from None
            raise
        self._is_connecting = False

    def _call_all(self, message: messages.Message) -> dict[WorkerHandle, asyncio.Future[Any]]:
        # These two go to the control thread, because the communication thread may be waiting for a dead peer.
        interrupts = isinstance(message, messages.Halt | messages.AbortGroups)
        return {
            each: each.call(message, link=None if interrupts else each.orders) for each in self.participants.values()
        }

    def close(self, *, drain: bool) -> None:
        """With `drain`, the operations that have been agreed on end first."""
        if self.closing is not None or not self.participants:
            return
        drained = list(self._call_all(messages.Drain()).values()) if drain and not self.death else []
        self.closing = asyncio.create_task(self._abort(drained), name="aiodag closing process groups")
        for tasks in (_closing, *(worker.aborts for worker in self._on_nccl())):
            tasks.add(self.closing)
            self.closing.add_done_callback(tasks.discard)

    def _on_nccl(self) -> set[WorkerHandle]:
        return {self._workers[place] for ranks, names in self._backends.items() if "nccl" in names for place in ranks}

    async def _abort(self, drained: list[asyncio.Future[Any]]) -> None:
        if drained:
            # A worker that is left alone in the middle of connecting can only be restarted.
            await asyncio.wait(drained, timeout=ABORT_SECONDS if self._is_connecting else _DRAIN_SECONDS)
        is_idle = bool(drained) and all(each.done() for each in drained)
        if not is_idle:
            # An aborted kernel may end its peers' kernels with garbage, so all stop delivering before any aborts.
            await asyncio.wait(self._call_all(messages.Halt(self.epoch)).values(), timeout=HALT_SECONDS)
        replies = self._call_all(messages.AbortGroups(self.epoch))
        await asyncio.wait(replies.values(), timeout=ABORT_SECONDS)
        # With no operation in progress, a late abort only waits for the actor's own work.
        for worker in () if is_idle else self._on_nccl():
            if not replies[worker].done():
                worker.kill_unless_draining(f"it did not abort its NCCL operations within {ABORT_SECONDS:g} s")
            elif error := replies[worker].result():
                worker.kill_unless_draining(f"it could not abort its NCCL operations: {summarize(error)}")
        for worker in replies:
            worker.orders.tell(messages.FreeShared(self.epoch))


def _outline(program: Program) -> Program:
    """Gives the program without the calls that hold users' objects. Only the collective ops are needed."""
    return dataclasses.replace(program, calls=tuple(call for call in program.calls if call.collective))


async def _connected(worker: WorkerHandle, reply: asyncio.Future[Any]) -> None:
    if isinstance(error := await reply, ActorDiedError):
        raise error
    if error is not None:
        raise CollectiveError(f"NCCL could not connect on {worker.name}: {summarize(error)}") from error
