"""Gives processes their sockets: to each other, to the caller's side threads, and for process groups."""

from __future__ import annotations

import contextlib
import itertools
import socket
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from aiodag.channels import frames
from aiodag.channels.doors import knock
from aiodag.driver.together import all_or_none
from aiodag.errors import GraphError
from aiodag.launchers.base import LOOPBACK

if TYPE_CHECKING:
    from aiodag.driver.members import Member

_tickets = itertools.count(1)


class UnreachableError(GraphError):
    def __init__(self, one: Member, other: Member, cause: OSError) -> None:
        super().__init__(f"{other.name} at {other.address} cannot reach {one.name} at {one.address}: {cause}")
        self.members = (one, other)


@contextlib.contextmanager
def new_ticket(*members: Member) -> Iterator[int]:
    """Whatever these hold under the ticket, and have not put to use, is closed afterwards."""
    ticket = next(_tickets)
    try:
        yield ticket
    finally:
        for member in members:
            member.link.send(frames.DISCARD, edge=ticket)


async def _step(member: Member, name: str, ticket: int, *arguments: Any) -> Any:
    return await member.ask(frames.WIRE, 0, member.hub.packer.pack((name, ticket, *arguments)))


def _hand_over(member: Member, ticket: int, sock: socket.socket) -> None:
    member.link.send_descriptor((frames.SOCKET, 0, 0, ticket, None), sock.detach())


async def connect(one: Member, other: Member, ticket: int) -> None:
    """Afterwards both can take their end."""
    if one.link.is_unix and other.link.is_unix:
        for member, end in zip((one, other), socket.socketpair(), strict=True):
            _hand_over(member, ticket, end)
        return
    # The caller's host may be one that only reaches out.
    host, guest = (other, one) if one.link.is_unix else (one, other)
    invitation = await _step(host, "open_door", ticket, None if host.host == guest.host else host.address)
    await _step(guest, "knock", ticket, invitation)


async def join(one: Member, other: Member) -> None:
    with new_ticket(one, other) as ticket:
        try:
            await connect(one, other, ticket)
            await all_or_none([_step(one, "use", ticket, other.number), _step(other, "use", ticket, one.number)])
        except OSError as error:
            raise UnreachableError(one, other, error) from error


async def side_socket(member: Member, thread: str) -> socket.socket:
    """From the caller to one of the actor's threads."""
    with new_ticket(member) as ticket, contextlib.ExitStack() as on_failure:
        if member.link.is_unix:
            ours, theirs = socket.socketpair()
            _hand_over(member, ticket, theirs)
        else:
            ours = await knock(await _step(member, "open_door", ticket, member.address))
        on_failure.enter_context(ours)
        await _step(member, "use", ticket, thread)
        on_failure.pop_all()
    return ours


async def open_store(members: Sequence[Member], ticket: int) -> tuple[tuple[str, ...], int]:
    """Has the first listen. Gives each one's address and the port. On one host, nothing listens beyond loopback."""
    is_spread = len({member.host for member in members}) > 1
    addresses = tuple(member.address if is_spread else LOOPBACK for member in members)
    return addresses, await _step(members[0], "listen", ticket, addresses[0])


def are_local(members: Sequence[Member]) -> bool:
    """Whether no other host can ever reach them: they are local actors, or their Ray cluster is on loopback."""
    return all(member.address.startswith("127.") for member in members)
