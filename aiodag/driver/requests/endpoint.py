"""An endpoint is one client's end of its data links. It hands what arrives there to the graph that it is about."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Final

from aiodag.controller.connections import CLIENT_ID
from aiodag.driver.requests.graph_requests import GraphContext, GraphRequest
from aiodag.driver.requests.phases import FAILING, RUNNING
from aiodag.protocol import frames
from aiodag.protocol.messages import Message, Pong
from aiodag.serialization.reloading import pinned_modules
from aiodag.transport.link import Link, unexpected


class Endpoint:
    def __init__(self, peer: int, first_request: int) -> None:
        self.id = peer
        self.request_ids: Iterator[int] = itertools.count(first_request)
        """An id is the client that made it, and then a count. It says nothing else."""
        self.loads: dict[int, int] = {}
        """It counts how many requests and sequences each replica has, of all graphs."""
        self.graphs: dict[bytes, GraphContext] = {}
        """The open graphs are kept by the first bytes of their routes."""

    def on_frame(self, link: Link, kind: int, route: bytes, attempt: int, edge: int, amount: int, payload: Any) -> None:
        """A frame about an attempt that has ended is dropped."""
        if (graph := self.graphs.get(route[:4])) is None:
            return
        if graph.client.modules is not None and pinned_modules.get() is not graph.client.modules:
            token = pinned_modules.set(graph.client.modules)
            try:
                self.on_frame(link, kind, route, attempt, edge, amount, payload)
            finally:
                pinned_modules.reset(token)
            return
        table = graph.table
        request: GraphRequest | None = table.attempts.get(attempt)
        if request is not None:
            if kind == frames.VALUE and request.phase is RUNNING and not graph.own_calls:
                request.on_value(edge, payload)
            elif kind == frames.RELEASED:
                table.on_released(request, link.peer)
            elif request.phase <= FAILING:
                if kind == frames.FAILED:
                    table.router.on_failure(link.peer)
                request.on_frame(kind, edge, amount, payload)
            if table.actions:
                graph.client.perform()

    def on_message(self, link: Link, message: Message, call: int, attachment: Any) -> None:
        if not isinstance(message, Pong):
            unexpected(link, message)
        elif (graph := self.graphs.get(key_of(message.deployment))) is not None:
            if message.has_skipped:
                graph.table.router.on_skip(link.peer)
            graph.table.on_pong(link.peer, message.backlog)
            graph.client.perform()


def key_of(deployment: int) -> bytes:
    return frames.route_through(deployment, 0, ()).key[:4]


LOCAL: Final = Endpoint(CLIENT_ID, 1)
"""It serves the graphs whose controller is in this process."""
