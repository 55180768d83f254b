"""A deployment is one open graph of one client, as the controller sees it.

It keeps the graph installed on the ready replicas. Workers join and leave it one by one, and the others are not
disturbed. Each change goes to the client as a membership.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiodag.compiler import spreading
from aiodag.compiler.plan import GraphPlan, Plan
from aiodag.compiler.program import CLIENT, Edge, Program
from aiodag.controller import backoff, connections
from aiodag.controller.counters import Counters, Totals
from aiodag.controller.peers import DEATH_SECONDS, Peer
from aiodag.controller.pool import ActorPool
from aiodag.controller.process_groups import ProcessGroups
from aiodag.controller.rendezvous import Rendezvous
from aiodag.controller.replica_sets import Directory, ReplicaSet
from aiodag.controller.replicas import Replica
from aiodag.controller.watchdog import Watchdog
from aiodag.controller.workers import WorkerHandle
from aiodag.errors import ActorDiedError, CollectiveError, GraphError
from aiodag.observability.waiting import SlowRequest
from aiodag.protocol import messages
from aiodag.serialization.failures import summarize
from aiodag.serialization.values import Packed, detach
from aiodag.transport.link import Link

_MOST_ERRORS_KEPT = 10
_LEAST_LOAD = 0.01
"""A graph whose requests are too quick to be seen in a sample has this load."""

_numbers = itertools.count(1)
"""Deployments and epochs take their numbers from this."""


def _install_failure(error: Exception) -> str:
    return f"the graph could not be installed again: {summarize(error)}"


class Client(Protocol):
    """This is all that the controller knows of a client. Requests go by the ids of their attempts."""

    @property
    def requests(self) -> int:
        """Gives how many are running or waiting."""

    @property
    def sent_bytes(self) -> Mapping[int, int]: ...

    @property
    def held_back(self) -> Mapping[int, tuple[float, int]]:
        """Gives, by place, how long requests have waited in the client for room there, and how many wait now."""

    def on_notice(self, notice: messages.Notice) -> None: ...

    def watch(self, attempt: int) -> bool:
        """Gives False if the attempt has ended. Otherwise the client calls `forget` when it does."""

    async def vacate(self, worker: int) -> None: ...

    def requests_before(self, time: float) -> list[SlowRequest]: ...


@dataclass(eq=False)
class Offer:
    """An offer is a plan whose actors run. Any client can have a deployment of each graph in it."""

    plan: Plan
    pool: ActorPool
    directory: Directory
    call_timeout: float | None
    counters: Counters
    prefix: str = ""
    forward: Callable[..., Awaitable[Any]] | None = None
    """A client in another process calls the methods of the Dag through this."""
    deployments: set[Deployment] = field(default_factory=set)

    def deploy(self, prefix: str, peer: Peer | None = None) -> Deployment:
        if not isinstance(plan := dict(self.plan.parts()).get(prefix), GraphPlan):
            raise GraphError(f"the controller's plan has no graph at {prefix!r}")
        return Deployment(plan, self, peer, counted_as=self.prefix + spreading.shown(prefix))


class Deployment:
    def __init__(self, plan: GraphPlan, offer: Offer, peer: Peer | None, counted_as: str | None) -> None:
        """`peer` is the client, if that is in another process.

        The deployments of `dag.call` are not counted, and their barriers pair up across requests.
        """
        self.number = next(_numbers)
        self.plan = plan
        self.pool = pool = offer.pool
        self.replica_sets = [offer.directory[actor][1] for actor in plan.actors]
        self.reactor = pool.reactor
        self._offer = offer
        self.peer = peer
        self._counted_as = counted_as
        self._fixed = plan.fixed_places()
        for each in (self.replica_sets[place] for place in self._fixed):
            if each.policy != 1:
                raise GraphError(f"{each.name} has been scaled, so it cannot have collectives or tensor transports")
        self._asleep: set[int] = set()
        """These places have been scaled to zero, and no replica has joined since."""
        self._watched: set[int] = set()
        """These attempts have been at a rendezvous."""
        self.members: dict[WorkerHandle, Replica] = {}
        """These workers have the graph installed, and links to all their neighbours."""
        self.transports: dict[int, str] = {}
        """It says what each edge really uses, in the words of `stats()`."""
        self._rendezvous = Rendezvous(plan, offer.directory, pool.coordinator, is_call=counted_as is None)
        self._call_timeouts = [actor._options.call_timeout or offer.call_timeout for actor in plan.actors]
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

    def attach(self, client: Client) -> None:
        self._client = client
        self.watchdog = Watchdog(self.number, self.plan, client.requests_before, self._call_timeouts)
        self.pool.deployments[self.number] = self._on_report
        self._offer.deployments.add(self)
        if self._counted_as is not None:
            self._offer.counters.deployments[self] = self._counted_as

    async def open(self) -> None:
        """It raises the first error. Once the graph is open, errors are logged, and their steps are tried again.

        The actors may be serving already, so one may be restarting. It waits for that one, as a request would.
        """
        self._is_opening = True
        self.open_later()
        while not self._failures and (self._steps or (self._empty_places() and not self._outage())):
            await self._changed.wait()
        if self._failures:
            raise next(iter(self._failures.values()))[0]
        if empty := self._empty_places():
            lost = self.replica_sets[empty[0]]
            raise ActorDiedError(lost.replicas[0].loss or f"the actor {lost.name} died")
        self._is_opening = False

    def _empty_places(self) -> list[int]:
        return [place for place, workers in enumerate(self._by_place()) if not workers and place not in self._asleep]

    def open_later(self) -> None:
        """Opens it in the background."""
        for each in self.replica_sets:
            each.watchers[self] = None
        self.on_change()

    async def worker_of(self, replica: Replica) -> WorkerHandle:
        """Waits until the replica is a member."""
        while (worker := replica.leader) not in self.members or self._epoch is None:
            stuck = self._stuck([worker]) if worker else None
            if outage := replica.outage or stuck or self._outage():
                raise ActorDiedError(outage)
            await self._changed.wait()
        return worker

    async def joined(self, replica: Replica) -> None:
        try:
            await self.worker_of(replica)
        except ActorDiedError:
            if replica.outage or self._stuck([replica.leader]):
                raise

    async def vacate(self, worker: WorkerHandle) -> None:
        await self._client.vacate(worker.id)
        await self.watchdog.refresh()

    def needs_one_replica(self, replica_set: ReplicaSet) -> bool:
        return self.replica_sets.index(replica_set) in self._fixed

    def load_on(self, replica_set: ReplicaSet) -> float:
        """Requests that wait in the client count towards each actor in proportion to those that it has in hand."""
        place, present, requests = self.replica_sets.index(replica_set), self.watchdog.present(), self._client.requests
        share = 1.0 if place in self._asleep else present[place] / total if (total := present.total()) else 0.0
        load = min(max(present[place], requests * (share if len(self.replica_sets) > 1 else 1)), requests)
        return max(load, _LEAST_LOAD if self.watchdog.is_watching else 0)

    def wake_actors(self) -> None:
        for place in list(self._asleep):
            self.replica_sets[place].wake()

    def link_to(self, worker: int) -> Link:
        """Gives the link of the client in this process."""
        return next(each.data for each in self.members if each.id == worker)

    def forget(self, attempt: int) -> None:
        self._watched.discard(attempt)
        self.pool.coordinator.forget(attempt)

    def totals(self) -> Totals:
        plan, status, totals = self.plan, self.watchdog.totals(), Totals()
        held_back = dict(self._client.held_back)
        for call in (each for each in plan.calls if each.place != CLIENT):
            calls, errors, seconds, waited, batches = status.calls.get(call.number, (0, 0, 0.0, 0.0, 0))
            # What waits in the client for an actor is part of the queue of that actor's first call.
            held_seconds, held = held_back.pop(call.place, (0.0, 0))
            queued = status.queued.get(call.number, 0) + held
            totals.nodes[call.name] = (calls, errors, seconds, waited + held_seconds, batches, queued)
        for edge in plan.edges:
            sent = self._client.sent_bytes if edge.sender == CLIENT else status.sent_bytes
            totals.edges[plan.edge_name(edge)] += sent.get(edge.number, 0)
        return totals

    async def close(self) -> None:
        if self.pool.deployments.pop(self.number, None) is None:  # Both its client and its version close it.
            return
        for each in self.replica_sets:
            each.watchers.pop(self, None)
        self.watchdog.close()
        if self._counted_as is not None:
            self._offer.counters.close(self)
        for attempt in list(self._watched):
            self.forget(attempt)
        if self._groups is not None:
            self._groups.close(drain=True)
        for worker in self._installed:
            worker.control.tell(messages.Uninstall(self.number))
        gone = dict.fromkeys((each.id for each in self.members), "the graph was closed")
        self.members.clear()
        self._asleep.clear()
        self._publish(gone)
        for step in self._steps.values():
            step.cancel()
        try:
            await asyncio.gather(*self._steps.values(), return_exceptions=True)
        finally:
            self._offer.deployments.discard(self)

    def _by_place(self) -> list[list[WorkerHandle]]:
        return [[worker for r in each.replicas if (worker := r.leader) in self.members] for each in self.replica_sets]

    def _leaders(self) -> list[WorkerHandle | None]:
        return [replica.leader for each in self.replica_sets for replica in each.replicas]

    def on_change(self) -> None:
        """Tells the client what has changed, and starts the steps that bring the members in line with the replicas."""
        deaths = {worker.id: worker.death for worker in self.members if worker.death}
        for worker in [each for each in self._installed if each.death]:
            self._installed.remove(worker)
            self.members.pop(worker, None)
            self.watchdog.remove(worker)
        if self._groups is not None and (death := self._groups.death):
            self._abort_groups(death)
        for place, (each, workers) in enumerate(zip(self.replica_sets, self._by_place(), strict=True)):
            if not each.replicas:
                self._asleep.add(place)
            elif workers or all(replica.outage for replica in each.replicas):
                self._asleep.discard(place)
        if not (self._is_opening and self._failures):
            self._failures = {key: errors for key, errors in self._failures.items() if not (key and key.death)}
            self._start_steps()
        self._publish(deaths)

    def _start_steps(self) -> None:
        wanted: dict[WorkerHandle | None, Callable[[], Awaitable[None]]] = {
            worker: functools.partial(self._add, place, replica, worker)
            for place, each in enumerate(self.replica_sets)
            for replica in each.replicas
            if (worker := replica.leader) and worker not in self.members
        }
        by_place = self._by_place()
        if self._epoch is None and all(by_place[place] for place in self._fixed):
            wanted[None] = functools.partial(self._form_groups, {place: by_place[place][0] for place in self._fixed})
        elif self._epoch is not None and all(by_place):
            self.transports = {edge.number: self._transport(edge, by_place) for edge in self.plan.edges}
        for key in wanted.keys() - self._steps.keys():
            self._steps[key] = asyncio.create_task(self._try_step(key, wanted[key]))

    async def _try_step(self, key: WorkerHandle | None, step: Callable[[], Awaitable[None]]) -> None:
        leaders = self._leaders()
        try:
            with self.watchdog.watching():
                await step()
            self._failures.pop(key, None)
        except Exception as error:
            if self._is_opening:
                self._failures[key] = [error]
            else:
                await asyncio.sleep(DEATH_SECONDS)
                has_death = leaders != self._leaders()
                if isinstance(error, connections.UnreachableError) or not has_death:
                    await self._back_off(key, error)
        del self._steps[key]
        self.on_change()

    async def _back_off(self, key: WorkerHandle | None, error: Exception) -> None:
        errors = self._failures[key] = [*self._failures.get(key, [])[-_MOST_ERRORS_KEPT:], error]
        pause = backoff.pause_after(len(errors))
        logging.getLogger("aiodag").error("%s; the next try is in %g s", _install_failure(error), pause)
        self._publish({})
        await asyncio.sleep(pause)
        if isinstance(error, connections.UnreachableError):
            error.workers[0].on_partition(error.workers[1])

    def _outage(self) -> str | None:
        """Says why nobody should wait for the graph to come back."""
        if self.number not in self.pool.deployments:
            return "the graph is closed"
        groups = [each.replicas for each in self.replica_sets if each.replicas]
        down = [replicas[0].outage for replicas in groups if all(each.outage for each in replicas)]
        return next(iter(down), None) or self._stuck(self._failures)

    def _stuck(self, steps: Iterable[WorkerHandle | None]) -> str | None:
        failures = (self._failures.get(step, []) for step in steps)
        return next((_install_failure(each[-1]) for each in failures if len(each) >= backoff.TRIES_BEFORE_OUTAGE), None)

    def _abort_groups(self, cause: str) -> None:
        """Every survivor must abort its groups, or it could wait for one that has given up."""
        assert self._groups is not None
        if self._groups.closing is None:
            self._epoch, self._breakage = None, cause
            self._groups.close(drain=False)
            assert self._groups.closing is not None
            # The cause may be a death, which allows a retry. A GPU process can close its sockets long before it ends.
            self._groups.closing.add_done_callback(
                lambda _: self._client.on_notice(messages.GroupsAborted(self.number, cause))
            )

    def _publish(self, deaths: dict[int, str]) -> None:
        workers, outage = [[worker.id for worker in each] for each in self._by_place()], self._outage()
        asleep = [place for place in self._asleep if not (outage or workers[place])]
        self._client.on_notice(messages.Membership(self.number, workers, self._epoch, deaths, outage, asleep))
        self._changed.set()
        self._changed.clear()

    async def _add(self, place: int, replica: Replica, worker: WorkerHandle) -> None:
        # Of two workers, the one that joins later finds the other ready. So every pair of members gets its link.
        # That includes one which is draining, because it may be taken back.
        neighbours = [self.replica_sets[other] for other in self.plan.programs[place].neighbours]
        peers = [self.peer, *(replica.worker for each in neighbours for replica in each.everyone)]
        # They connect one by one, because descriptors on their way to another process count against this one's limit.
        for peer in filter(None, peers):
            with contextlib.suppress(ActorDiedError):
                await connections.join(worker, peer)
        self._installed.add(worker)
        await worker.ask(messages.Install(self.number, self._call_timeouts[place]), self._programs[place])
        if worker.death is None:
            self.members[worker] = replica
            self.watchdog.add(worker, place, replica.name)

    async def _form_groups(self, workers: Mapping[int, WorkerHandle]) -> None:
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
                self.on_change()

    def _on_arrive(self, worker: WorkerHandle, arrive: messages.Arrive) -> None:
        assert self._groups is not None
        if not self._client.watch(arrive.request):
            self._rendezvous.refuse(worker, arrive, self._groups, "the barrier's request has ended")
            return
        self._watched.add(arrive.request)
        try:
            self._rendezvous.arrive(worker, self.members[worker], arrive, self._groups)
        except CollectiveError as error:
            self._client.on_notice(messages.FailAttempt(self.number, arrive.request, str(error)))
