"""An actor's life: build its object, serve the graphs that are installed, and stop when told to."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames, tensors
from aiodag.channels.failures import pack_failure
from aiodag.channels.hub import Hub
from aiodag.channels.link import Link
from aiodag.channels.values import Payload, unpack
from aiodag.compiler.placement import Placement
from aiodag.compiler.plan import CALLER, Program
from aiodag.graph.actors import Blueprint
from aiodag.worker.figures import Slice, take_figures
from aiodag.worker.gpu_health import exit_if_context_is_dead
from aiodag.worker.graphs import InstalledGraph
from aiodag.worker.progress import Reporter
from aiodag.worker.ranks import Follower, Host, Leader
from aiodag.worker.scheduler import Scheduler
from aiodag.worker.sentry import Sentry
from aiodag.worker.states import States
from aiodag.worker.switchboard import Switchboard

if TYPE_CHECKING:
    from aiodag.tensors.courier import Courier

logger = logging.getLogger("aiodag")

_FIGURES_SECONDS = 0.2
_CLEAN_UP_SECONDS = 2.0
"""How long cancelled coroutines may take to end when the actor stops."""


@dataclass(frozen=True)
class RankSetup:
    rank: int
    size: int
    store: tuple[str, int]
    """Where rank 0 serves it."""
    address: str
    """Where the other ranks reach this one."""
    is_local: bool
    """Whether the ranks can never have a peer on another host."""
    tickets: list[int]
    """For rank 0, the store's listener and a link to each of the others. For those, the link to rank 0."""


@dataclass(frozen=True)
class Setup:
    """The payload of BUILD."""

    name: str
    blueprint: bytes | None
    """Pickled, or None for a worker that was handed it directly."""
    ranks: RankSetup | None


@contextlib.contextmanager
def _default_group(ranks: RankSetup | None, sockets: list[socket.socket]) -> Iterator[None]:
    """Around the constructor. Rank 0's first socket is taken for the store."""
    if ranks is None:
        yield
        return
    from aiodag.tensors.default_group import connect_default_group, form_default_group
    from aiodag.tensors.groups import open_store

    store, has_gpu = open_store(ranks.store, None if ranks.rank else sockets.pop(0)), tensors.has_gpu.get()
    form_default_group(store, ranks.rank, ranks.size, ranks.address, has_gpu=has_gpu, is_local=ranks.is_local)
    yield
    if has_gpu:
        connect_default_group(store, ranks.rank, ranks.size)


class Worker:
    def __init__(
        self,
        sock: socket.socket,
        *,
        poll_window: float,
        has_gpu: bool,
        owns_process: bool = False,
        blueprint: Blueprint | None = None,
        host: Host | None = None,
    ) -> None:
        """Make it on the loop that it will serve on. `sock` leads to the caller. With a `host`, it builds nothing."""
        tensors.has_gpu.set(has_gpu)
        self._hub = Hub(self, poll_window)
        self._caller = self._hub.connect(sock)
        self._owns_process = owns_process
        self._blueprint = blueprint
        self._peers: dict[int, Link] = {}
        self._graphs: dict[int, InstalledGraph] = {}
        self._scheduler = Scheduler(self._hub, self._check_gpu)
        self._host = host or Host(None)
        self._poll_window = poll_window
        self._switchboard = Switchboard()
        self._courier: Courier | None = None
        self._reporter: Reporter | None = None
        self._sentry: Sentry | None = None
        self._forming: dict[int, asyncio.Task[Any] | None] = {}
        """Graphs that wait for their process groups."""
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
            logger.exception("%s failed while it stopped", type(self._host.instance).__name__)
        finally:
            self._caller.finish(_CLEAN_UP_SECONDS)
            self._host.close()
            self._switchboard.close()
            if self._courier is not None:
                self._courier.stop()
            self._hub.close()
            if self._reporter is not None:
                self._reporter.stop()
            if self._sentry is not None:
                self._sentry.stop()

    async def _enter(self, stack: contextlib.AsyncExitStack) -> bool:
        question, name = 0, "the actor"
        try:
            question, setup = await self._build
            name = setup.name
            if self._host.instance is None:
                await self._construct(setup, stack)
        except BaseException as error:
            self._refuse(question, error, f"the start of {name}")
            return False
        finally:
            self._entering = None
        self._scheduler.adopt_context()
        self._reply(question, os.getpid())
        return True

    async def _construct(self, setup: Setup, stack: contextlib.AsyncExitStack) -> None:
        sockets = [await self._switchboard.take(ticket) for ticket in setup.ranks.tickets] if setup.ranks else []
        with _default_group(setup.ranks, sockets):
            blueprint = self._blueprint or pickle.loads(setup.blueprint or b"")
            instance = blueprint.cls(*blueprint.args, **blueprint.kwargs)
        if isinstance(instance, contextlib.AbstractAsyncContextManager):
            await stack.enter_async_context(instance)
        self._host = self._make_host(instance, setup.ranks, sockets)

    def _make_host(self, instance: object, ranks: RankSetup | None, sockets: list[socket.socket]) -> Host:
        if ranks is None:
            return Host(instance)
        states = States(self._scheduler.spawn)
        if ranks.rank == 0:
            return Leader(instance, self._caller, states, sockets)
        return Follower(instance, self._caller, states, sockets[0], ranks.rank, self._poll_window, self._check_gpu)

    async def _end_calls(self) -> None:
        for number in [*self._graphs, *self._forming]:
            self._uninstall(number)
        # A task that ends may start another, to close a state.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_SECONDS):
                while self._scheduler.tasks:
                    await asyncio.wait(self._scheduler.tasks)
                if self._courier is not None and not self._caller.closed:
                    await self._courier.wait_for_ports()

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        if kind < frames.GONE:
            if installed := self._graphs.get(graph):
                if self._figures_timer is None:
                    self._send_figures_later()
                installed.on_frame(link, kind, request, edge, payload)
        elif kind == frames.GONE:
            if peer := self._peers.get(edge):
                peer.shut_down()
        elif kind == frames.BUILD:
            self._build.set_result((request, unpack(payload)))
        elif kind == frames.WIRE:
            self._scheduler.spawn(self._wire(request, *unpack(payload)))
        elif kind == frames.SOCKET:
            self._switchboard.put(edge, socket.socket(fileno=link.take_descriptor()))
        elif kind == frames.DISCARD:
            # After the steps that have been spawned, one of which may be about to use the ticket.
            self._hub.loop.call_soon(self._switchboard.discard, edge)
        elif kind == frames.INSTALL:
            self._forming[graph] = None
            self._scheduler.spawn(self._answer_install(request, graph, payload))
        elif kind == frames.UNINSTALL:
            self._uninstall(graph)
        elif kind == frames.GPU:
            self._tell_gpu(request)
        elif kind == frames.RECORD:
            self._scheduler.timesheet.begin_recording()
        elif kind == frames.RECORDED:
            self._end_recording(request)
        elif kind == frames.STOP:
            self._reply(request, None)
            link.flush()
            self._stop()

    def _reply(self, question: int, answer: Any) -> None:
        self._caller.send(frames.REPLY, 0, question, 0, pickle.dumps(answer))

    def _refuse(self, question: int, error: BaseException, where: str) -> None:
        self._caller.send(frames.REPLY, 0, question, 1, pack_failure(error, where))
        self._check_gpu()

    def _check_gpu(self) -> None:
        if self._owns_process:
            exit_if_context_is_dead(self._caller)

    def _tell_gpu(self, question: int) -> None:
        assert self._courier is not None
        try:
            self._reply(question, self._courier.use_gpu() if tensors.has_gpu.get() else None)
        except Exception as error:
            self._refuse(question, error, f"{type(self._host.instance).__name__}, while it looked for its GPU")

    def _tell_courier(self, kind: int, graph: int, question: int) -> None:
        """On the reporter's thread."""
        assert self._courier is not None
        (self._courier.stop_port if kind == frames.HALT else self._courier.close_port)(graph, question)

    def _end_recording(self, question: int) -> None:
        still_open = [
            Slice(step.call.name, [run.name], since, perf_counter())
            for run, step, since in self._scheduler.open_calls()
            if not isinstance(since, str)
        ]
        self._reply(question, self._scheduler.timesheet.end_recording(still_open))

    async def _wire(self, question: int, step: str, ticket: int, *arguments: Any) -> None:
        try:
            if step == "use":
                self._use(await self._switchboard.take(ticket), *arguments)
                self._reply(question, None)
            else:
                self._reply(question, getattr(self._switchboard, step)(ticket, *arguments))
        except Exception as error:
            self._refuse(question, error, "an actor, while it made a link")

    def _use(self, sock: socket.socket, purpose: str | int) -> None:
        """`purpose` is one of this actor's threads, or the number of the actor that the socket leads to."""
        if isinstance(purpose, int):
            self._peers[purpose] = self._hub.connect(sock)
        elif purpose == "reporter":
            self._reporter = Reporter(sock, self._graphs, self._scheduler, self._tell_courier)
        else:
            from aiodag.tensors.courier import Courier

            self._courier = Courier(sock, self._check_gpu)
        if self._sentry is None and self._reporter is not None and sock.family != socket.AF_UNIX:
            self._sentry = Sentry(self._caller, self._peers, self._reporter.tell)

    async def _answer_install(self, question: int, number: int, payload: Payload) -> None:
        sockets: list[socket.socket] = []
        try:
            if number in self._forming:
                self._forming[number] = asyncio.current_task()
                packed_program, placement = unpack(payload)
                program = unpack(packed_program)
                for group in placement.groups:
                    if group.places[0] == program.place:
                        sockets.append(await self._switchboard.take(group.ticket))
                await self._install(number, program, placement, sockets)
            self._reply(question, None)
        except Exception as error:
            self._refuse(question, error, f"{type(self._host.instance).__name__}, while it loaded the graph")
        finally:
            self._forming.pop(number, None)
            for sock in sockets:
                sock.close()

    async def _install(self, number: int, program: Program, placement: Placement, sockets: list[socket.socket]) -> None:
        places = {place for edge in program.edges for place in (edge.sender, edge.receiver)} - {CALLER, program.place}
        links = {place: [self._peers[peer] for peer in placement.members[place]] for place in places}
        port = None
        if program.place in placement.couriers:
            assert self._courier is not None
            port = await self._courier.open_port(number, program, placement, sockets)
        links[CALLER] = [self._caller]
        self._graphs[number] = InstalledGraph(number, program, placement, self._host, links, self._scheduler, port)

    def _uninstall(self, number: int) -> None:
        if task := self._forming.pop(number, None):
            task.cancel()
        if installed := self._graphs.pop(number, None):
            installed.uninstall()

    def on_lost(self, link: Link, error: Exception | None) -> None:
        if error is not None:
            logger.error("an actor stops, because one of its links failed", exc_info=error)
        if link is self._caller or error is not None:
            self._hub.disconnect(self._caller)
            self._stop()
        for number in [number for number, peer in self._peers.items() if peer is link]:
            del self._peers[number]
            self._caller.send(frames.SEVERED, edge=number)
        for graph in self._graphs.values():
            graph.on_lost(link)

    def _stop(self) -> None:
        self._stopping.set()
        if self._entering is not None:
            self._entering.cancel()

    def work(self) -> bool:
        scheduler = self._scheduler
        if scheduler.ready or scheduler.due:
            scheduler.run_ready()
        return bool(scheduler.ready or scheduler.due)

    def needs_loop(self) -> bool:
        return bool(self._scheduler.tasks)

    def _send_figures_later(self) -> None:
        self._scheduler.timesheet.mark(self._hub.polling_seconds)
        self._figures_timer = self._hub.loop.call_later(_FIGURES_SECONDS, self._send_figures)

    def _send_figures(self) -> None:
        self._figures_timer = None
        self._scheduler.timesheet.add_untimed(self._hub.polling_seconds)
        for number, graph in self._graphs.items():
            self._caller.send(frames.FIGURES, number, 0, 0, take_figures(graph))
        self._caller.send(frames.FIGURES, payload=self._scheduler.timesheet.busy_seconds)
        if any(graph.runs for graph in self._graphs.values()):
            self._send_figures_later()
