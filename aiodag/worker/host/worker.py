"""A worker builds the actor's object, serves until it is told to stop, and cleans up, all on the actor's thread."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import pickle
import socket
from collections.abc import Iterator

from aiodag.concurrency import run_on
from aiodag.graph.actors import Blueprint
from aiodag.graph.holding import put_in_graphs
from aiodag.protocol.messages import Build, Message, RankSetup
from aiodag.serialization import tensors
from aiodag.serialization.values import Payload, unpack
from aiodag.transport.reactor import Reactor
from aiodag.worker.engine.engine import Engine
from aiodag.worker.engine.invoker import Invoker
from aiodag.worker.engine.scheduler import Scheduler
from aiodag.worker.host.control import ControlThread
from aiodag.worker.host.gpu_health import current_device, exit_if_context_is_dead
from aiodag.worker.host.health import checking
from aiodag.worker.host.ranks import Follower, Leader

_CLEAN_UP_SECONDS = 2.0
"""Cancelled coroutines may take this long to end when the actor stops."""


@contextlib.contextmanager
def _default_group(ranks: RankSetup | None, sockets: list[socket.socket]) -> Iterator[None]:
    """It surrounds the constructor. Rank 0's first socket is taken for the store."""
    if ranks is None:
        yield
        return
    from aiodag.collectives.default_group import connect_default_group, form_default_group
    from aiodag.collectives.groups import open_store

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
        poll_seconds: float,
        has_gpu: bool,
        owns_process: bool = False,
        blueprint: Blueprint | None = None,
        invoker: Invoker | None = None,
    ) -> None:
        """Make it on the loop that it will serve on. `sock` leads to the controller.

        With an `invoker`, the object exists already, and the worker builds none.
        """
        tensors.has_gpu.set(has_gpu)
        self._reactor = Reactor(asyncio.get_running_loop(), poll_seconds, hands_on=True)
        self._control = ControlThread(sock, self._on_lifecycle)
        self._scheduler = Scheduler(self._reactor, self._control.link, self._check_gpu)
        self._engine = Engine(self._scheduler, invoker or Invoker(None))
        self._poll_seconds = poll_seconds
        self._owns_process = owns_process
        self._blueprint = blueprint
        self._build: asyncio.Future[tuple[Build, int, Payload]] = self._reactor.loop.create_future()
        self._stopping = asyncio.Event()
        self._entering = asyncio.current_task()

    async def serve(self) -> None:
        self._control.start(self._engine)
        try:
            async with contextlib.AsyncExitStack() as stack:
                if await self._enter(stack):
                    await self._stopping.wait()
                    await self._end_calls()
        except Exception:
            logging.getLogger("aiodag").exception("%s failed while it stopped", self._class_name)
        finally:
            self._engine.invoker.close()
            if self._control.communication is not None:
                self._control.communication.stop()
            self._control.link.finish(_CLEAN_UP_SECONDS)
            self._control.stop()
            self._engine.close()

    @property
    def _class_name(self) -> str:
        return type(self._engine.invoker.instance).__name__

    def _on_lifecycle(self, message: Message, call: int, attachment: Payload) -> None:
        if isinstance(message, Build):
            self._build.set_result((message, call, attachment))
            return
        self._control.link.reply(call)
        self._stopping.set()
        self._engine.remove_graphs()
        if self._entering is not None:
            self._entering.cancel()

    async def _enter(self, stack: contextlib.AsyncExitStack) -> bool:
        call, name = 0, "the actor"
        try:
            build, call, blueprint = await self._build
            name = build.name
            del self._build
            if self._engine.invoker.instance is None:
                self._engine.invoker = await self._construct(build.ranks, blueprint, stack)
            self._scheduler.adopt_context()
            if not (build.ranks and build.ranks.rank):  # Rank 0 makes each call on all ranks.
                await stack.enter_async_context(checking(self._scheduler, self._engine.invoker, build.health_interval))
        except BaseException as error:
            self._control.link.refuse(call, error, f"the start of {name}")
            self._check_gpu()
            return False
        finally:
            self._entering = None
        self._control.device = current_device()
        self._scheduler.tracker.add_untimed(0)
        self._control.link.reply(call, os.getpid())
        return True

    async def _construct(self, ranks: RankSetup | None, pickled: Payload, stack: contextlib.AsyncExitStack) -> Invoker:
        takes = [functools.partial(self._control.sockets.take, ticket) for ticket in (ranks.tickets if ranks else ())]
        sockets = [await run_on(self._control.loop, take) for take in takes]
        with _default_group(ranks, sockets):
            blueprint = self._blueprint or pickle.loads(unpack(pickled))
            args, kwargs = blueprint.args, blueprint.kwargs
            if blueprint.open_graphs is not None:
                sock, self._control.client_socket = self._control.client_socket, None
                graphs = await stack.enter_async_context(blueprint.open_graphs(sock, self._reactor))
                args, kwargs = put_in_graphs((args, kwargs), graphs)
            instance = blueprint.cls(*args, **kwargs)
        if isinstance(instance, contextlib.AbstractAsyncContextManager):
            await stack.enter_async_context(instance)
        if ranks is None:
            return Invoker(instance)
        if ranks.rank == 0:
            return Leader(instance, self._scheduler, sockets)
        return Follower(instance, self._scheduler, sockets[0], ranks.rank, self._poll_seconds)

    async def _end_calls(self) -> None:
        communication = self._control.communication
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_SECONDS):
                while self._scheduler.tasks:  # A task that ends may start another, to close a state.
                    await asyncio.wait(self._scheduler.tasks)
                while communication and communication.is_in_use and not self._control.link.closed:
                    await asyncio.sleep(0.005)

    def _check_gpu(self) -> None:
        if self._owns_process:
            exit_if_context_is_dead(self._reactor, self._control.link)
