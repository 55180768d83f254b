"""The thread that launches an actor's transfers and collectives, one at a time, in the sequencer's order.

It has a link of its own from the caller, so a `def` that blocks the actor's loop holds up no transfer. Whatever may
block without end, which is forming a group or aborting one, gets a further thread that nothing waits for.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from aiodag.channels import frames, tcp
from aiodag.channels.failures import pack_failure, summarize
from aiodag.channels.link import read_frames
from aiodag.channels.sockets import keep_private
from aiodag.compiler.placement import Gpu, Placement
from aiodag.compiler.plan import Program
from aiodag.errors import CollectiveError
from aiodag.tensors import cuda_ipc
from aiodag.tensors.cuda_memory import SharedMemory
from aiodag.tensors.forming import Groups, form_groups
from aiodag.tensors.groups import start_abandonable
from aiodag.tensors.lanes import CPU, CudaLane, Lane, identify_gpu
from aiodag.tensors.outbox import Outbox
from aiodag.tensors.port import Port

logger = logging.getLogger("aiodag")

_STOP_SECONDS = 2.0


class Courier:
    def __init__(self, sock: socket.socket, on_failure: Callable[[], None]) -> None:
        """`on_failure` is called on the actor's loop after anything has failed, which may have been the GPU."""
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            tcp.tune(sock)
        self._socket = keep_private(sock)
        self._orders = read_frames(sock)
        self._outbox = Outbox(sock)
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._lanes: dict[str, Lane] = {"cpu": CPU}
        self._sample: SharedMemory | None = None
        self._ports: dict[int, Port] = {}
        self._closed_ports: dict[int, Port] = {}
        """Those whose shared memory their peers may still read."""
        self._given_up: set[int] = set()
        """Graphs that were disbanded before they had a port. That order takes another link, so it can come first."""
        self._closers: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._busy_with: int | None = None
        self._start_thread()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="aiodag courier", daemon=True)
        self._thread.start()

    def use_gpu(self) -> Gpu | None:
        """On the actor's thread. From now on, CUDA tensors travel to and from its current device."""
        if not torch.cuda.is_available():
            return None
        if "cuda" not in self._lanes:
            self._lanes["cuda"] = CudaLane()
        return identify_gpu(self._lanes["cuda"].device)

    async def open_port(
        self, graph: int, program: Program, placement: Placement, listeners: list[socket.socket]
    ) -> Port:
        def form() -> Groups:
            _make_new_threads_patient()
            try:
                return form_groups(program.place, placement, listeners, self._lanes)
            except Exception as error:
                raise CollectiveError(f"a process group could not be formed: {summarize(error)}") from error

        formed = start_abandonable(form, "aiodag-forming")
        try:
            groups = await asyncio.wrap_future(formed)
        except asyncio.CancelledError:
            formed.add_done_callback(_abort_unused)
            raise
        port = Port(graph, program, placement, groups, self._lanes, self._outbox, self._on_failure)
        with self._lock:
            self._ports[graph] = port
            is_given_up = graph in self._given_up
        if is_given_up:
            self.close_port(graph)
        return port

    def _serve(self) -> None:
        for kind, graph, question, number, payload in self._orders:
            with self._lock:
                port = self._ports.get(graph)
                self._busy_with = None if port is None or kind == frames.DRAIN else graph
            if kind == frames.UNSHARE:
                self._free(graph)
            elif question:
                self._answer(question, kind, port, payload)
            elif port is not None:
                port.on_order(kind, number, payload)
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                self._busy_with = port = None

    def _answer(self, question: int, kind: int, port: Port | None, payload: Any) -> None:
        answer = None
        try:
            if kind == frames.SHARE:
                self._sample = self._sample or cuda_ipc.share_sample(self._lanes["cuda"])
                answer = self._sample.handle
            elif kind == frames.MAP:
                cuda_ipc.check_sample(self._lanes["cuda"], payload)
            elif kind == frames.CONNECT and port is not None:
                port.connect_groups()
        except Exception as error:
            self._outbox.tell((frames.REPLY, 0, question, 1, pack_failure(error, "an actor's courier")))
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._on_failure)
        else:
            self._reply(question, answer)

    def _reply(self, question: int, answer: Any = None) -> None:
        self._outbox.tell((frames.REPLY, 0, question, 0, pickle.dumps(answer)))

    def stop_port(self, graph: int, question: int) -> None:
        """From any thread."""
        if port := self._ports.get(graph):
            port.stop()
        self._reply(question)

    def close_port(self, graph: int, question: int = 0) -> None:
        """From any thread, and it never waits. The question is answered once the graph's groups have been aborted."""
        with self._lock:
            # Neither Gloo in the middle of a message nor NCCL while it connects can be woken. So that thread is left
            # behind, and another takes the next order.
            if self._busy_with == graph:
                self._busy_with = None
                self._start_thread()
            if port := self._ports.pop(graph, None):
                port.stop()
                if question:
                    self._closed_ports[graph] = port
                self._in_a_thread(port.close, question)
            else:
                self._given_up.add(graph)
        if question and not port:
            self._reply(question)

    def _free(self, graph: int) -> None:
        with self._lock:
            if (port := self._closed_ports.pop(graph, None)) and port.shares_memory:
                self._in_a_thread(port.free)

    def _in_a_thread(self, close: Callable[[], None], question: int = 0) -> threading.Thread:
        def run() -> None:
            try:
                close()
            except Exception as error:  # The question stays open, so the caller restarts this actor if it must.
                logger.error("a graph's transports could not be closed: %s", summarize(error))
            else:
                if question:
                    self._reply(question)

        thread = threading.Thread(target=run, name="aiodag closing", daemon=True)
        thread.start()
        self._closers = [*filter(threading.Thread.is_alive, self._closers), thread]
        return thread

    async def wait_for_ports(self) -> None:
        while self._ports or self._closed_ports:
            await asyncio.sleep(0.005)

    def stop(self) -> None:
        """It frees all that it can in a few seconds, because an inline or attached actor's process lives on."""
        ports = [*self._ports.copy().values(), *self._closed_ports.copy().values()]
        for graph in list(self._ports):
            self.close_port(graph)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._outbox.close()
        threads = [self._thread, *self._closers]

        def finish() -> None:
            for thread in threads:
                thread.join()
            for port in ports:
                port.free()
            if self._sample is not None:
                self._sample.close()

        self._in_a_thread(finish).join(_STOP_SECONDS)
        self._socket.close()


def _abort_unused(formed: Future[Groups]) -> None:
    """Nothing has run on them, so it is quick."""
    groups = {} if formed.exception() else formed.result()
    while groups:
        groups.popitem()[1].abort()


def _make_new_threads_patient() -> None:
    """Gloo's thread spins on a lock. If it preempted the lock's holder when it woke, it would waste a time slice."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
