"""An actor's life: build its object, serve the graphs that are installed, and stop when told to."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import socket
from dataclasses import dataclass
from typing import Any

from aiodag.channels import frames, tensors
from aiodag.channels.failures import pack_failure
from aiodag.channels.hub import Hub
from aiodag.channels.link import Link
from aiodag.channels.values import Payload, unpack
from aiodag.compiler.plan import CALLER
from aiodag.graph.actors import Blueprint
from aiodag.worker.graphs import InstalledGraph
from aiodag.worker.scheduler import Scheduler

logger = logging.getLogger("aiodag")

_FIGURES_SECONDS = 0.2
_CLEAN_UP_SECONDS = 2.0
"""How long cancelled coroutines may take to end when the actor stops."""


@dataclass(frozen=True)
class Setup:
    """The payload of BUILD."""

    name: str
    blueprint: bytes | None
    """Pickled, or None for a worker that was handed it directly."""


class Worker:
    def __init__(
        self, sock: socket.socket, *, poll_window: float, has_gpu: bool, blueprint: Blueprint | None = None
    ) -> None:
        """Make it on the loop that it will serve on. `sock` leads to the caller."""
        tensors.has_gpu.set(has_gpu)
        self._hub = Hub(self, poll_window)
        self._caller = self._hub.connect(sock)
        self._blueprint = blueprint
        self._peers: dict[int, Link] = {}
        self._graphs: dict[int, InstalledGraph] = {}
        self._scheduler = Scheduler(self._hub)
        self._instance: Any = None
        self._build: asyncio.Future[tuple[int, Setup]] = self._hub.loop.create_future()
        self._stopping = asyncio.Event()
        self._entering: asyncio.Task[Any] | None = None
        self._figures_timer: asyncio.TimerHandle | None = None

    async def serve(self) -> None:
        self._entering = asyncio.current_task()
        try:
            async with contextlib.AsyncExitStack() as stack:
                if await self._enter(stack):
                    await self._stopping.wait()
                    await self._end_calls()
        except Exception:
            logger.exception("%s failed while it stopped", type(self._instance).__name__)
        finally:
            self._caller.finish(_CLEAN_UP_SECONDS)
            self._hub.close()

    async def _enter(self, stack: contextlib.AsyncExitStack) -> bool:
        question, name = 0, "the actor"
        try:
            question, setup = await self._build
            name = setup.name
            blueprint = self._blueprint or pickle.loads(setup.blueprint or b"")
            self._instance = blueprint.cls(*blueprint.args, **blueprint.kwargs)
            if isinstance(self._instance, contextlib.AbstractAsyncContextManager):
                await stack.enter_async_context(self._instance)
        except BaseException as error:
            self._caller.send(frames.REPLY, 0, question, 0, pack_failure(error, f"the start of {name}"))
            return False
        finally:
            self._entering = None
        self._scheduler.adopt_context()
        self._caller.send(frames.REPLY, 0, question, 0, os.getpid())
        return True

    async def _end_calls(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].uninstall()
        # A task that ends may start another, to close a state.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_SECONDS):
                while self._scheduler.tasks:
                    await asyncio.wait(self._scheduler.tasks)

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        if kind < frames.BUILD or kind == frames.DROP:
            if installed := self._graphs.get(graph):
                installed.on_frame(link, kind, request, edge, payload)
                if self._figures_timer is None:
                    self._send_figures_later()
        elif kind == frames.BUILD:
            self._build.set_result((request, unpack(payload)))
        elif kind == frames.CONNECT:
            self._peers[edge] = self._hub.connect(socket.socket(fileno=link.take_descriptor()))
        elif kind == frames.INSTALL:
            link.send(frames.REPLY, 0, request, 0, self._install(graph, payload))
        elif kind == frames.UNINSTALL:
            if installed := self._graphs.pop(graph, None):
                installed.uninstall()
        elif kind == frames.STOP:
            link.send(frames.REPLY, 0, request)
            link.flush()
            self._stop()

    def _install(self, number: int, payload: Payload) -> bytes | None:
        try:
            program, peers = unpack(payload)
            links = {CALLER: self._caller} | {place: self._peers[peer] for place, peer in peers.items()}
            self._graphs[number] = InstalledGraph(number, program, self._instance, links, self._scheduler)
        except Exception as error:
            return pack_failure(error, f"{type(self._instance).__name__}, while it loaded the graph")
        return None

    def on_lost(self, link: Link, error: Exception | None) -> None:
        if error is not None:
            logger.error("an actor stops, because one of its links failed", exc_info=error)
        if link is self._caller or error is not None:
            self._hub.disconnect(self._caller)
            self._stop()
        self._peers = {number: peer for number, peer in self._peers.items() if peer is not link}
        for graph in self._graphs.values():
            graph.on_lost(link)

    def _stop(self) -> None:
        self._stopping.set()
        if self._entering is not None:
            self._entering.cancel()

    def work(self) -> bool:
        scheduler = self._scheduler
        if scheduler.ready:
            scheduler.run_ready()
        return bool(scheduler.ready)

    def _send_figures_later(self) -> None:
        self._figures_timer = self._hub.loop.call_later(_FIGURES_SECONDS, self._send_figures)

    def _send_figures(self) -> None:
        self._figures_timer = None
        for number, graph in self._graphs.items():
            figures = {step.call.number: (step.calls, step.errors, step.seconds) for step in graph.steps}
            self._caller.send(frames.FIGURES, number, 0, 0, figures)
        if any(graph.runs for graph in self._graphs.values()):
            self._send_figures_later()
