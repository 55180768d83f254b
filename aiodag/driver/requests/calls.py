"""`dag.call` sends one request to each replica, to a program that has only that one call.

So a call is cancelled, traced, batched and timed like any other, and needs no second way through a worker.
"""

from __future__ import annotations

import asyncio
from typing import Any

from aiodag.compiler.planner import plan_one_call
from aiodag.concurrency import all_or_none
from aiodag.controller.deployment import Deployment
from aiodag.controller.pool import ActorPool
from aiodag.controller.replicas import Directory, Replica
from aiodag.driver.requests.graph_client import GraphClient
from aiodag.driver.requests.phases import SequenceState
from aiodag.errors import ActorDiedError, ClosedError
from aiodag.graph.actors import Method


class RemoteCalls:
    def __init__(self, pool: ActorPool, directory: Directory, call_timeout: float | None) -> None:
        self.clients: dict[tuple[Any, ...], GraphClient] = {}
        """There is one for each method and form of arguments that has been used."""
        self._running: set[asyncio.Task[Any]] = set()
        self._pool = pool
        self._directory = directory
        self._call_timeout = call_timeout

    async def call(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        name, replicas = self._directory[method.actor]
        if (client := self.clients.get(form := (method.actor, method.name, len(args), *kwargs))) is None:
            plan = plan_one_call(method, len(args), list(kwargs), name)
            deployment = Deployment(plan, self._pool, self._directory, self._call_timeout, is_call=True)
            client = self.clients[form] = GraphClient(deployment)
            deployment.open_later()
        values = client.deployment.plan.inputs.match(args, kwargs)
        calls = [asyncio.create_task(_call_replica(client, replica, values)) for replica in replicas]
        self._running.update(calls)
        try:
            return await all_or_none(calls)
        finally:
            self._running.difference_update(calls)

    async def drain(self) -> None:
        """Waits for the calls that have been made, even if they are still waiting for a replica."""
        if self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self.clients.values()))


async def _call_replica(client: GraphClient, replica: Replica, values: Any) -> Any:
    try:
        worker = await client.deployment.worker_of(replica)
    except ActorDiedError:
        if client.table.is_closed:
            raise ClosedError("the graph is closed") from None
        raise
    # A sequence keeps its request on one replica, and is never retried.
    future = client.submit(client.new_request(), values, sequence := SequenceState(0, [worker.id]))
    client.table.end_sequence(sequence)
    client.perform()
    return await future
