"""The engine holds a worker's graphs and its links to peers, and finds the request that each frame is about."""

from __future__ import annotations

import functools
import logging
import socket
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Final

from aiodag.compiler.program import CLIENT, Call, OpKind, Program
from aiodag.graph.skipping import first_not_skipped
from aiodag.protocol import frames, messages
from aiodag.serialization.failures import summarize
from aiodag.transport.link import Link, unexpected
from aiodag.worker.engine import barriers
from aiodag.worker.engine.batcher import Batcher, BatchOp
from aiodag.worker.engine.coroutine_ops import CoroutineOp
from aiodag.worker.engine.graphs import LoadedGraph
from aiodag.worker.engine.invoker import Invoker
from aiodag.worker.engine.markers import QueueMarker
from aiodag.worker.engine.ops import DefOp, Op
from aiodag.worker.engine.runs import LinkedRoute, Run
from aiodag.worker.engine.scheduler import Scheduler
from aiodag.worker.engine.stream_ops import StreamOp

_MOST_ROUTES: Final = 4096


class Engine:
    def __init__(self, scheduler: Scheduler, invoker: Invoker) -> None:
        self.scheduler = scheduler
        self.invoker = invoker
        self.peers: dict[int, Link] = {}
        self.graphs: dict[int, LoadedGraph] = {}
        self._routes: dict[bytes, tuple[LoadedGraph, LinkedRoute]] = {}
        self._communicators: dict[int, deque[Any]] = {}
        """Each graph has its two latest communicators. The older one is stopped, and stands for all earlier epochs."""
        self._closed_link: Link
        """It stands for every peer that has died."""
        self._changes: deque[Callable[[], object]] = deque()
        self._batchers: weakref.WeakValueDictionary[Hashable, Batcher] = weakref.WeakValueDictionary()

    def change(self, function: Callable[..., object], *arguments: Any) -> None:
        """The control thread makes its changes through this, and does not wait for them.

        They take effect before any frame that depends on them, because such a frame has a route that is new here.
        """
        self._changes.append(functools.partial(function, *arguments))
        self.scheduler.reactor.post(self._apply_changes)

    def _apply_changes(self) -> None:
        while self._changes:
            self._changes.popleft()()

    def load(self, program: Program, call_timeout: float | None) -> LoadedGraph:
        """Any thread may call it. The graph gets no frames until it has been added."""
        graph = LoadedGraph(program, call_timeout, self.scheduler, self.invoker, self.peers)
        graph.ops += [self._op_for(call, graph) for call in program.calls]
        return graph

    def _op_for(self, call: Call, graph: LoadedGraph) -> Op:
        own = first_not_skipped if call.is_choice else barriers.take_part if call.collective else None
        method, batcher = own or self.invoker.method(call.method), None
        if call.batching:
            form = (call.method, len(call.args), frozenset(call.kwargs))
            batcher = self._batchers.setdefault(form, Batcher(self.scheduler, call, method))
        if call.op is OpKind.STREAM:
            return StreamOp(call, graph, method, batcher)
        if batcher is not None:
            return BatchOp(call, graph, method, batcher)
        return (DefOp if call.op is OpKind.DEF else CoroutineOp)(call, graph, method)

    def add_graph(self, deployment: int, graph: LoadedGraph) -> None:
        self.graphs[deployment] = graph

    def remove_graph(self, deployment: int) -> None:
        self._routes.clear()
        self._communicators.pop(deployment, None)
        if graph := self.graphs.pop(deployment, None):
            graph.close()

    def remove_graphs(self) -> None:
        for deployment in list(self.graphs):
            self.remove_graph(deployment)

    def close(self) -> None:
        self._apply_changes()  # One of them may hold a socket.
        self.scheduler.reactor.close()

    def add_communicator(self, deployment: int, communicator: Any) -> None:
        self._routes.clear()
        self._communicators.setdefault(deployment, deque(maxlen=2)).appendleft(communicator)
        if graph := self.graphs.get(deployment):
            graph.table.drop_accounts(lambda account: account[2] != communicator.epoch)

    def add_peer(self, peer: int, sock: socket.socket) -> None:
        connect = self.scheduler.reactor.connect
        self.peers[peer] = connect(sock, self._on_lost, peer=peer, on_frame=self._on_frame, on_message=self._on_message)

    def remove_peer(self, peer: int) -> None:
        if link := self.peers.get(peer):
            link.shut_down()

    def _on_lost(self, link: Link, error: Exception | None) -> None:
        if error is not None:
            logging.getLogger("aiodag").error("an actor stops, because one of its links failed", exc_info=error)
            self.scheduler.control.tell(messages.Fatal(f"one of its links failed with {summarize(error)}"))
        if self.peers.get(link.peer) is link:
            self._closed_link = self.peers.pop(link.peer)
            self._routes.clear()
            self.scheduler.control.tell(messages.PeerLost(link.peer))
            for graph in self.graphs.values():
                graph.table.on_peer_lost(link.peer)
                graph.perform()

    def _on_frame(self, link: Link, kind: int, key: bytes, request: int, edge: int, amount: int, payload: Any) -> None:
        if (found := self._routes.get(key) or self._resolve(key)) is None:
            return  # Its graph has been closed.
        graph, route = found
        if not request:
            graph.table.on_credit((edge, link.peer, route.epoch), amount)
            return
        if (run := graph.table.requests.get(request)) is None:
            if kind in (frames.CREDIT, frames.CLOSE):
                return
            run = Run(graph.table, request, route, graph.constants.copy())
        if route.communicator is not None and kind <= frames.END and edge in route.communicator.receivers:
            deliver = functools.partial(graph.handlers[kind], run, link, edge, amount)
            route.communicator.receivers[edge].on_frame(link, kind, payload, deliver)
        elif kind == frames.VALUE:
            graph.on_value(run, link, edge, amount, payload)
        else:
            graph.handlers[kind](run, link, edge, amount, payload)

    def _resolve(self, key: bytes) -> tuple[LoadedGraph, LinkedRoute] | None:
        self._apply_changes()
        route = LinkedRoute(key)
        if (graph := self.graphs.get(route.deployment)) is None:
            return None
        for place in (CLIENT, *graph.program.neighbours):
            route.links[place] = self.peers.get(route.peers[place]) or self._closed_link
        route.communicator = self._communicator(route.deployment, route.epoch)
        for edge in graph.program.edges:
            if edge.sender == graph.program.place != edge.receiver:
                link = route.links[edge.receiver]
                route.senders[edge.number] = (
                    route.communicator.sender(edge.number, link) if route.communicator else link
                )
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        return self._routes.setdefault(key, (graph, route))

    def _communicator(self, deployment: int, epoch: int) -> Any:
        known = self._communicators.get(deployment)
        return known and known[0 if known[0].epoch == epoch else -1]

    def _on_message(self, link: Link, message: messages.Message, *_: object) -> None:
        match message:
            case messages.Verdict():
                barriers.on_verdict(message)
            case messages.Ping():
                self._apply_changes()
                if graph := self.graphs.get(message.deployment):
                    QueueMarker(graph, link, message)
            case messages.DropStates():
                if graph := self.graphs.get(message.deployment):
                    graph.states.drop(message.sequence)
            case messages.TensorReport():
                if communicator := self._communicator(message.deployment, message.epoch):
                    communicator.on_report(message)
            case _:
                unexpected(link, message)
