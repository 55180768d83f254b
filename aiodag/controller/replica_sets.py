"""A replica set is one running actor. It keeps as many replicas as are wanted, which is all that scaling changes."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import Context as ContextVariables
from typing import Protocol

from aiodag.concurrency import all_or_none
from aiodag.controller.autoscaling import SAMPLE_SECONDS, Autoscaler
from aiodag.controller.counters import Counters
from aiodag.controller.fingerprints import Fingerprint
from aiodag.controller.replicas import Replica, Start
from aiodag.controller.workers import Context, WorkerHandle
from aiodag.errors import ClosedError, GraphError
from aiodag.graph.actors import Actor
from aiodag.graph.autoscale import Autoscale
from aiodag.launchers.base import Template, WorkerSpec

logger = logging.getLogger("aiodag")


class Watcher(Protocol):
    """This is all that a replica set knows of a deployment."""

    def on_change(self) -> None: ...

    def load_on(self, replica_set: ReplicaSet) -> float: ...

    def needs_one_replica(self, replica_set: ReplicaSet) -> bool: ...

    async def joined(self, replica: Replica) -> None: ...

    async def vacate(self, worker: WorkerHandle) -> None: ...


def specs_for(actor: Actor, name: str, template: Template, index: int, may_wait: bool = False) -> list[WorkerSpec]:
    """Gives the specs of one replica's workers, by rank."""
    options = actor._options
    label = f"{name}[{index}]" if index or options.has_replicas else name
    return [
        WorkerSpec(actor, f"{label} rank {rank}" if options.ranks > 1 else label, index, rank, template, may_wait)
        for rank in range(options.ranks)
    ]


class ReplicaSet:
    def __init__(self, actor: Actor, name: str, template: Template, context: Context) -> None:
        self.actor = actor
        self.name = name
        self.template = template
        self.policy = actor._options.replicas
        """This is the count that was last asked for, or the rule that decides it."""
        self.inherited: int | Autoscale | None = None
        """It took this policy from the actor that it will replace."""
        self.fingerprint: Fingerprint | None = None
        self.referred: list[ReplicaSet | Actor] = []
        """Its constructor's arguments refer to these: the actors of its graphs, and those that it names in barriers."""
        self.counters = Counters()
        """These count the work of the graphs that it holds."""
        self.before_build: Callable[[WorkerHandle], Awaitable[None]] | None = None
        self.replicas: list[Replica] = []
        """These are wanted. They are in the order of their indexes."""
        self.leaving: list[Replica] = []
        self.stopped: list[Replica] = []
        """These were wanted when the actor was stopped. A closed graph's stats still list them."""
        self.watchers: dict[Watcher, None] = {}
        self.users = 0
        """This many leases hold it."""
        self.is_stopped = self.is_suspended = self._has_taken_over = False
        self._context = context
        self._autoscaler: Autoscaler | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._generation = 0
        """It counts the calls that have set the policy, so that an earlier one does not undo a later one."""
        self._undone_generation = 0
        """A suspension has undone the calls up to this one, before their replicas had started."""
        self._suspended_count = self._past_restarts = 0
        self._busy_seconds = 0.0
        self._busy_marks: dict[Replica, float] = {}

    @property
    def everyone(self) -> list[Replica]:
        return [*self.replicas, *self.leaving]

    @property
    def count(self) -> int:
        """Gives how many replicas are wanted or, while it is suspended, will be again."""
        return self._suspended_count if self.is_suspended else len(self.replicas)

    @property
    def restarts(self) -> int:
        return self._past_restarts + sum(each.restarts for each in self.everyone)

    def busy_seconds(self) -> float:
        """Each second is divided by the replicas that there were at the time, so that the total never falls."""
        marks = {each: each.busy_seconds for each in self.replicas}
        gains = [mark - self._busy_marks.get(each, 0.0) for each, mark in marks.items()]
        self._busy_seconds += sum(gains) / max(len(gains), 1)
        self._busy_marks = marks | {each: each.busy_seconds for each in self.leaving}
        return self._busy_seconds

    def go_on_from(self, replaced: ReplicaSet | None) -> None:
        """Takes over the totals of the actor that it replaces, and any change of its scale since this one started."""
        if replaced is not None and replaced is not self and not self._has_taken_over:
            self._has_taken_over = True
            self._past_restarts += replaced.restarts
            self._busy_seconds += replaced.busy_seconds()
            self.counters.past.add(replaced.counters.totals().without_queues())
            if self.inherited not in (None, replaced.policy) and not self._generation:
                self._follow(replaced.policy)
                self.resize(replaced.count)

    def first_specs(self, count: int | None, may_wait: bool) -> list[list[WorkerSpec]]:
        """Even an actor that may have no replica starts with one, which shows that it can start."""
        if isinstance(policy := self.policy, Autoscale):
            count = min(max(count or 1, policy.min), policy.max)
        else:
            count = self.policy = policy or 1
        return [specs_for(self.actor, self.name, self.template, index, may_wait) for index in range(count)]

    def begin(self, prepared: list[list[WorkerSpec]]) -> None:
        for specs in prepared:
            self._add(specs, Start.PREPARED)

    async def started(self) -> None:
        """Waits for the replicas that the actor began with. If it has served before, any one ready replica will do."""
        await all_or_none(self._started_if_wanted(each) for each in self.replicas if each.is_first_start)
        while self.replicas and not any(each.leader for each in self.replicas):
            if all(each.outage for each in self.replicas):
                await self.replicas[0].started()
            await self._changed.wait()
        if self._autoscaler is None and not self.is_suspended:
            self._follow(self.policy)

    async def _started_if_wanted(self, replica: Replica) -> None:
        with self._unless_removed(replica):
            await replica.started()

    @contextlib.contextmanager
    def _unless_removed(self, replica: Replica) -> Iterator[None]:
        try:
            yield
        except Exception:
            if replica in self.replicas:
                raise

    def _add(self, specs: list[WorkerSpec], start: Start) -> None:
        replica = Replica(specs, self._context, start, self._on_change, self._vacate, self.before_build)
        replica.life.add_done_callback(lambda _: self._forget(replica))
        self.replicas.append(replica)

    def _forget(self, replica: Replica) -> None:
        if replica in self.leaving:
            self.leaving.remove(replica)
            self._past_restarts += replica.restarts

    def _on_change(self, replica: Replica) -> None:
        if replica.worker is None:
            self._context.on_down(replica)
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
        for watcher in list(self.watchers):
            watcher.on_change()

    async def _vacate(self, worker: WorkerHandle) -> None:
        await all_or_none(watcher.vacate(worker) for watcher in self.watchers)

    def resize(self, count: int, start: Start = Start.PERSISTENT) -> None:
        """Adds or retires replicas, and does not wait for them. Those that serve are the last to go."""
        self.busy_seconds()
        for replica in list(self.leaving):
            if len(self.replicas) < count and replica.reinstate():
                self.leaving.remove(replica)
                self.replicas.append(replica)
        while len(self.replicas) < count:
            taken = {each.index for each in self.everyone}
            index = next(each for each in itertools.count() if each not in taken)
            self._add(specs_for(self.actor, self.name, self.template, index, may_wait=True), start)
        self.replicas.sort(key=lambda each: each.index)
        self._retire(sorted(self.replicas, key=lambda each: (each.leader is None, each.loss is not None))[count:])

    def _retire(self, replicas: list[Replica]) -> None:
        self.replicas = [each for each in self.replicas if each not in replicas]
        self.leaving += replicas
        for replica in replicas:
            replica.retire()
            if replica.life.done():
                self._forget(replica)
        self._announce()

    async def scale(self, policy: int | Autoscale) -> None:
        """Waits until the change is complete. If a replica cannot start, or this is cancelled before, it is undone."""
        self._generation += 1
        generation, before = self._generation, self.policy
        known = {each for each in self.replicas if not each.is_tentative}
        count = min(max(len(self.replicas), policy.min), policy.max) if isinstance(policy, Autoscale) else policy
        if lost := [each for each in self.replicas if each.loss]:
            self._retire(lost)
        self._follow(policy)
        self.resize(count, Start.ONCE)
        leaving = list(self.leaving)
        try:
            await all_or_none(self._serving(each) for each in self.replicas if not (each in known and each.pid))
        except BaseException as error:
            if generation == self._generation and not self.is_stopped:
                self._retire(added := [each for each in self.replicas if each not in known])
                self._follow(before if isinstance(before, Autoscale) else len(self.replicas))
                if isinstance(error, Exception):
                    await self._gone(added)
            raise
        if generation <= self._undone_generation:
            raise GraphError(f"{self.name} was not scaled, because an update stopped it before its new replicas served")
        await self._gone(leaving)
        if self.is_stopped:
            raise ClosedError(f"the actor {self.name} was stopped while it was being scaled")

    async def _gone(self, replicas: list[Replica]) -> None:
        # It looks again now and then, because a later call may take a replica back.
        while lives := [each.life for each in replicas if each in self.leaving and not each.life.done()]:
            await asyncio.wait(lives, timeout=0.1)

    async def _serving(self, replica: Replica) -> None:
        with self._unless_removed(replica):
            await replica.started()
            await all_or_none(watcher.joined(replica) for watcher in self.watchers)

    def wake(self) -> None:
        """A request waits for it."""
        if not (self.replicas or self.is_suspended or self.is_stopped):
            self.resize(1)
            self.policy = self.policy or 1

    def _follow(self, policy: int | Autoscale) -> None:
        self._stop_autoscaling()
        self.policy = policy
        if isinstance(policy, Autoscale) and not self.is_stopped:
            self._autoscaler = Autoscaler(policy)
            self._set_timer()

    def _stop_autoscaling(self) -> None:
        self._autoscaler = None
        if self._timer is not None:
            self._timer.cancel()

    def _set_timer(self) -> None:
        self._timer = self._context.reactor.loop.call_later(SAMPLE_SECONDS, self._sample, context=ContextVariables())

    def _sample(self) -> None:
        assert self._autoscaler is not None
        self._set_timer()
        load, count = sum(watcher.load_on(self) for watcher in self.watchers), len(self.replicas)
        if (wanted := self._autoscaler.decide(self._context.reactor.loop.time(), count, load)) != count:
            logger.info("the actor %s goes from %d to %d replicas, for %.1f requests", self.name, count, wanted, load)
            self.resize(wanted)

    async def suspend(self) -> None:
        """Stops its replicas, unless another lease holds it. It keeps all that `resume` needs to start them again."""
        if self.users > 1:
            return
        self._suspended_count = sum(not each.is_tentative for each in self.replicas)
        if self._suspended_count < len(self.replicas):
            self._undone_generation = self._generation
            self.policy = self.policy if isinstance(self.policy, Autoscale) else self._suspended_count
        self.is_suspended, self._generation = True, self._generation + 1
        self._stop_autoscaling()
        self._retire(self.replicas)
        await self._stop_leaving()

    def resume(self) -> None:
        if self.is_suspended and not self.is_stopped:
            self.is_suspended = False
            self._follow(self.policy)
            self.resize(self._suspended_count)

    async def stop(self) -> None:
        """It does not wait for requests. Afterwards no process of it is left."""
        self.is_stopped = True
        self._stop_autoscaling()
        self.busy_seconds()
        self.stopped, self.leaving, self.replicas = self.stopped or self.replicas, self.everyone, []
        self._announce()
        await self._stop_leaving()

    async def _stop_leaving(self) -> None:
        for replica in self.leaving:
            replica.stop()
        if self.leaving:
            await asyncio.wait([each.life for each in self.leaving])


Directory = Mapping[Actor, tuple[str, ReplicaSet]]
"""A directory gives each actor of a graph or a flow its name there, and its replicas."""
