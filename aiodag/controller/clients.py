"""Serves clients in other processes: front ends, and actors that hold graphs.

Each such client has a deployment of its own for each graph. So when it dies, closing those cancels its requests, drops
its sequences' states and aborts its process groups, and no other client is disturbed.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import Callable, Coroutine, Mapping
from time import perf_counter
from typing import Any

from aiodag.concurrency import all_or_none
from aiodag.controller import connections
from aiodag.controller.deployment import Deployment, Offer
from aiodag.controller.peers import Peer
from aiodag.controller.workers import WorkerHandle
from aiodag.errors import ClosedError, GraphError
from aiodag.launchers.base import LOOPBACK
from aiodag.observability.waiting import SlowRequest
from aiodag.protocol import messages
from aiodag.protocol.messages import Message
from aiodag.serialization.picklers import pickle_with_code
from aiodag.transport.link import Link, unexpected
from aiodag.transport.reactor import Reactor

_ID_BITS = 44
_origins = itertools.cycle(range(1, 1 << 17))
"""A request's id is its client's origin, and then a count. Compiled code is quick with up to 62 bits."""


class _RemoteClient:
    """It stands for the client of one deployment, and passes on what the deployment tells it."""

    def __init__(self, handle: ClientHandle, deployment: Deployment) -> None:
        self.requests = 0
        self.sent_bytes: dict[int, int] = {}
        self.held_back: dict[int, tuple[float, int]] = {}
        self._handle = handle
        self._deployment = deployment
        self._slow: list[SlowRequest] = []

    def on_notice(self, notice: messages.Notice) -> None:
        self._handle.control.tell(notice)

    def watch(self, attempt: int) -> bool:
        """If the attempt has ended after all, the client answers with Forget at once."""
        self.on_notice(messages.Watch(self._deployment.number, attempt))
        return True

    async def vacate(self, worker: int) -> None:
        await self._handle.call(messages.Vacate(self._deployment.number, worker))

    def requests_before(self, time: float) -> list[SlowRequest]:
        return [each for each in self._slow if each.since < time]

    def on_load(self, load: messages.Load) -> None:
        now = perf_counter()
        self.requests, self.sent_bytes, self.held_back = load.requests, load.sent_bytes, load.held_back
        self._slow = [SlowRequest(attempt, name, now - age, *rest) for attempt, name, age, *rest in load.slow]  # type: ignore[arg-type]
        self._deployment.watchdog.wake()


class ClientHandle(Peer):
    def __init__(
        self, name: str, sock: socket.socket, find_offer: Callable[[str], Offer | None], actor: WorkerHandle | None
    ) -> None:
        """`actor` is the worker that the client lives in. A front end has none, and is on the controller's host."""
        super().__init__(name)
        self.host, self.address = (actor.host, actor.address) if actor else (None, LOOPBACK)
        self._actor = actor
        self._find_offer = find_offer
        self._reactor = Reactor(self._loop)
        self.control = self._reactor.connect(sock, lambda *_: self.close(), on_message=self._on_message)
        self._deployments: dict[int, tuple[Deployment, _RemoteClient]] = {}
        self._answers: set[asyncio.Task[None]] = set()
        self._closings: set[asyncio.Task[None]] = set()
        self._ended = asyncio.Event()
        self.life = asyncio.create_task(self._live(), name=f"aiodag client {name}")

    def close(self) -> None:
        """`life` ends once its deployments are closed."""
        if self.death is None:
            self._fail_calls(f"{self.name} is gone")
            self._ended.set()

    def on_partition(self, peer: Peer) -> None:
        if self.death is None and isinstance(peer, WorkerHandle):
            if self._actor is not None:
                self._actor.on_partition(peer)
            else:
                peer.kill_unless_draining(f"its link to {self.name} was cut")

    async def _live(self) -> None:
        try:
            await self._ended.wait()
        finally:
            self.close()
            self._reactor.close()
            for task in self._answers:
                task.cancel()
            for number in list(self._deployments):
                self._close(number)
            self._disconnect_peers()
            # A deployment that stayed open would hold up the next update for ever, so no cancellation may reach these.
            while left := [each for each in (*self._answers, *self._closings) if not each.done()]:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait(left)

    def _close(self, number: int) -> None:
        self._closings.add(task := asyncio.create_task(self._deployments.pop(number)[0].close()))
        task.add_done_callback(self._closings.discard)

    def _on_message(self, link: Link, message: Message, call: int, attachment: bytes) -> None:
        match message:
            case messages.ClientReport():
                if message.deployment in self._deployments:
                    self._on_report(message, call)
            case messages.Reply():
                self._on_reply(message, call, attachment)
            case messages.PeerLost():
                self._on_peer_lost(message)
            case messages.Welcome():
                link.reply(call, (self.id, next(_origins) << _ID_BITS | 1))
            case messages.Deploy():
                self._answer(call, self._deploy(message))
            case messages.Forward():
                self._answer(call, self._forward(message, attachment))
            case _:
                unexpected(link, message)

    def _on_report(self, report: messages.ClientReport, call: int) -> None:
        deployment, client = self._deployments[report.deployment]
        match report:
            case messages.Load():
                client.on_load(report)
            case messages.Forget():
                deployment.forget(report.attempt)
            case messages.WakeActors():
                deployment.wake_actors()
            case messages.Open():
                self._answer(call, deployment.open())
            case messages.Close():
                self._answer(call, self._settle_and_close(deployment))

    async def _settle_and_close(self, deployment: Deployment) -> None:
        await deployment.watchdog.refresh()
        self._close(deployment.number)

    def _answer(self, call: int, work: Coroutine[Any, Any, Any]) -> None:
        def on_done(task: asyncio.Task[Any]) -> None:
            self._answers.discard(task)
            try:
                self.control.tell(messages.Reply(), call, pickle_with_code(task.result()))
            except (Exception, asyncio.CancelledError) as error:
                self.control.refuse(call, error, "the controller")

        self._answers.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)

    def _offer(self, name: str) -> Offer:
        if (offer := self._find_offer(name)) is None:
            raise ClosedError(f"the controller has no open graph named {name!r}")
        return offer

    async def _deploy(self, message: messages.Deploy) -> tuple[int, str]:
        """Gives the plan's shape too, which the client must compare with that of its own copy."""
        offer = self._offer(message.offer)
        await all_or_none(each.started() for _, each in offer.directory.values())
        deployment = offer.deploy(message.prefix, self)
        deployment.attach(client := _RemoteClient(self, deployment))
        self._deployments[deployment.number] = deployment, client
        return deployment.number, deployment.plan.shape()

    async def _forward(self, message: messages.Forward, attachment: bytes) -> Any:
        if (forward := self._offer(message.offer).forward) is None:
            raise GraphError(f"a graph inside an actor has no {message.method}(): use the graph that you compiled")
        return await forward(message.method, *pickle.loads(attachment))


async def start_in_actor(offers: Mapping[str, Offer], worker: WorkerHandle) -> None:
    """Gives a new worker the link through which it opens the graphs that its actor holds."""

    def use(sock: socket.socket) -> None:
        handle = ClientHandle(f"the client in {worker.name}", sock, offers.get, worker)
        worker.life.add_done_callback(lambda _: handle.close())
        worker.dependants.append(handle.life)

    await connections.connect_to_driver(worker, messages.StartClient, use)
