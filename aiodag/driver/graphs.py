"""An open graph: keeps it installed on the replicas that are up, and gives each request its route."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from aiodag.channels import frames
from aiodag.channels.failures import summarize
from aiodag.channels.values import Payload
from aiodag.compiler.plan import CALLER, INPUT, GraphPlan, Program
from aiodag.driver import backoff, tracing
from aiodag.driver.admission import Admission
from aiodag.driver.fleet import Fleet
from aiodag.driver.graph_requests import GraphRequest
from aiodag.driver.installations import Installation, Route
from aiodag.driver.meetings import Directory
from aiodag.driver.members import DEATH_SECONDS
from aiodag.driver.options import Options
from aiodag.driver.reruns import Reruns
from aiodag.driver.wiring import UnreachableError
from aiodag.errors import ActorDiedError, CollectiveError, GraphError

logger = logging.getLogger("aiodag")


class OpenGraph:
    def __init__(
        self,
        plan: GraphPlan,
        options: Options,
        fleet: Fleet,
        directory: Directory,
        admission: Admission,
        only_replica: int | None,
    ) -> None:
        """`only_replica` is for the graphs behind `dag.call`."""
        self.plan = plan
        self.retries = options.retries
        self.call_timeout = options.call_timeout
        self.reruns = Reruns(lambda: self.current.usable)
        self.fleet = fleet
        self.hub = fleet.hub
        self.directory = directory
        self.is_call = only_replica is not None
        self.installations: set[Installation] = set()
        self.current: Installation
        self.outage: str | None = None
        """Why requests fail at once, instead of waiting for the graph to come back."""
        self.programs = [self._snapshot(program) for program in plan.programs]
        """By place. Every installation gets the constants as they were when the graph opened."""
        self.figures: dict[int, list[Any]] = {call.number: [0, 0, 0.0, 0.0, 0] for call in plan.calls}
        self.edge_bytes = {edge.number: 0 for edge in plan.edges}
        self.traces = tracing.is_configured()
        self._admission = admission
        chosen = slice(None) if only_replica is None else slice(only_replica, only_replica + 1)
        self._replicas = [directory[actor][1][chosen] for actor in plan.actors]
        self._pins: dict[int, Route] = {}
        """The route of each sequence."""
        self._renewal: asyncio.Task[None] | None = None
        self._failed_installs = 0
        """In a row."""
        self._install_outage: str | None = None
        self.inputs = [(edge, edge.picker()) for edge in plan.edges if edge.source == INPUT]
        results = [edge for edge in plan.edges if edge.receiver == CALLER and edge.source != INPUT]
        self.stream_edges = [edge for edge in results if edge.stream]
        self.endings = len(results) + sum(program.reports for program in plan.programs)
        self.stateful = [program.place for program in plan.programs if program.sequence_slot is not None]

    def _snapshot(self, program: Program) -> Payload:
        try:
            return self.hub.packer.snapshot(program)
        except Exception as error:
            name = list(self.plan.actors.values())[program.place]
            raise GraphError(f"a constant bound on {name} cannot be pickled: {summarize(error)}") from error

    @property
    def loss(self) -> str | None:
        """Why no request will ever run again."""
        return next((replicas[0].loss for replicas in self._replicas if all(each.loss for each in replicas)), None)

    def new_request(self) -> GraphRequest:
        return GraphRequest(self)

    async def open(self) -> None:
        self.current = await self._install()
        for replicas in self._replicas:
            for replica in replicas:
                replica.watchers.add(self._on_change)
        self._on_change()

    async def close(self) -> None:
        for replicas in self._replicas:
            for replica in replicas:
                replica.watchers.discard(self._on_change)
        self.reruns.narrow()
        for sequence in list(self._pins):
            self.drop_states(sequence)
        for installation in list(self.installations):
            installation.uninstall()
        if self._renewal is not None:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])

    def route_for(self, sequence: int | None) -> Route:
        """Raises if the sequence has lost its states."""
        if sequence in self._pins:
            route = self._pins[sequence]
            if death := route.death():
                raise ActorDiedError(f"the sequence's states are lost, because {death}")
            return route
        route = self.current.only_route or self.current.least_busy_route()
        if sequence is not None:
            self._pins[sequence] = route
            route.installation.sequences += 1
            route.add_load(1)
        return route

    def drop_states(self, sequence: int) -> None:
        if route := self._pins.pop(sequence, None):
            for place in self.stateful:
                route.links[place].send(frames.DROP, route.installation.number, 0, sequence)
            route.add_load(-1)
            route.installation.sequences -= 1
            route.installation.uninstall_if_unused()

    def add_figures(self, figures: Mapping[str, Any]) -> None:
        for call, added in figures["calls"].items():
            self.figures[call] = [old + new for old, new in zip(self.figures[call], added, strict=True)]
        for edge, size in figures["bytes"].items():
            self.edge_bytes[edge] += size

    async def _install(self) -> Installation:
        up = [[replica for replica in replicas if replica.leader] for replicas in self._replicas]
        for replicas, live in zip(self._replicas, up, strict=True):
            if not live:
                raise ActorDiedError(replicas[0].loss or f"the actor {replicas[0].name} died")
        installation = Installation(self, up)
        self.installations.add(installation)
        try:
            await installation.install()
        except BaseException:
            installation.uninstall()
            raise
        return installation

    def on_broken(self, installation: Installation, cause: str) -> None:
        def give_up(_: object) -> None:
            for request in list(installation.requests.values()):
                request.fail(CollectiveError(cause))

        if installation.breakage is None:
            installation.disband(cause)
            # The cause may be a death, which allows a retry. A GPU process can close its sockets long before it ends.
            assert installation.tensors.closing is not None
            installation.tensors.closing.add_done_callback(give_up)
            self._on_change()

    def _on_change(self) -> None:
        for installation in self.installations:
            if death := installation.tensors.death:
                installation.disband(death)
        # First, so that nothing starts in the room that the failures below leave.
        if not self.current.usable:
            self._admission.pause()
        self._update_outage()
        for installation in list(self.installations):
            installation.on_deaths()
        if self._renewal is None and self._is_outdated():
            self._renewal = asyncio.create_task(self._renew())

    def _update_outage(self) -> None:
        down = (replicas[0].outage for replicas in self._replicas if all(each.outage for each in replicas))
        self.outage = None if self.current.usable else next(down, self._install_outage)
        if self.outage is not None:
            self._admission.end_all(lambda: ActorDiedError(self.outage))
            self._admission.unpause()
        elif not self.current.usable:
            self._admission.pause()

    def _is_outdated(self) -> bool:
        """Whether a new installation is possible, and would have more to offer."""
        up = [{replica.leader for replica in replicas} - {None} for replicas in self._replicas]
        has_all = all(live.issubset(members) for live, members in zip(up, self.current.members, strict=True))
        return all(up) and not (has_all and self.current.usable)

    async def _renew(self) -> None:
        try:
            while self._is_outdated():
                await self._replace_current()
        finally:
            self._renewal = None

    async def _replace_current(self) -> None:
        """If this fails, the replicas of the current installation go on serving."""
        leaders = self._leaders()
        try:
            newer = await self._install()
        except Exception as error:
            await asyncio.sleep(DEATH_SECONDS)
            if isinstance(error, UnreachableError) or self._leaders() == leaders:  # Else a death explains it.
                await self._on_failed_install(error)
            return
        self._failed_installs, self._install_outage = 0, None
        older, self.current = self.current, newer
        older.retired = True
        older.uninstall_if_unused()
        self._update_outage()
        if newer.usable:
            self.reruns.resume()
            self._admission.unpause()

    async def _on_failed_install(self, error: Exception) -> None:
        self._failed_installs += 1
        cause = f"the graph could not be installed again: {summarize(error)}"
        logger.error("%s; the next try is in %g s", cause, pause := backoff.pause_after(self._failed_installs))
        if self._failed_installs >= backoff.TRIES_BEFORE_OUTAGE:
            self._install_outage = cause
            self._update_outage()
        await asyncio.sleep(pause)
        if isinstance(error, UnreachableError):
            error.members[0].part_from(error.members[1])

    def _leaders(self) -> list[Any]:
        return [replica.leader for replicas in self._replicas for replica in replicas]
