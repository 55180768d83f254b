"""A front end, or an actor that holds graphs, is a client of a controller in another process.

The controller links it to the workers and tells it who they are. Its requests then go straight to them.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import socket
from collections.abc import Coroutine
from contextvars import Context
from time import perf_counter
from typing import Any

from aiodag.compiler.plan import GraphPlan
from aiodag.controller.peers import RpcStub
from aiodag.driver.controllers.base import Controller
from aiodag.driver.controllers.stats import Stats
from aiodag.driver.requests.endpoint import Endpoint
from aiodag.driver.requests.graph_client import GraphClient
from aiodag.errors import AiodagError, GraphError
from aiodag.protocol import messages
from aiodag.protocol.messages import Message
from aiodag.serialization.picklers import pickle_with_code
from aiodag.transport.link import Link, unexpected
from aiodag.transport.reactor import Reactor
from aiodag.transport.tickets import Sockets

_REPORT_SECONDS = 0.2
_LOST = "the controller is gone"


class Connection(RpcStub):
    """It holds a client's link to the controller, and its links to workers."""

    endpoint: Endpoint

    def __init__(self, sock: socket.socket, reactor: Reactor) -> None:
        super().__init__()
        self.reactor = reactor
        self.control = reactor.connect(sock, self._on_controller_lost, on_message=self._on_message)
        self.links: dict[int, Link] = {}
        self.deployments: dict[int, RemoteDeployment] = {}
        self.lost = asyncio.Event()
        self._sockets = Sockets()
        self._socket_steps = self._sockets.handlers(self.control)
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        self.endpoint = Endpoint(*await self.ask(messages.Welcome()))

    async def close(self) -> None:
        for link in (self.control, *self.links.values()):
            self.reactor.disconnect(link)
        self._fail_calls(_LOST)
        self._sockets.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)

    def _on_controller_lost(self, link: Link, error: Exception | None) -> None:
        self._fail_calls(_LOST)
        for deployment in list(self.deployments.values()):
            deployment.fail(_LOST)
        self.lost.set()

    def _on_message(self, link: Link, message: Message, call: int, attachment: Any) -> None:
        match message:
            case messages.Reply():
                self._on_reply(message, call, attachment)
            case messages.Vacate() | messages.SocketStep():
                # Tasks start in the order of their messages.
                self.start(self._answer(message, call, attachment))
            case messages.Notice():
                if deployment := self.deployments.get(message.deployment):
                    deployment.on_notice(message)
            case messages.RemovePeer():
                if worker := self.links.pop(message.peer, None):
                    worker.read()  # Its last results and errors may be unread, because the news came on another link.
                    self.reactor.disconnect(worker)
            case _:
                unexpected(link, message)

    async def _answer(self, message: Message, call: int, attachment: Any) -> None:
        result = None
        try:
            if isinstance(message, messages.Vacate):
                if deployment := self.deployments.get(message.deployment):
                    await deployment.client.vacate(message.worker)
            elif isinstance(message, messages.AddPeer):
                self._add_peer(message.peer, await self._sockets.take(message.ticket))
            else:
                result = self._socket_steps[type(message)](message, attachment)
        except Exception as error:
            self.control.refuse(call, error, f"a client, during {type(message).__name__}")
        else:
            self.control.reply(call, result)

    def _add_peer(self, peer: int, sock: socket.socket) -> None:
        self.links[peer] = self.reactor.connect(
            sock, self._on_worker_lost, peer=peer, on_frame=self.endpoint.on_frame, on_message=self.endpoint.on_message
        )

    def _on_worker_lost(self, link: Link, error: Exception | None) -> None:
        self.control.tell(messages.PeerLost(link.peer))


class RemoteDeployment:
    """In the client's process, it stands for the controller's Deployment and for its Watchdog."""

    client: GraphClient

    def __init__(self, connection: Connection, number: int, plan: GraphPlan) -> None:
        self.number = number
        self.plan = plan
        self.reactor = connection.reactor
        self.is_awake = False
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None

    @property
    def watchdog(self) -> RemoteDeployment:
        return self

    def attach(self, client: GraphClient) -> None:
        self.client = client
        self._connection.deployments[self.number] = self

    async def open(self) -> None:
        await self._connection.ask(messages.Open(self.number))

    async def close(self) -> None:
        self._report()
        self.fail("the graph was closed")
        del self._connection.deployments[self.number]
        if self._timer is not None:
            self._timer.cancel()
        await self._connection.call(messages.Close(self.number))

    def fail(self, cause: str) -> None:
        deaths, places = dict.fromkeys(self.client.context.links, cause), self.plan.programs
        self.client.on_notice(messages.Membership(self.number, [[] for _ in places], None, deaths, cause, []))

    def on_notice(self, notice: messages.Notice) -> None:
        if not isinstance(notice, messages.Watch):
            self.client.on_notice(notice)
        elif not self.client.watch(notice.attempt):
            self.forget(notice.attempt)

    def link_to(self, worker: int) -> Link:
        return self._connection.links[worker]

    def forget(self, attempt: int) -> None:
        self._connection.control.tell(messages.Forget(self.number, attempt))

    def wake_actors(self) -> None:
        self._report()
        self._connection.control.tell(messages.WakeActors(self.number))

    def wake(self) -> None:
        self.is_awake = True
        if self._timer is None and self.number in self._connection.deployments:
            self._timer = self.reactor.loop.call_later(_REPORT_SECONDS, self._tick, context=Context())

    def _tick(self) -> None:
        self._timer = None
        self._report()
        if self.client.requests:
            self.wake()
        self.is_awake = False
        for link in [link for link in self.client.context.links.values() if link.is_cut]:
            self._connection.control.tell(messages.PeerLost(link.peer))

    def _report(self) -> None:
        now, client, slow = perf_counter(), self.client, []
        for each in client.requests_before(now - _REPORT_SECONDS):
            name = each.name if type(each.name) is int else str(each.name)
            slow.append((each.attempt, name, now - each.since, [*each.workers], each.is_cancelled, each.items))
        load = messages.Load(self.number, client.requests, dict(client.sent_bytes), client.held_back, slow)
        self._connection.control.tell(load)


class RemoteController(Controller):
    def __init__(self, connection: Connection, offer: str, has_stats: bool) -> None:
        self.endpoint = connection.endpoint
        self._connection = connection
        self._offer = offer
        self._has_stats = has_stats
        self._stats: dict[str, Stats] = {}
        self._asking: set[str] = set()

    async def start(self) -> None:
        if self._has_stats:
            await self.manage("stats", "")

    async def deploy(self, prefix: str, plan: GraphPlan) -> RemoteDeployment:
        deploying = self._connection.call(messages.Deploy(self._offer, prefix))
        try:
            reply = await asyncio.shield(deploying)
        except asyncio.CancelledError:
            deploying.add_done_callback(lambda done: self._abandon(done.result()))
            raise
        if isinstance(reply, Exception):
            raise reply
        if reply[1] != plan.shape():
            self._abandon(reply)
            raise GraphError("this process has built another graph than the controller did, from the same code")
        return RemoteDeployment(self._connection, reply[0], plan)

    def _abandon(self, reply: Any) -> None:
        if not isinstance(reply, Exception):
            self._connection.control.tell(messages.Close(reply[0]))

    async def manage(self, method: str, *arguments: Any) -> Any:
        result = await self._connection.ask(messages.Forward(self._offer, method), pickle_with_code(arguments))
        if method == "stats":
            self._stats[arguments[0]] = result
        return result

    def actors_stats(self, prefix: str) -> Stats:
        """Gives what the controller said when it was last asked, and asks again."""
        if self._has_stats and prefix not in self._asking:
            self._asking.add(prefix)
            self._connection.start(self._ask_for_stats(prefix))
        return self._stats.get(prefix) or dataclasses.replace(Stats.empty(), ready=True)

    async def _ask_for_stats(self, prefix: str) -> None:
        with contextlib.suppress(AiodagError):
            await self.manage("stats", prefix)
        self._asking.discard(prefix)

    async def release(self) -> None:
        """The controller keeps the actors for as long as its own Dag does."""
