"""Gives workers their sockets: to each other, to the driver, and for process groups."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any

from aiodag.compiler.placement import Gpu
from aiodag.concurrency import all_or_none
from aiodag.controller.peers import Peer
from aiodag.controller.workers import WorkerHandle
from aiodag.errors import GraphError
from aiodag.launchers.base import LOOPBACK
from aiodag.protocol import frames, messages
from aiodag.transport import handshake

CLIENT_ID = 0
"""This is the peer id of the client in the process that has opened the graphs. Other peers' ids start at 1."""

_FIRST_ANSWER_SECONDS = 60.0

_tickets = itertools.count(1)


class UnreachableError(GraphError):
    def __init__(self, one: Peer, other: Peer, cause: OSError) -> None:
        super().__init__(f"{other.name} at {other.address} cannot reach {one.name} at {one.address}: {cause}")
        self.workers = (one, other)


@contextlib.contextmanager
def new_ticket(*workers: Peer) -> Iterator[int]:
    """Whatever these workers hold under the ticket, and have not used, is closed afterwards."""
    ticket = next(_tickets)
    try:
        yield ticket
    finally:
        for worker in workers:
            worker.control.tell(messages.DiscardSocket(ticket))


async def greet(worker: WorkerHandle) -> None:
    """Waits for a new worker, checks its version, and gives it its link to the client."""
    await worker.launched()
    async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
        if (version := await worker.ask(messages.Hello())) != frames.VERSION:
            raise GraphError(
                f"{worker.name} at {worker.address} speaks version {version} of aiodag's protocol, and this program "
                f"version {frames.VERSION}: install the same aiodag on every host"
            )
        await connect_to_driver(worker, lambda ticket: messages.AddPeer(ticket, CLIENT_ID), worker.use_for_data)


async def start_communication(worker: WorkerHandle) -> Gpu | None:
    """Starts the worker's communication thread, unless it runs. Gives the actor's GPU, if it has one."""
    starting = _once(
        worker, None, lambda: connect_to_driver(worker, messages.StartCommunication, worker.use_for_orders)
    )
    return await starting  # type: ignore[no-any-return]


async def join(one: Peer, other: Peer) -> None:
    """Gives two peers a link, unless they have one."""
    await _once(one, other, lambda: _join(one, other))


async def join_if_apart(worker: WorkerHandle, others: Iterable[WorkerHandle]) -> None:
    """A process group waits half an hour for a host that it cannot reach. An idle link beside it notices sooner."""
    await all_or_none(join(worker, each) for each in others if each.host != worker.host)


def _once(worker: Peer, peer: Peer | None, start: Callable[[], Coroutine[Any, Any, Any]]) -> asyncio.Future[Any]:
    """The steps run in a task, because several graphs may wait for them. The death of either end ends them."""
    ends = [(worker, peer), *([(peer, worker)] if peer else [])]

    def forget_if_failed(task: asyncio.Task[Any]) -> None:
        for end, key in ends if task.cancelled() or task.exception() else ():
            end.connections.pop(key, None)

    if peer not in worker.connections:
        task = asyncio.create_task(start())
        task.add_done_callback(forget_if_failed)
        for end, key in ends:
            end.connections[key] = task
    return asyncio.shield(worker.connections[peer])


async def _join(one: Peer, other: Peer) -> None:
    with new_ticket(one, other) as ticket:
        try:
            await connect(one, other, ticket)
            await all_or_none(
                [one.ask(messages.AddPeer(ticket, other.id)), other.ask(messages.AddPeer(ticket, one.id))]
            )
        except OSError as error:
            raise UnreachableError(one, other, error) from error


async def connect(one: Peer, other: Peer, ticket: int) -> None:
    """Afterwards each can take its end of a socket with the ticket."""
    if one.control.is_unix and other.control.is_unix:
        for worker, end in zip((one, other), socket.socketpair(), strict=True):
            worker.control.send_descriptor(messages.TakeSocket(ticket), end.detach())
        return
    # The driver's host may be one that only reaches out.
    listener, connector = (other, one) if one.control.is_unix else (one, other)
    is_near = one.host == other.host and one.host is not None
    endpoint = await listener.ask(messages.Listen(ticket, None if is_near else listener.address))
    await connector.ask(messages.Connect(ticket), pickle.dumps(endpoint))


async def connect_to_driver(
    worker: WorkerHandle, purpose: Callable[[int], messages.Message], use: Callable[[socket.socket], None]
) -> Any:
    with new_ticket(worker) as ticket, contextlib.ExitStack() as on_failure:
        if worker.control.is_unix:
            ours, theirs = socket.socketpair()
            worker.control.send_descriptor(messages.TakeSocket(ticket), theirs.detach())
        else:
            ours = await handshake.connect(await worker.ask(messages.Listen(ticket, worker.address)))
        on_failure.enter_context(ours)
        reply = await worker.ask(purpose(ticket))
        on_failure.pop_all()
    use(ours)
    return reply


async def open_store(workers: Sequence[WorkerHandle], ticket: int) -> tuple[tuple[str, ...], int]:
    """Has the first worker listen, on loopback if all share a host. Gives each worker's address, and the port."""
    is_spread = len({worker.host for worker in workers}) > 1
    addresses = tuple(worker.address if is_spread else LOOPBACK for worker in workers)
    return addresses, await workers[0].ask(messages.ListenForStore(ticket, addresses[0]))


def are_local(workers: Sequence[WorkerHandle]) -> bool:
    """Says whether no other host can ever reach them: they are local actors, or their Ray cluster is on loopback."""
    return all(worker.address.startswith("127.") for worker in workers)


async def join_ranks(workers: list[WorkerHandle], stack: contextlib.ExitStack) -> list[messages.RankSetup | None]:
    """Gives what each rank of one replica needs to find the others. That holds while `stack` is open."""
    if len(workers) == 1:
        return [None]
    try:
        await all_or_none(join_if_apart(worker, workers) for worker in workers)
    except UnreachableError as error:
        error.workers[0].on_partition(error.workers[1])
        raise
    tickets = [stack.enter_context(new_ticket(*workers)) for _ in workers]
    addresses, port = await open_store(workers, tickets[0])
    for follower, ticket in zip(workers[1:], tickets[1:], strict=True):
        await connect(workers[0], follower, ticket)
    store, is_local = (addresses[0], port), are_local(workers)
    return [
        messages.RankSetup(rank, len(workers), store, address, is_local, [tickets[rank]] if rank else tickets)
        for rank, address in enumerate(addresses)
    ]
