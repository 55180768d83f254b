"""A worker's control thread answers the controller. It never waits for user code.

It has a loop and a link of its own. It hands its changes to the engine without waiting for them. Whatever may run user
code or block is handed to another thread, and other messages are answered meanwhile.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from aiodag.concurrency import settle, start_abandonable
from aiodag.observability.prometheus import collect_metrics
from aiodag.observability.waiting import Status
from aiodag.protocol import frames, messages
from aiodag.protocol.messages import Message
from aiodag.serialization import tensors
from aiodag.serialization.failures import summarize
from aiodag.serialization.values import Payload, unpack
from aiodag.transport.link import Link, unexpected
from aiodag.transport.reactor import Reactor
from aiodag.transport.tickets import Sockets
from aiodag.worker.engine.engine import Engine
from aiodag.worker.engine.graphs import LoadedGraph
from aiodag.worker.engine.status import read_status

_LINK_CHECK_SECONDS = 0.5
_COLLECT_SECONDS = 2.0
_STALL_GRACE_SECONDS = 30.0
"""User code outside any call gets this much longer than `call_timeout`, because unpickling may import a library."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith(("builtins", "aiodag.compiler.", "aiodag.graph.")):
            raise pickle.UnpicklingError(f"{module} is not aiodag's")
        return super().find_class(module, name)


def _without_user_objects(program: Payload) -> Any:
    """Gives the program if unpickling it runs none of the user's code, and else None."""
    with contextlib.suppress(pickle.UnpicklingError):
        return _PlainUnpickler(io.BytesIO(program)).load() if isinstance(program, bytes) else None
    return None


class ControlThread:
    def __init__(self, sock: socket.socket, on_lifecycle: Callable[[Message, int, Payload], None]) -> None:
        """`on_lifecycle` is given Build and Stop on the actor's thread, and replies to them."""
        self.loop = asyncio.SelectorEventLoop()
        self.sockets = Sockets()
        self.communication: Any = None
        """This is the communication thread. Its module loads torch, so it is imported only when it is needed."""
        self.device: int | None = None
        """The actor's constructor chose this GPU. A new thread would start on device 0."""
        self.client_socket: socket.socket | None = None
        """It is for the client of the graphs that the actor holds."""
        self._reactor = Reactor(self.loop)
        self.link = self._reactor.connect(sock, self._on_lost, on_message=self._on_message)
        self._on_lifecycle = on_lifecycle
        self._tasks: dict[asyncio.Task[None], Message] = {}
        self._stopping = asyncio.Event()
        self._watching: asyncio.TimerHandle | None = None
        self._is_callback_pending = False
        """It is true while the actor's thread has a callback that it has not run yet."""
        self._accounted_at = 0.0
        """That thread was last known to be free, or inside a call, at this time."""
        self._collecting = threading.Lock()
        self._handlers: dict[type[Message], Callable[[Any, Payload], Any]] = {
            messages.Hello: lambda *_: frames.VERSION,
            **self.sockets.handlers(self.link),
            messages.StartClient: self._keep_client_socket,
            messages.AddPeer: self._add_peer,
            messages.RemovePeer: lambda message, _: self._engine.change(self._engine.remove_peer, message.peer),
            messages.Install: self._install,
            messages.Uninstall: self._uninstall,
            messages.StartCommunication: self._start_communication,
            messages.FormGroups: self._form_groups,
            messages.Halt: lambda message, _: self.communication.halt(message.epoch),
            messages.AbortGroups: self._abort_groups,
            messages.Probe: self._probe,
            messages.CollectMetrics: lambda *_: self._in_a_thread(self._collect_metrics),
            messages.Record: self._record,
        }

    def start(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._thread = threading.Thread(target=self._run, name="aiodag control", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._stopping.wait())
            self.sockets.close()
            if self.client_socket is not None:
                self.client_socket.close()
            self._reactor.close()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _on_lost(self, link: Link, error: Exception | None) -> None:
        self._scheduler.reactor.post(self._on_lifecycle, messages.Stop(), 0, b"")

    def _on_message(self, link: Link, message: Message, call: int, attachment: Payload) -> None:
        if isinstance(message, messages.Build | messages.Stop):
            self._scheduler.reactor.post(self._on_lifecycle, message, call, attachment)
        elif type(message) in self._handlers:
            # Tasks start in the order of their messages.
            self._tasks[task := self.loop.create_task(self._answer(message, call, attachment))] = message
            task.add_done_callback(self._tasks.pop)
        else:
            unexpected(link, message)

    async def _answer(self, message: Message, call: int, attachment: Payload) -> None:
        try:
            result = self._handlers[type(message)](message, attachment)
            self.link.reply(call, await result if asyncio.iscoroutine(result) else result)
        except (Exception, asyncio.CancelledError) as error:  # The controller may await even a cancelled task.
            where = f"{type(self._engine.invoker.instance).__name__}, during {type(message).__name__}"
            if call:
                self.link.refuse(call, error, where)
            else:
                self.link.tell(messages.Fatal(f"{where}, raised {summarize(error)}"))
            self._scheduler.reactor.post(self._scheduler.after_error)

    def _cancel(self, is_obsolete: Callable[[Message], bool]) -> None:
        for task, message in self._tasks.items():
            if is_obsolete(message):
                task.cancel()

    async def _in_a_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The thread sees the actor's context variables and its GPU."""

        def run() -> Any:
            if self.device:
                sys.modules["torch"].cuda.set_device(self.device)
            return function(*arguments)

        context = self._scheduler.context.copy()
        return await asyncio.wrap_future(start_abandonable(functools.partial(context.run, run), "aiodag-helper"))

    async def _keep_client_socket(self, message: messages.StartClient, _: Payload) -> None:
        self.client_socket = await self.sockets.take(message.ticket)

    async def _add_peer(self, message: messages.AddPeer, _: Payload) -> None:
        sock = await self.sockets.take(message.ticket)
        if sock.family != socket.AF_UNIX and self._watching is None:
            self._watch_links()
        self._engine.change(self._engine.add_peer, message.peer, sock)

    def _watch_links(self) -> None:
        """A link to another host may be cut while a `def` keeps the engine from noticing."""
        self._watching = self.loop.call_later(_LINK_CHECK_SECONDS, self._watch_links)
        if self.link.is_cut:
            self.link.shut_down()  # The controller has given this worker up by now.
        for peer in [peer for peer, link in self._engine.peers.copy().items() if link.is_cut]:
            self.link.tell(messages.PeerLost(peer))

    async def _install(self, message: messages.Install, program: Payload) -> None:
        if (plain := _without_user_objects(program)) is not None:
            graph = self._engine.load(plain, message.call_timeout)
        else:  # Unpickling may import a module, whose code expects the actor's thread.
            loaded: Future[LoadedGraph] = Future()
            loaded.set_running_or_notify_cancel()
            self._scheduler.reactor.post(
                settle, loaded, lambda: self._engine.load(unpack(program), message.call_timeout)
            )
            graph = await asyncio.wrap_future(loaded)
        self._engine.change(self._engine.add_graph, message.deployment, graph)

    def _uninstall(self, message: messages.Uninstall, _: Payload) -> None:
        self._cancel(lambda each: isinstance(each, messages.Install) and each.deployment == message.deployment)
        # Closing a State runs user code, so this cannot be a change, which may be applied in the middle of a read.
        self._scheduler.reactor.post(self._engine.remove_graph, message.deployment)

    async def _start_communication(self, message: messages.StartCommunication, _: Payload) -> Any:
        def start() -> Any:
            from aiodag.collectives.thread import CommunicationThread

            post = self._scheduler.reactor.post
            on_failure = functools.partial(post, self._scheduler.after_error)
            return CommunicationThread(sock, self.link, post, on_failure, tensors.has_gpu.get())

        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(await self.sockets.take(message.ticket))
            self.communication = await self._in_a_thread(start)
            on_failure.pop_all()
        return self.communication.gpu

    async def _form_groups(self, message: messages.FormGroups, attachment: Payload) -> None:
        program, placement = unpack(attachment)
        with contextlib.ExitStack() as stack:
            own = [group for group in placement.groups if group.places[0] == program.place]
            listeners = [stack.enter_context(await self.sockets.take(group.ticket)) for group in own]
            communicator = await self.communication.form(message, program, placement, listeners)
        self._engine.change(self._engine.add_communicator, message.deployment, communicator)

    async def _abort_groups(self, message: messages.AbortGroups, _: Payload) -> None:
        self._cancel(lambda each: isinstance(each, messages.FormGroups) and each.epoch == message.epoch)
        await asyncio.wrap_future(self.communication.abort(message.epoch))

    def _probe(self, message: messages.Probe, _: Payload) -> Status:
        graph, now = self._engine.graphs.get(message.deployment), perf_counter()
        status = read_status(self._scheduler.tracker, graph, message.requests)
        if not self._is_callback_pending:
            self._is_callback_pending, self._accounted_at = True, now
            self._scheduler.reactor.post(self._on_actor_thread_free)
        elif any(each.since for each in self._scheduler.tracker.activities.copy()):
            self._accounted_at = now
        elif graph and (limit := graph.call_timeout) and now - self._accounted_at > limit + _STALL_GRACE_SECONDS:
            status.overdue = f"code outside any call blocked its loop past its call_timeout of {limit:g} s"
        return status

    def _on_actor_thread_free(self) -> None:
        self._is_callback_pending = False
        self._scheduler.tracker.add_untimed(self._scheduler.reactor.poller.most_seconds)

    def _collect_metrics(self) -> list[Any]:
        # Without a time limit, a collector that is stuck would gain a thread with each scrape.
        if not self._collecting.acquire(timeout=_COLLECT_SECONDS):
            return []
        try:
            return collect_metrics()
        finally:
            self._collecting.release()

    def _record(self, message: messages.Record, _: Payload) -> Any:
        tracker = self._scheduler.tracker
        return tracker.begin_recording() if message.is_on else tracker.end_recording()
