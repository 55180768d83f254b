"""A deployment is one open graph, as the controller sees it. It keeps the graph installed on the ready replicas.

Workers join and leave it one by one, and the others are not disturbed. Each change goes to the client as a membership.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import CLIENT, Edge, Program
from aiodag.controller import backoff, connections
from aiodag.controller.pool import ActorPool
from aiodag.controller.process_groups import ProcessGroups
from aiodag.controller.rendezvous import Rendezvous
from aiodag.controller.replicas import Directory, Replica
from aiodag.controller.watchdog import Watchdog
from aiodag.controller.workers import DEATH_SECONDS, WorkerHandle
from aiodag.errors import ActorDiedError, CollectiveError, GraphError
from aiodag.observability.waiting import SlowRequest
from aiodag.protocol import messages
from aiodag.serialization.failures import summarize
from aiodag.serialization.values import Packed, detach

_MOST_ERRORS_KEPT = 10

_numbers = itertools.count(1)
"""Deployments and epochs are numbered."""


def _install_failure(error: Exception) -> str:
    return f"the graph could not be installed again: {summarize(error)}"


class Client(Protocol):
    """This is all that the controller knows of a client. Requests go by the ids of their attempts."""

    def on_membership(
        self,
        workers: Sequence[Sequence[WorkerHandle]],
        epoch: int | None,
        deaths: Mapping[int, str],
        outage: str | None,
    ) -> None: ...

    def on_groups_aborted(self, cause: str) -> None: ...

    def is_running(self, attempt: int) -> bool: ...

    def fail_attempt(self, attempt: int, error: Exception) -> None: ...

    def requests_before(self, time: float) -> list[SlowRequest]: ...


class Deployment:
    def __init__(
        self, plan: GraphPlan, pool: ActorPool, directory: Directory, call_timeout: float | None, is_call: bool
    ) -> None:
        """`directory` holds the actors that barriers may name. Those under `dag.call` pair up across requests."""
        self.number = next(_numbers)
        self.plan = plan
        self.pool = pool
        self.replicas = [directory[actor][1] for actor in plan.actors]
        self.members: dict[WorkerHandle, Replica] = {}
        """These workers have the graph installed, and links to all their neighbours."""
        self.transports: dict[int, str] = {}
        """It says what each edge really uses, in the words of `stats()`."""
        self._rendezvous = Rendezvous(plan, directory, pool.coordinator, is_call)
        self._call_timeouts = [actor._options.call_timeout or call_timeout for actor in plan.actors]
        self._programs = [self._pack(program) for program in plan.programs]
        """Every worker gets the constants as they were when the graph opened."""
        self._installed: set[WorkerHandle] = set()
        self._groups: ProcessGroups | None = None
        self._epoch: int | None = None
        """It is None while the process groups cannot be used."""
        self._breakage = ""
        self._steps: dict[WorkerHandle | None, asyncio.Task[None]] = {}
        """Each adds a worker or, under None, forms the groups. They run side by side, so that none delays another."""
        self._failures: dict[WorkerHandle | None, list[Exception]] = {}
        """It holds the errors of each step that keeps failing."""
        self._is_opening = False
        self._changed = asyncio.Event()

    def _pack(self, program: Program) -> Packed:
        try:
            return detach(self.pool.reactor.packer.pack(program))
        except Exception as error:
            name = list(self.plan.actors.values())[program.place]
            raise GraphError(f"a constant bound on {name} cannot be pickled: {summarize(error)}") from error

    @property
    def loss(self) -> str | None:
        """Says why no request will ever run again, if that is so."""
        return next((replicas[0].loss for replicas in self.replicas if all(each.loss for each in replicas)), None)

    def attach(self, client: Client) -> None:
        self._client = client
        self.watchdog = Watchdog(self.number, self.plan, client.requests_before, self._call_timeouts)
        self.pool.deployments[self.number] = self._on_report

    async def open(self) -> None:
        """It raises the first error. Once the graph is open, errors are logged, and their steps are tried again."""
        self._is_opening = True
        self.open_later()
        while self._steps and not self._failures:
            await self._changed.wait()
        for errors in self._failures.values():
            raise errors[0]
        for replicas, workers in zip(self.replicas, self._by_place(), strict=True):
            if not workers:
                raise ActorDiedError(replicas[0].loss or f"the actor {replicas[0].name} died")
        self._is_opening = False

    def open_later(self) -> None:
        """Opens it in the background."""
        for replica in itertools.chain(*self.replicas):
            replica.watchers[self._on_change] = None
        self._on_change()

    async def worker_of(self, replica: Replica) -> WorkerHandle:
        """Waits until the replica is a member."""
        while (worker := replica.leader) not in self.members or self._epoch is None:
            if outage := replica.outage or self._outage():
                raise ActorDiedError(outage)
            await self._changed.wait()
        return worker

    async def close(self) -> None:
        del self.pool.deployments[self.number]
        for replica in itertools.chain(*self.replicas):
            replica.watchers.pop(self._on_change, None)
        self.watchdog.close()
        if self._groups is not None:
            self._groups.close(drain=True)
        for worker in self._installed:
            worker.control.tell(messages.Uninstall(self.number))
        gone = dict.fromkeys((each.id for each in self.members), "")
        self.members.clear()
        self._publish(gone)
        for step in self._steps.values():
            step.cancel()
        await asyncio.gather(*self._steps.values(), return_exceptions=True)

    def _by_place(self) -> list[list[WorkerHandle]]:
        return [[worker for each in replicas if (worker := each.leader) in self.members] for replicas in self.replicas]

    def _on_change(self, _: Replica | None = None) -> None:
        """Tells the client what has changed, and starts the steps that bring the members in line with the replicas."""
        deaths = {worker.id: worker.death for worker in self.members if worker.death}
        for worker in [each for each in self._installed if each.death]:
            self._installed.remove(worker)
            self.members.pop(worker, None)
            self.watchdog.remove(worker)
        if self._groups is not None and (death := self._groups.death):
            self._abort_groups(death)
        if not (self._is_opening and self._failures):
            self._failures = {key: errors for key, errors in self._failures.items() if not (key and key.death)}
            self._start_steps()
        self._publish(deaths)

    def _start_steps(self) -> None:
        wanted: dict[WorkerHandle | None, Callable[[], Awaitable[None]]] = {
            worker: functools.partial(self._add, place, replica, worker)
            for place, replicas in enumerate(self.replicas)
            for replica in replicas
            if (worker := replica.leader) and worker not in self.members
        }
        if all(by_place := self._by_place()):
            if self._epoch is None:
                wanted[None] = functools.partial(self._form_groups, [each[0] for each in by_place])
            else:
                self.transports = {edge.number: self._transport(edge, by_place) for edge in self.plan.edges}
        for key in wanted.keys() - self._steps.keys():
            self._steps[key] = asyncio.create_task(self._try_step(key, wanted[key]))

    async def _try_step(self, key: WorkerHandle | None, step: Callable[[], Awaitable[None]]) -> None:
        leaders = [each.leader for each in itertools.chain(*self.replicas)]
        try:
            with self.watchdog.watching():
                await step()
            self._failures.pop(key, None)
        except Exception as error:
            if self._is_opening:
                self._failures[key] = [error]
            else:
                await asyncio.sleep(DEATH_SECONDS)
                has_death = leaders != [each.leader for each in itertools.chain(*self.replicas)]
                if isinstance(error, connections.UnreachableError) or not has_death:
                    await self._back_off(key, error)
        del self._steps[key]
        self._on_change()

    async def _back_off(self, key: WorkerHandle | None, error: Exception) -> None:
        errors = self._failures[key] = [*self._failures.get(key, [])[-_MOST_ERRORS_KEPT:], error]
        pause = backoff.pause_after(len(errors))
        logging.getLogger("aiodag").error("%s; the next try is in %g s", _install_failure(error), pause)
        self._publish({})
        await asyncio.sleep(pause)
        if isinstance(error, connections.UnreachableError):
            error.workers[0].part_from(error.workers[1])

    def _outage(self) -> str | None:
        """Says why nobody should wait for the graph to come back."""
        if self.number not in self.pool.deployments:
            return "the graph is closed"
        down = [replicas[0].outage for replicas in self.replicas if all(each.outage for each in replicas)]
        stuck = [errors[-1] for errors in self._failures.values() if len(errors) >= backoff.TRIES_BEFORE_OUTAGE]
        return next(iter([*down, *map(_install_failure, stuck)]), None)

    def _abort_groups(self, cause: str) -> None:
        """Every survivor must abort its groups, or it could wait for one that has given up."""
        assert self._groups is not None
        if self._groups.closing is None:
            self._epoch, self._breakage = None, cause
            self._groups.close(drain=False)
            assert self._groups.closing is not None
            # The cause may be a death, which allows a retry. A GPU process can close its sockets long before it ends.
            self._groups.closing.add_done_callback(lambda _: self._client.on_groups_aborted(cause))

    def _publish(self, deaths: Mapping[int, str]) -> None:
        self._client.on_membership(self._by_place(), self._epoch, deaths, self._outage())
        self._changed.set()
        self._changed.clear()

    async def _add(self, place: int, replica: Replica, worker: WorkerHandle) -> None:
        # Of two workers, the one that joins later finds the other ready. So every pair of members gets its link.
        peers = [each.leader for other in self.plan.programs[place].neighbours for each in self.replicas[other]]
        # They connect one by one, because descriptors on their way to another process count against this one's limit.
        for peer in filter(None, peers):
            with contextlib.suppress(ActorDiedError):
                await connections.join(worker, peer)
        self._installed.add(worker)
        await worker.ask(messages.Install(self.number, self._call_timeouts[place]), self._programs[place])
        if worker.death is None:
            self.members[worker] = replica
            self.watchdog.add(worker, place, replica.name)

    async def _form_groups(self, workers: list[WorkerHandle]) -> None:
        if self._groups is not None and self._groups.closing is not None:
            await asyncio.wait([self._groups.closing])
        self._groups = groups = ProcessGroups(self.number, next(_numbers), self.plan, workers)
        try:
            await groups.form(self.pool.launcher.shares_memory)
            if groups.closing is not None:
                raise ActorDiedError(groups.death) if groups.death else CollectiveError(self._breakage)
        except Exception:
            groups.close(drain=True)
            raise
        self._epoch = groups.epoch

    def _transport(self, edge: Edge, by_place: list[list[WorkerHandle]]) -> str:
        """With replicas, it is "tcp" if any pair of them needs that."""
        if edge.sender == edge.receiver:
            return "in process"
        workers = [worker for place in edge.ends if place != CLIENT for worker in by_place[place]]
        is_near = all(w.data.is_unix for w in workers) if CLIENT in edge.ends else len({w.host for w in workers}) == 1
        assert self._groups is not None
        return self._groups.transports.get(edge.number, "shm" if is_near else "tcp")

    def _on_report(self, worker: WorkerHandle, report: messages.DeploymentReport, attachment: bytes) -> None:
        match report:
            case messages.Arrive() if worker in self.members:
                self._on_arrive(worker, report)
            case messages.Withdraw() if worker in self.members:
                self.pool.coordinator.withdraw(self.members[worker], report.request, report.ticket)
            case messages.OfferTransfer() if self._groups and report.epoch == self._epoch:
                # It goes ahead whatever became of its request, because the receiver pairs transfers by counting.
                receiver = self._groups.participants[self.plan.edges[report.edge].receiver]
                receiver.orders.tell(messages.Receive(report.epoch, report.edge), 0, attachment)
                worker.orders.tell(messages.Verdict(report.ticket, epoch=report.epoch))
            case messages.GroupsBroken() if report.epoch == self._epoch:
                self._abort_groups(f"a transfer or collective failed on {worker.name}: {report.cause}")
                self._on_change()

    def _on_arrive(self, worker: WorkerHandle, arrive: messages.Arrive) -> None:
        assert self._groups is not None
        if not self._client.is_running(arrive.request):
            self._rendezvous.refuse(worker, arrive, self._groups, "the barrier's request has ended")
            return
        try:
            self._rendezvous.arrive(worker, self.members[worker], arrive, self._groups)
        except CollectiveError as error:
            self._client.fail_attempt(arrive.request, error.with_traceback(None))
