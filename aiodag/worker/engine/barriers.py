"""Barriers, as an actor sees them. The controller's coordinator counts the arrivals and keeps the time."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable
from typing import Any

from aiodag.concurrency import run_on
from aiodag.errors import CollectiveError
from aiodag.graph.actors import Actor, ActorReference
from aiodag.graph.skipping import SKIP
from aiodag.protocol.messages import Arrive, Verdict, Withdraw
from aiodag.worker.engine.coroutine_ops import current_call
from aiodag.worker.engine.ops import Op
from aiodag.worker.engine.runs import Run

_tickets = itertools.count()
_waiting: dict[int, asyncio.Future[Verdict]] = {}


async def barrier(names: Iterable[Any], timeout: float | None = None) -> None:
    """Waits, inside an async method, until each of these actors has called it with the same set.

    Calls pair up in order within one request. Calls that are made under `Dag.call` pair up among themselves. A call
    that is cancelled or times out withdraws.

    Args:
        names: These are the actors' names, or the declared actors. The calling actor must be among them. A declared
            actor may reach the method as a constant, as an argument or as a module's global.
        timeout: It waits for at most this many seconds.

    Raises:
        CollectiveError: The time ran out. The message says who came, who did not, and where else they waited. It is
            raised at once for an unknown actor, an actor with replicas, or a set without the calling actor.
    """
    if (current := current_call.get()) is None:
        raise CollectiveError("aiodag.barrier works only in an async method that a graph or dag.call has called")
    op, run, activity = current
    if op.reactor.loop is not asyncio.get_running_loop():
        await run_on(op.reactor.loop, lambda: barrier(names, timeout))
        return
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise CollectiveError(f"a barrier's timeout must be a number of seconds, or None; not {timeout!r}")
    listed: list[Any] = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [None]
    if not all(isinstance(each, str | Actor | ActorReference) for each in listed):
        raise CollectiveError(f"a barrier takes a list of actors or of their names, not {names!r}")
    party = [(None, str(each)) if isinstance(each, str) else (each._origin, repr(each)) for each in listed]
    with activity.waiting_for(f"the barrier of {', '.join(map(str, listed))}"):
        await _arrive(op, run, party, None if timeout is None else float(min(timeout, 1e9)))


async def take_part(value: Any) -> Any:
    """This is the method of a call in a collective op. A barrier is the one that has no tensor."""
    current = current_call.get()
    assert current is not None
    op, run, activity = current
    collective = op.call.collective
    assert collective is not None
    with activity.waiting_for(f"the other ranks of {collective.operation}"):
        if collective.operation != "barrier":
            return await run.communicator.take_part(op.call, run.id, value)
        return SKIP if (await _arrive(op, run, op.call.number, None, value is SKIP)).is_skipped else value


async def _arrive(op: Op, run: Run, where: Any, timeout: float | None, is_skipped: bool = False) -> Verdict:
    control, deployment, ticket = op.scheduler.control, run.route.deployment, next(_tickets)
    control.tell(Arrive(deployment, run.id, ticket, where, timeout, is_skipped))
    answer = _waiting[ticket] = op.reactor.loop.create_future()
    try:
        verdict: Verdict = await answer
    finally:
        if _waiting.pop(ticket, None):
            control.tell(Withdraw(deployment, run.id, ticket))
    if verdict.error is not None:
        raise CollectiveError(verdict.error)
    return verdict


def on_verdict(verdict: Verdict) -> None:
    if (answer := _waiting.pop(verdict.ticket, None)) and not answer.done():
        answer.set_result(verdict)
