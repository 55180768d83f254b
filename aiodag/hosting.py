"""A server needs these beyond what a Dag offers: updates in two steps, and one set of actors for several processes.

`aiodag serve` is built on them. They are for that command, and may change between releases.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from aiodag.compiler.plan import GraphPlan, Plan
from aiodag.concurrency import start_abandonable
from aiodag.controller.clients import ClientHandle
from aiodag.controller.deployment import Offer
from aiodag.controller.fingerprints import fingerprint_of
from aiodag.driver.api.dag import Dag, before_opening
from aiodag.driver.api.streams import Stream
from aiodag.driver.api.updates import Update
from aiodag.driver.api.versions import Borrowed
from aiodag.driver.controllers.remote import Connection, RemoteController
from aiodag.driver.controllers.stats import Stats
from aiodag.driver.requests.limits import LAST, Others, Rank
from aiodag.driver.requests.request import Request
from aiodag.errors import GraphError
from aiodag.graph.autoscale import check_count
from aiodag.launchers import modules
from aiodag.scheduling import MOST_PRIORITY
from aiodag.serialization import reloading
from aiodag.transport.polling import configured_poll_seconds
from aiodag.transport.reactor import Reactor

__all__ = [
    "LAST",
    "MOST_PRIORITY",
    "FrontEnd",
    "Host",
    "Others",
    "Rank",
    "Stats",
    "Ticket",
    "Update",
    "check_count",
    "start_abandonable",
]


async def stage(dag: Dag, graph: Any) -> Update:
    """Starts the next version beside the one in service. Its `switch` or its `discard` must follow."""
    await (update := dag._next_version(graph)).start()
    return update


def succeed(dag: Dag, predecessors: Iterable[Dag]) -> None:
    """When it opens, `dag` keeps the unchanged actors of the open graph that is most like it, as an update would."""
    names = set(dag.plan.all_actors.values())
    shared = {each: len(names.intersection(each.plan.all_actors.values())) for each in predecessors if each.is_open}
    dag._predecessor = max(shared, key=shared.__getitem__) if any(shared.values()) else None


@contextlib.contextmanager
def on_opening(callback: Callable[[Dag], None]) -> Iterator[None]:
    """Meanwhile, `callback` is given each Dag that this task, or a task that it starts, is about to open."""
    # Those tasks keep their context for ever, so the callback is taken out of their reach afterwards.
    active = [callback]
    token = before_opening.set(lambda dag: active[0](dag) if active else None)
    try:
        yield
    finally:
        active.clear()
        before_opening.reset(token)


async def current_stats(dag: Dag) -> Stats:
    """In a front end, `dag.stats()` has the controller's totals from when it was last called. These are fresh."""
    if dag.is_open and isinstance(controller := dag._versions.current.controller, RemoteController):
        await controller.manage("stats", "")
    return dag.stats()


def may_move(stream: Stream) -> bool:
    """Says whether its request has yet to start, so that an update may move it. A future has this as an attribute."""
    return not stream._request.has_started


def plan_of(outcome: Any) -> Plan:
    """Gives the plan of the version that the request behind this future or stream is on."""
    request: Request = outcome._request.latest() if isinstance(outcome, Stream) else outcome.request
    return request.plan()


def pin_modules(dags: Iterable[Dag], old: Mapping[str, ModuleType] | None) -> None:
    """Call it before these modules are imported anew. The versions in service go on with the old classes."""
    reloading.supersede(old or {})
    for dag in dags:
        for client in dag._versions.current.clients() if dag.is_open else ():
            client.modules = old


def read_sources() -> dict[str, modules.Source]:
    """Gives the text of the user's modules that are loaded, and of those beside them."""
    return modules.collect()


def use_sources(sources: dict[str, modules.Source]) -> None:
    """From now on these modules are imported with this text, whatever the disk holds by then."""
    others = [each for each in sys.meta_path if not isinstance(each, modules.Shipped)]
    sys.meta_path[:] = [modules.Shipped(sources, on_drivers_disk=True), *others]


class Ticket(NamedTuple):
    """A ticket lets a front end find one version of one of the host's Dags."""

    dag: int
    version: int
    outline: str
    """This is equal for the Dags that the same lines of code have made."""
    arguments: bytes
    """This tells apart those of them whose actors were given different arguments."""


def _outline(dag: Dag) -> str:
    shapes = [(prefix, part.shape()) for prefix, part in dag.plan.all_parts() if isinstance(part, GraphPlan)]
    return repr((dag.plan.name, shapes, [(name, actor._origin[:2]) for actor, name in dag.plan.all_actors.items()]))


def _arguments(dag: Dag) -> bytes:
    prints = [fingerprint_of(actor._without_graphs()[0]) for actor in dag.plan.all_actors]
    return hashlib.sha256(b"".join(each.digest for each in prints if each)).digest()


class Host:
    """It lets front ends on this machine send requests to the actors of this process's Dags."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[Dag, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count()

    def ticket(self, dag: Dag, update: Update | None = None, *, is_named: bool = True) -> Ticket:
        """Gives a ticket for the version in service, or for the update's. `find` needs one with `is_named=False`."""
        if dag.options.ordered:
            raise GraphError("ordered=True does not combine with --workers: front ends have no order among them")
        if dag not in self._numbers:
            self._numbers[dag] = next(self._count)
        version = update.new if update else dag._versions.current
        outline, arguments = ("", b"") if is_named else (_outline(dag), _arguments(dag))
        return Ticket(self._numbers[dag], version.number, outline, arguments)

    def serve(self, name: str, sock: socket.socket) -> asyncio.Task[None]:
        """Serves the front end at the other end of the socket. The task ends when that is gone and cleaned up after."""
        return ClientHandle(name, sock, self._find_offer, None).life

    def _find_offer(self, offer: str) -> Offer | None:
        for dag, number in self._numbers.items():
            for version in (*dag._versions.serving, dag._versions.staged):
                if version and version.own_controller and offer == f"{number}.{version.number}":
                    return version.own_controller.offer
        return None


class FrontEnd:
    """It opens Dags on a host's actors. It needs its own copy of each graph, built by the same code."""

    def __init__(self, sock: socket.socket) -> None:
        self._reactor = Reactor(asyncio.get_running_loop(), configured_poll_seconds())
        self._connection = Connection(sock, self._reactor)

    async def open(self) -> None:
        await self._connection.open()

    async def close(self) -> None:
        await self._connection.close()
        self._reactor.close()

    def _borrow(self, ticket: Ticket, others: Others | None = None) -> Borrowed:
        controller = RemoteController(self._connection, f"{ticket.dag}.{ticket.version}", has_stats=True)
        return Borrowed(controller, version=ticket.version, others=others)

    def attach(self, dag: Dag, ticket: Ticket, others: Others) -> None:
        """Call it before the Dag opens. `others` holds its limits to those of the whole service."""
        dag._borrowed = self._borrow(ticket, others)

    async def stage(self, dag: Dag, graph: Any, ticket: Ticket) -> Update:
        await (update := dag._next_version(graph, self._borrow(ticket))).start()
        return update

    @staticmethod
    def find(dag: Dag, tickets: Iterable[Ticket]) -> Ticket:
        """Gives the first of these tickets that is for the host's copy of this Dag."""
        outline = _outline(dag)
        found = [each for each in tickets if each.outline == outline]
        if len({each.arguments for each in found}) > 1:
            arguments = _arguments(dag)
            found = [each for each in found if each.arguments == arguments]
        if not found:
            names = ", ".join(dag.plan.all_actors.values()) or dag.plan.name
            raise GraphError(
                f"the graph of {names} matches none that the controller opened. With --workers, each process must "
                "build the same graphs, and graphs of the same shape need actors with different names"
            )
        return found[0]
