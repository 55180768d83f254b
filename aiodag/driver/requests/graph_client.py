"""A graph's client takes the controller's memberships, and the frames that workers send back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from aiodag.clock import perf_counter
from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import CLIENT, INPUT, OpKind
from aiodag.controller.connections import CLIENT_ID
from aiodag.controller.deployment import Deployment
from aiodag.controller.workers import WorkerHandle
from aiodag.driver.requests.client import BaseClient, request_ids
from aiodag.driver.requests.graph_requests import FRAME_HANDLERS, GraphContext, GraphRequest
from aiodag.driver.requests.phases import FAILING, LOST, RUNNING, SequenceState
from aiodag.driver.requests.request import Request
from aiodag.driver.requests.routing import WINDOW, Router
from aiodag.driver.requests.table import ClientTable
from aiodag.observability.waiting import SlowRequest, Waiting
from aiodag.protocol import frames
from aiodag.protocol.messages import DropStates
from aiodag.transport.link import Link

_clients: Final[dict[bytes, GraphClient]] = {}
"""The open clients are kept by the first bytes of their routes."""
_loads: dict[int, int] = {}
"""It counts how many requests and sequences each replica has, of all graphs."""


def on_frame(link: Link, kind: int, route: bytes, attempt: int, edge: int, amount: int, payload: Any) -> None:
    """Handles a frame from a worker. One about an attempt that has ended is dropped."""
    if (client := _clients.get(route[:4])) is None:
        return
    request: GraphRequest | None = client.table.attempts.get(attempt)
    if request is not None:
        if kind == frames.VALUE and request.phase is RUNNING:
            request.on_value(edge, amount, payload)
        elif kind == frames.RELEASED:
            client.table.on_released(request, link.peer)
        elif request.phase <= FAILING:
            FRAME_HANDLERS[kind](request, edge, amount, payload)
        if client.table.actions:
            client.perform()


def count_endings(plan: GraphPlan) -> int:
    """Gives how many frames tell that a request has succeeded: its results, and DONE from the other workers."""
    results = sum(edge.receiver == CLIENT and edge.source != INPUT for edge in plan.edges)
    return max(results + sum(program.reports for program in plan.programs), 1)


def _window(plan: GraphPlan) -> int | None:
    """A request fills a window from its start to its end, so only a graph of one actor's plain `def`s has one.

    In any other, a full window would hold back calls that could overlap, or requests that skip the slow stage.
    """
    is_serial = len(plan.programs) == 1 and all(call.op is OpKind.DEF for call in plan.calls)
    return WINDOW if is_serial and not plan.programs[0].ordered else None


class GraphClient(BaseClient):
    def __init__(
        self, deployment: Deployment, on_submit: Callable[[Request], None] | None = None, **limits: Any
    ) -> None:
        plan = deployment.plan
        replicated = [place for place, actor in enumerate(plan.actors) if actor._options.replicas > 1]
        router = Router(deployment.number, CLIENT_ID, replicated, _loads, _window(plan))
        table = ClientTable[GraphRequest](router, request_ids, perf_counter, endings=count_endings(plan), **limits)
        super().__init__(table, on_submit)
        self.deployment = deployment
        deployment.attach(self)
        self.context = GraphContext(self, deployment)
        self.new_request = functools.partial(GraphRequest, self.context)
        self._key = frames.route_through(deployment.number, 0, ()).key[:4]
        _clients[self._key] = self

    async def close(self) -> None:
        self.abort(cancel=False)
        del _clients[self._key]
        await self.deployment.close()

    def drop_states(self, sequence: SequenceState) -> None:
        for program, worker in zip(self.deployment.plan.programs, sequence.workers or (), strict=True):
            if program.sequence_slot is not None and (link := self.context.links.get(worker)):
                link.tell(DropStates(self.deployment.number, sequence.number))
                self.context.watchdog.wake()

    def waiting(self, now: float) -> list[Waiting]:
        return super().waiting(now) + self.context.watchdog.waiting(now)

    def on_membership(
        self,
        workers: Sequence[Sequence[WorkerHandle]],
        epoch: int | None,
        deaths: Mapping[int, str],
        outage: str | None,
    ) -> None:
        self.context.links |= {worker.id: worker.data for each in workers for worker in each}
        self.table.on_membership([[worker.id for worker in each] for each in workers], epoch, deaths, outage)
        self.perform()
        for worker in deaths:
            self.context.links.pop(worker, None)

    def on_groups_aborted(self, cause: str) -> None:
        self.table.fail_broken(cause)
        self.perform()

    def is_running(self, attempt: int) -> bool:
        return (request := self.table.attempts.get(attempt)) is not None and request.phase <= FAILING

    def fail_attempt(self, attempt: int, error: Exception) -> None:
        self.fail(self.table.attempts[attempt], error)

    def requests_before(self, time: float) -> list[SlowRequest]:
        return [
            SlowRequest(attempt, each.name, each.since, each.route.peers[:-1], each.phase >= LOST, each.items)
            for attempt, each in self.table.attempts.items()
            if each.since < time
        ]
