"""Barriers, as an actor sees them. The caller counts the arrivals and keeps the time."""

from __future__ import annotations

import asyncio
import itertools
import pickle
from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames
from aiodag.channels.link import Link
from aiodag.errors import CollectiveError
from aiodag.graph.actors import Actor, ActorReference
from aiodag.worker.loops import run_on

if TYPE_CHECKING:
    from aiodag.worker.tasks import CallTask

current_call: ContextVar[CallTask | None] = ContextVar("aiodag_call", default=None)
"""Set in the task of each call."""


async def barrier(names: Iterable[Any], timeout: float | None = None) -> None:
    """In an async method: wait until each of these actors, this one among them, has called it with the same set.

    They are names or declared actors. Calls pair up in order within one request, and those made under `dag.call`
    pair among themselves. A call that is cancelled withdraws. So does one that times out, with a CollectiveError.
    """
    if (task := current_call.get()) is None:
        raise CollectiveError("aiodag.barrier works only in an async method that a graph or dag.call has called")
    if task.loop is not asyncio.get_running_loop():
        await run_on(task.loop, lambda: barrier(names, timeout))
        return
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise CollectiveError(f"a barrier's timeout must be a number of seconds, or None; not {timeout!r}")
    listed: list[Any] = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [None]
    if not all(isinstance(each, str | Actor | ActorReference) for each in listed):
        raise CollectiveError(f"a barrier takes a list of actors or of their names, not {names!r}")
    keys = [each if isinstance(each, str) else (each._origin, repr(each)) for each in listed]
    seconds = None if timeout is None else float(min(timeout, 1e9))
    with task.waiting_for(f"the barrier of {', '.join(map(str, listed))}"):
        await task.run.graph.arrivals.wait(task.run.request, keys, seconds)


class Arrivals:
    """One graph's calls that wait at barriers on this actor."""

    def __init__(self, graph: int, caller: Link) -> None:
        self._graph = graph
        self._caller = caller
        self._tickets = itertools.count()
        self._waiting: dict[int, asyncio.Future[bool | str]] = {}
        self._closed = False

    async def wait(
        self, request: int, where: int | list[Any], timeout: float | None = None, skips: bool = False
    ) -> bool:
        """`where` is a list of actors, or the number of a call in a round. False if a rank of that round `skips`."""
        if self._closed:
            raise CollectiveError("the barrier's graph is closed")
        ticket = next(self._tickets)
        answer: asyncio.Future[bool | str] = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = answer
        self._caller.send(frames.ARRIVE, self._graph, request, ticket, pickle.dumps((where, timeout, skips)))
        self._caller.flush()
        try:
            outcome = await answer
        finally:
            if self._waiting.pop(ticket, None):
                self._caller.send(frames.WITHDRAW, self._graph, request, ticket)
                self._caller.flush()
        if isinstance(outcome, str):
            raise CollectiveError(outcome)
        return outcome

    def on_answer(self, ticket: int, outcome: bool | str) -> None:
        if (answer := self._waiting.pop(ticket, None)) and not answer.done():
            answer.set_result(outcome)

    def close(self) -> None:
        self._closed = True
        for ticket in list(self._waiting):
            self.on_answer(ticket, "the barrier's graph is closed")
