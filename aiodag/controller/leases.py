"""A lease keeps the actors of one plan running. Open graphs share an actor by each holding a lease on it."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from aiodag.compiler.placement import gpu_ties
from aiodag.compiler.plan import Plan
from aiodag.concurrency import all_or_none
from aiodag.controller import clients
from aiodag.controller.deployment import Offer
from aiodag.controller.fingerprints import fingerprint_of, is_same
from aiodag.controller.pool import ActorPool
from aiodag.controller.replica_sets import ReplicaSet
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.graph.autoscale import Autoscale
from aiodag.launchers.base import Template
from aiodag.launchers.environment import Environment
from aiodag.serialization.failures import summarize
from aiodag.serialization.picklers import pickle_with_code


class Lease:
    """`keep` comes first, then `start`, and `release` in any case."""

    def __init__(
        self, pool: ActorPool, plan: Plan, call_timeout: float | None, open_graphs: Callable[..., Any]
    ) -> None:
        """`release` leaves the pool. `open_graphs` is as in a Blueprint, but is first given the plans to open."""
        self.pool = pool
        self.directory: dict[Actor, tuple[str, ReplicaSet]] = {}
        self._plan = plan
        self._call_timeout = call_timeout
        self._open_graphs = open_graphs
        self._names = plan.all_actors
        self._held = {actor: graphs for _, part in plan.all_parts() for actor, graphs in part.held.items()}
        self._predecessors: dict[str, ReplicaSet] = {}
        self._new: dict[Actor, ReplicaSet] = {}
        """`start` starts each of these, unless its actor is running by then."""

    @property
    def replica_sets(self) -> list[ReplicaSet]:
        return [each for _, each in self.directory.values()]

    async def keep(self, before: Lease | None = None) -> None:
        """Holds the actors that run already. Each is the same declaration, or matches its namesake in `before`."""
        self._predecessors = dict(before.directory.values()) if before else {}
        self._hold_running()
        if not (missing := [actor for actor in self._names if actor not in self.directory]):
            return
        # Requests may be running, and this reads files and pickles arguments of any size.
        environment = await asyncio.to_thread(Environment.current)
        for actor in missing:
            new, old = await asyncio.to_thread(self._describe, actor, environment), None
            if (candidate := self._predecessors.get(self._names[actor])) and self._is_alike(candidate, new):
                old = candidate if await asyncio.to_thread(_has_same_code, candidate, new) else None
            self._hold_running()
            if old is not None and old.users and old not in self.replica_sets and actor not in self.directory:
                self.pool.replica_sets[actor] = old
                self._hold(actor, old)
            self._new[actor] = new

    def _hold_running(self) -> None:
        for actor, name in self._names.items():
            self.pool.check_not_elsewhere(actor, name)
            if actor not in self.directory and (running := self.pool.replica_sets.get(actor)) and running.users:
                self._hold(actor, running)

    def _hold(self, actor: Actor, replica_set: ReplicaSet) -> None:
        if replica_set in self.replica_sets:
            raise GraphError(
                f"{self._names[actor]} is in the graph twice: an update has kept it under a new declaration"
            )
        replica_set.users += 1
        self.directory[actor] = self._names[actor], replica_set

    def _describe(self, actor: Actor, environment: Environment) -> ReplicaSet:
        blueprint, name = actor._without_graphs()[0], self._names[actor]
        if actor in self._held:
            open_graphs = functools.partial(self._open_graphs, dict(self._held[actor]))
            blueprint = dataclasses.replace(blueprint, open_graphs=open_graphs)
        template = Template(blueprint, environment)
        try:
            template.pickled = pickle_with_code(blueprint) if self.pool.launcher.needs_blueprint(actor) else None
        except Exception as error:
            what = f"the class or the constructor's arguments of {name}"
            raise GraphError(f"{what} cannot be pickled: {summarize(error)}") from error
        described = ReplicaSet(actor, name, template, self.pool.context)
        described.fingerprint = fingerprint_of(blueprint)
        return described

    def _referred_by(self, replica_set: ReplicaSet) -> list[ReplicaSet | Actor]:
        actors = replica_set.fingerprint.actors if replica_set.fingerprint else ()
        return [self.directory[each][1] if each in self.directory else each for each in actors]

    def _is_alike(self, old: ReplicaSet, new: ReplicaSet) -> bool:
        is_sound = not any(each.loss for each in old.replicas)
        return is_sound and old.actor._options == new.actor._options and old.referred == self._referred_by(new)

    async def start(self) -> None:
        """Starts the other actors, and waits for all."""
        pool = self.pool
        async with pool.starting:
            self._hold_running()
            stages = dict.fromkeys(actor for _, part in self._plan.all_parts() for actor in part.stages())
            new = {actor: self._new[actor] for actor in stages if actor not in self.directory}
            for stopping in filter(None, map(pool.replica_sets.get, new)):
                await stopping.stop()  # It may hold a GPU or a port that its successor needs.
            specs = {each: each.first_specs(self._inherit(each), bool(self._predecessors)) for each in new.values()}
            if specs:
                every = [spec for replicas in specs.values() for ranks in replicas for spec in ranks]
                await pool.launcher.prepare(every, gpu_ties(self._plan))
            for actor, each in new.items():
                pool.replica_sets[actor] = each
                self._hold(actor, each)
            for actor, each in new.items():
                each.referred = self._referred_by(each)
                if actor in self._held:
                    each.before_build = functools.partial(clients.start_in_actor, self._offers(actor))
                each.begin(specs[each])
        self.directory = {actor: self.directory[actor] for actor in self._names}
        self._new, self._predecessors = {}, {}
        for each in self.replica_sets:
            each.resume()  # Another version's update may have stopped it to make room.
        await all_or_none(each.started() for each in self.replica_sets)

    def _inherit(self, new: ReplicaSet) -> int | None:
        """A replacement starts at the size of its predecessor, unless its declaration asks for another."""
        old = self._predecessors.get(new.name)
        if old is None or old.actor._options.replicas != new.policy or new.actor in self._plan.fixed_actors():
            return None
        if not new.actor._options.scalable:
            return None
        new.policy = new.inherited = old.policy
        return old.count if isinstance(old.policy, Autoscale) else None

    def _offers(self, holder: Actor) -> dict[str, Offer]:
        offers = {}
        for name, plan in self._held[holder].items():
            directory = {actor: self.directory[actor] for actor in plan.all_actors}
            counters = self.directory[holder][1].counters
            offers[name] = Offer(plan, self.pool, directory, self._call_timeout, counters, f"{name}/")
        return offers

    def holders_first(self) -> list[list[ReplicaSet]]:
        """Gives its actors in groups, in the order in which to stop them. A holder may use its graphs as it stops."""
        groups, left = [], list(self.directory)
        while left:
            held = {actor for each in left for plan in self._held.get(each, {}).values() for actor in plan.all_actors}
            groups.append([self.directory[each][1] for each in left if each not in held])
            left = [each for each in left if each in held]
        return groups

    async def release(self) -> None:
        for each in self.replica_sets:
            each.users -= 1
        unused = [each for each in self.replica_sets if not each.users]
        try:
            for group in self.holders_first():
                await asyncio.gather(*(each.stop() for each in group if each in unused))
        finally:
            for each in unused:
                self.pool.forget(each)
            self.pool.leave()


def _has_same_code(old: ReplicaSet, new: ReplicaSet) -> bool:
    if old.fingerprint is None or new.fingerprint is None:
        return False
    return is_same(old.fingerprint, old.template.environment.sources, new.fingerprint, new.template.environment.sources)
