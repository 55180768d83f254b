"""`dag.call` sends one request to each replica, to a program that has only that one call.

So a call is cancelled, traced, batched and timed like any other, and needs no second way through a worker.
"""

from __future__ import annotations

import asyncio
from typing import Any

from aiodag.compiler.planner import plan_one_call
from aiodag.concurrency import all_or_none
from aiodag.controller.deployment import Deployment, Offer
from aiodag.controller.replica_sets import ReplicaSet
from aiodag.controller.replicas import Replica
from aiodag.driver.requests.endpoint import LOCAL
from aiodag.driver.requests.graph_client import GraphClient
from aiodag.driver.requests.phases import SequenceState
from aiodag.errors import ActorDiedError, ClosedError
from aiodag.graph.actors import Method


class RemoteCalls:
    def __init__(self, offer: Offer) -> None:
        self.clients: dict[tuple[Any, ...], GraphClient] = {}
        """There is one for each method and form of arguments that has been used."""
        self._running: set[asyncio.Task[Any]] = set()
        self._offer = offer

    async def call(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        name, running = self._offer.directory[method.actor]
        if (client := self.clients.get(form := (method.actor, method.name, len(args), *kwargs))) is None:
            deployment = Deployment(plan_one_call(method, len(args), list(kwargs), name), self._offer, None, None)
            client = self.clients[form] = GraphClient(deployment, LOCAL)
            deployment.open_later()
        calls = [asyncio.create_task(_call_replica(client, running, each, args, kwargs)) for each in running.replicas]
        self._running.update(calls)
        try:
            return [result for results in await all_or_none(calls) for result in results]
        finally:
            self._running.difference_update(calls)

    async def drain(self) -> None:
        """Waits for the calls that have been made, even if they are still waiting for a replica."""
        if self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self.clients.values()))


async def _call_replica(
    client: GraphClient, running: ReplicaSet, replica: Replica, args: Any, kwargs: Any
) -> list[Any]:
    """Gives no result if the replica is removed before it is ready."""
    try:
        worker = await client.deployment.worker_of(replica)
    except ActorDiedError:
        if client.table.is_closed:
            raise ClosedError("the graph is closed") from None
        if replica not in running.replicas:
            return []
        raise
    # A sequence keeps its request on one replica, and is never retried.
    future = client.submit(client.new_request(), args, kwargs, sequence := SequenceState(0, [worker.id]))
    client.table.end_sequence(sequence)
    client.perform()
    return [await future]
