"""Tells the caller how far requests have got on this actor.

A thread with a link of its own answers, because the question matters most while a `def` blocks the loop. It only
reads, and copies each collection in one step, which the GIL makes safe.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

from aiodag.channels import frames
from aiodag.channels.link import packet, read_frames
from aiodag.channels.sockets import keep_private
from aiodag.graph.functions import Kind
from aiodag.worker.prometheus import collect_metrics

if TYPE_CHECKING:
    from aiodag.worker.graphs import InstalledGraph
    from aiodag.worker.scheduler import Scheduler

_COLLECT_SECONDS = 2.0


@dataclass(frozen=True)
class Progress:
    """Of one graph's requests, by their numbers."""

    started: dict[int, int]
    """How many of this actor's calls have had their turn."""
    open_calls: dict[tuple[int, int], float | str]
    """By request and call: for how many seconds its method has run, or what else it waits for."""
    held: set[int]
    """Those whose next call waits until its readers have taken earlier results."""
    blocker: str | None
    """The `def` that keeps everything else on this actor waiting."""


class Reporter:
    def __init__(
        self,
        sock: socket.socket,
        graphs: Mapping[int, InstalledGraph],
        scheduler: Scheduler,
        tell_courier: Callable[[int, int, int], None],
    ) -> None:
        """The orders that interrupt the courier come this way too. `tell_courier` takes a kind, graph and question."""
        self._tell_courier = tell_courier
        sock.setblocking(True)
        self._socket = keep_private(sock)
        self._graphs = graphs
        self._lock = threading.Lock()
        self._collecting = threading.Lock()
        self._scheduler = scheduler
        self._thread = threading.Thread(target=self._serve, name="aiodag reporter", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        for kind, number, question, member, payload in read_frames(self._socket):
            if kind in (frames.HALT, frames.DISBAND):
                self._tell_courier(kind, number, question)
                continue
            if kind == frames.METRICS:
                # A collector is the user's code, which must not hold up the answers that `call_timeout` relies on.
                threading.Thread(target=self._tell_metrics, args=(question,), daemon=True).start()
                continue
            progress = self._progress(self._graphs.get(number), pickle.loads(payload))
            busy = self._scheduler.timesheet.busy_until_now()
            self.tell([(frames.PROGRESS, number, 0, member, pickle.dumps(progress)), (frames.FIGURES, 0, 0, 0, busy)])

    def _tell_metrics(self, question: int) -> None:
        # With a time limit, or a collector that is stuck would gain a thread with each scrape.
        if self._collecting.acquire(timeout=_COLLECT_SECONDS):
            try:
                self.tell([(frames.REPLY, 0, question, 0, pickle.dumps(collect_metrics()))])
            finally:
                self._collecting.release()

    def tell(self, news: list[frames.Frame]) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(packet(news))

    def _progress(self, graph: InstalledGraph | None, asked: set[int]) -> Progress:
        if graph is None:
            return Progress({}, {}, set(), None)
        open_calls: dict[tuple[int, int], float | str] = {}
        blocker = None
        for run, step, state in self._scheduler.open_calls():
            if not isinstance(state, str):
                state = perf_counter() - state
                if step.call.kind in (Kind.DEF, Kind.GENERATOR):
                    blocker = step.call.name
            if run.graph is graph:
                open_calls[run.request, step.call.number] = state
        started = {request: run.cursor for request, run in graph.runs.copy().items()}
        started |= dict.fromkeys(asked.intersection(graph.forgotten.copy()), len(graph.steps))
        held = {run.request for step in graph.steps for run in step.held.copy()}
        return Progress(started, open_calls, held, blocker)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()
