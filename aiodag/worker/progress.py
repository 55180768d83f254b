"""Tells the caller how far requests have got on this actor.

A thread with a link of its own answers, because the question matters most while a `def` blocks the loop. It only
reads, and copies each collection in one step, which the GIL makes safe.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

from aiodag.channels import frames
from aiodag.channels.link import Link, packet, read_frames
from aiodag.channels.sockets import keep_private
from aiodag.graph.functions import Kind
from aiodag.worker.runs import Run
from aiodag.worker.steps import Step

if TYPE_CHECKING:
    from aiodag.worker.graphs import InstalledGraph
    from aiodag.worker.scheduler import Scheduler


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
        self, sock: socket.socket, graphs: Mapping[int, InstalledGraph], peers: dict[int, Link], scheduler: Scheduler
    ) -> None:
        sock.setblocking(True)
        self._socket = keep_private(sock)
        self._graphs = graphs
        self._peers = peers
        self._scheduler = scheduler
        self._thread = threading.Thread(target=self._serve, name="aiodag reporter", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        for _, number, _, member, payload in read_frames(self._socket):
            progress = self._progress(self._graphs.get(number), pickle.loads(payload))
            news: list[frames.Frame] = [(frames.PROGRESS, number, 0, member, pickle.dumps(progress))]
            news += [(frames.FIGURES, 0, 0, 0, self._scheduler.timesheet.busy_until_now())]
            news += [(frames.SEVERED, 0, 0, peer, None) for peer, link in self._peers.copy().items() if link.is_cut]
            with contextlib.suppress(OSError):
                self._socket.sendall(packet(news))

    def _progress(self, graph: InstalledGraph | None, asked: set[int]) -> Progress:
        if graph is None:
            return Progress({}, {}, set(), None)
        open_calls: dict[tuple[int, int], float | str] = {}
        blocker = None
        for run, step, state in self._open_calls():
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

    def _open_calls(self) -> Iterator[tuple[Run, Step, float | str]]:
        for task in self._scheduler.calls.copy():
            yield task.describe()
        for batch, since in self._scheduler.batches.copy().values():
            yield from ((entry.run, entry.step, since) for entry in batch)
        if calling := self._scheduler.calling:
            yield calling

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()
