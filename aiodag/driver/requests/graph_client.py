"""A graph's client takes the controller's notices, and tells the controller what it needs to know of the requests."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import Any, Final

from aiodag.clock import perf_counter
from aiodag.compiler.plan import GraphPlan
from aiodag.compiler.program import CLIENT, INPUT
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.endpoint import Endpoint, key_of
from aiodag.driver.requests.graph_requests import GraphContext, GraphRequest
from aiodag.driver.requests.phases import FAILING, LOST, SequenceState
from aiodag.driver.requests.request import Request
from aiodag.driver.requests.routing import Router
from aiodag.driver.requests.table import ClientTable
from aiodag.driver.requests.windows import REST_SECONDS
from aiodag.errors import CollectiveError
from aiodag.observability.waiting import SlowRequest
from aiodag.protocol import messages

_VACATE_CHECK_SECONDS: Final = 0.01


def count_endings(plan: GraphPlan) -> int:
    """Gives how many events tell that a request has succeeded: its results, DONE from workers, and its own calls."""
    results = sum(edge.receiver == CLIENT and edge.source != INPUT for edge in plan.edges)
    own_calls = sum(call.place == CLIENT for call in plan.calls)
    return max(results + own_calls + sum(program.reports for program in plan.programs), 1)


class GraphClient(BaseClient):
    def __init__(
        self, deployment: Any, endpoint: Endpoint, on_submit: Callable[[Request], None] | None = None, **limits: Any
    ) -> None:
        """`deployment` is a Deployment, or a RemoteDeployment if the controller is in another process."""
        plan: GraphPlan = deployment.plan
        router = Router(deployment.number, endpoint.id, endpoint.loads, [each.least_window for each in plan.programs])
        router.autoscaled = [each.place for each in plan.programs if each.is_autoscaled]
        router.windows.is_fixed = any(each.has_fixed_window for each in plan.programs)
        ids, endings = endpoint.request_ids, count_endings(plan)
        table = ClientTable[GraphRequest](
            router, ids, perf_counter, endings=endings, has_spread_calls=bool(plan.spread), **limits
        )
        super().__init__(table, plan, on_submit)
        self.deployment = deployment
        self._endpoint = endpoint
        self._is_asleep = False
        """An actor has been scaled to zero, and the controller has not been told of a request yet."""
        self._rest_timer: asyncio.TimerHandle | None = None
        deployment.attach(self)
        self.context = endpoint.graphs[key_of(deployment.number)] = GraphContext(self, deployment)
        self.new_request = functools.partial(GraphRequest, self.context)

    async def close(self) -> None:
        self.abort(cancel=False)
        del self._endpoint.graphs[key_of(self.deployment.number)]
        if self._rest_timer is not None:
            self._rest_timer.cancel()
        await self.deployment.close()
        await self.wait_for_tasks()

    @property
    def requests(self) -> int:
        return len(self.table.admitted) + self.table.queued

    @property
    def sent_bytes(self) -> Mapping[int, int]:
        return self.context.sent_bytes

    @property
    def held_back(self) -> dict[int, tuple[float, int]]:
        table = self.table
        seconds, full = {table.router.full_place: 0.0} | table.pending_seconds, table.router.full_place
        return {place: (each, table.pending.size if place == full else 0) for place, each in seconds.items()}

    def drop_states(self, sequence: SequenceState) -> None:
        for program, worker in zip(self.deployment.plan.programs, sequence.workers or (), strict=True):
            if program.sequence_slot is not None and (link := self.context.links.get(worker)):
                link.tell(messages.DropStates(self.deployment.number, sequence.number))
                self.context.watchdog.wake()

    def attend_to_routing(self) -> None:
        table, windows = self.table, self.table.router.windows
        while windows.due:
            worker = windows.due.pop()
            self.context.links[worker].tell(messages.Ping(self.deployment.number, table.latest_on(worker)))
        windows.is_active = False
        if self._rest_timer is None and windows.needs_timer and not self._is_aborted:
            self._rest_timer = self.loop.call_later(REST_SECONDS, self._end_rest, context=Context())
        if self._is_asleep and (table.pending.size or table.retry_queue.waiting):
            self._is_asleep = False
            self.context.watchdog.wake()
            self.deployment.wake_actors()

    def _end_rest(self) -> None:
        self._rest_timer = None
        self.table.end_rest()
        self.perform()

    def on_notice(self, notice: messages.Notice) -> None:
        if isinstance(notice, messages.Membership):
            self._on_membership(notice)
        elif isinstance(notice, messages.GroupsAborted):
            self.table.fail_broken(notice.cause)
        elif isinstance(notice, messages.FailAttempt) and (request := self.table.attempts.get(notice.attempt)):
            self.table.fail(request, CollectiveError(notice.cause))
        self.perform()

    def _on_membership(self, membership: messages.Membership) -> None:
        links = self.context.links
        for worker in [worker for each in membership.workers for worker in each if worker not in links]:
            links[worker] = self.deployment.link_to(worker)
        self._is_asleep = bool(membership.asleep)
        self.table.on_membership(
            membership.workers, membership.epoch, membership.deaths, membership.outage, membership.asleep
        )
        self.perform()
        for worker in membership.deaths:
            links.pop(worker, None)

    def watch(self, attempt: int) -> bool:
        if (request := self.table.attempts.get(attempt)) is None or request.phase > FAILING:
            return False
        request.is_watched = True
        return True

    async def vacate(self, worker: int) -> None:
        # It polls, because a look at every request after each event would slow all of them.
        while worker in self.context.links and self.table.uses(worker):
            await asyncio.sleep(_VACATE_CHECK_SECONDS)

    def requests_before(self, time: float) -> list[SlowRequest]:
        return [
            SlowRequest(attempt, each.name, each.since, each.route.peers[:-1], each.phase >= LOST, each.items)
            for attempt, each in self.table.attempts.items()
            if each.since < time
        ]
