"""Answers a client's Ping, which asks whether the worker has more requests than it needs to stay busy."""

from __future__ import annotations

from typing import Any, Final

from aiodag.clock import perf_counter
from aiodag.protocol.messages import Ping, Pong
from aiodag.transport.link import Link
from aiodag.worker.engine.batcher import BatchOp
from aiodag.worker.engine.graphs import LoadedGraph
from aiodag.worker.engine.table import WAITING, Step

_SHORT_SECONDS: Final = 0.1
"""A queue of this length is worth having. It keeps the actor busy while another stage has a slow call."""
_ARRIVAL_SECONDS: Final = 0.01
"""The client's latest request may still be at an earlier actor. An empty queue says little until it has come."""
_LOOK_SECONDS: Final = 0.001


class QueueMarker(Step):
    """It waits in the queue like a call, and so measures that wait without guessing how long calls take."""

    def __init__(self, graph: LoadedGraph, link: Link, ping: Ping) -> None:
        super().__init__(graph.program.calls[0], graph.program)
        self.is_quick = True
        self._graph = graph
        self._link = link
        self._ping = ping
        self._ahead = -1
        """This many calls were ready when it joined their queue."""
        self._prioritized_calls = -1
        """If it has joined the prioritized queue, this is the scheduler's count at that time."""
        self._since = perf_counter()
        self._enter()

    def _enter(self) -> None:
        # It joins the ready calls only after this turn's reading, which may bring more.
        self._graph.scheduler.queues.immediate.append((self, None))
        self._graph.scheduler.reactor.wake()

    def _has_arrived(self) -> bool:
        table, attempt = self._graph.table, self._ping.latest
        if (run := table.requests.get(attempt)) is None:
            return not attempt or attempt in table.forgotten
        return run.cursor > 0 or run.turn is not WAITING

    def run(self, run: Any) -> None:
        scheduler, now = self._graph.scheduler, perf_counter()
        if self._ahead >= 0:
            waited = now - self._since
            if self._prioritized_calls >= 0:  # It has overtaken most of each group.
                waited *= self._ahead / max(scheduler.prioritized_calls - self._prioritized_calls - 1, 1)
            self._answer(round(self._ahead * (1 - _SHORT_SECONDS / max(waited, _SHORT_SECONDS))))
        elif now - self._since < _ARRIVAL_SECONDS and not self._has_arrived():
            scheduler.reactor.loop.call_later(_LOOK_SECONDS, self._enter)
        else:
            prioritized = scheduler.queues.prioritized
            self._ahead, self._since = len(scheduler.queues.ready) + prioritized.size, now
            self._prioritized_calls = scheduler.prioritized_calls if prioritized.size else -1
            scheduler.queues.add(self, None, prioritized.worst if prioritized.size else 0, group=0, first=False)

    def _answer(self, backlog: int) -> None:
        for batcher in {op.batcher for op in self._graph.ops if isinstance(op, BatchOp)}:
            backlog += batcher.surplus
        self._link.tell(Pong(self._ping.deployment, backlog, self._graph.has_skipped))
