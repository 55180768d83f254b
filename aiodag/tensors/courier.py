"""The thread that launches an actor's transfers and collectives, one at a time, in the sequencer's order.

It has a link of its own from the caller, so a `def` that blocks the actor's loop holds up no transfer.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import sys
import threading
from concurrent.futures import Future

from aiodag.channels import frames
from aiodag.channels.failures import summarize
from aiodag.channels.link import Link, read_frames
from aiodag.channels.sockets import keep_private
from aiodag.compiler.placement import Placement
from aiodag.compiler.plan import Program
from aiodag.errors import CollectiveError
from aiodag.tensors.port import Groups, Port, form_groups

_DRAIN_SECONDS = 5.0


class Courier:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._socket = keep_private(sock)
        self._orders = read_frames(sock)
        self._ports: dict[int, Port] = {}
        self._lock = threading.Lock()
        self._busy_with: int | None = None
        self._start_thread()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="aiodag courier", daemon=True)
        self._thread.start()

    async def open_port(
        self, graph: int, program: Program, placement: Placement, listeners: list[socket.socket], caller: Link
    ) -> Port:
        # Forming cannot be interrupted, so it gets a thread that nothing waits for if a rank never comes.
        formed: Future[Groups] = Future()
        formed.set_running_or_notify_cancel()

        def form() -> None:
            _make_new_threads_patient()
            try:
                formed.set_result(form_groups(program.place, placement, listeners))
            except Exception as error:
                formed.set_exception(CollectiveError(f"a process group could not be formed: {summarize(error)}"))

        threading.Thread(target=form, name="aiodag-forming", daemon=True).start()
        port = self._ports[graph] = Port(graph, program, placement, await asyncio.wrap_future(formed), caller)
        return port

    def close_port(self, graph: int) -> None:
        with self._lock:
            port = self._ports.pop(graph, None)
            # Gloo never wakes an operation whose connection closes in the middle of a message. So the thread is left
            # to its timeout, and another takes the next order.
            if self._busy_with == graph:
                self._busy_with = None
                self._start_thread()
        if port is not None:
            port.disband()

    def _serve(self) -> None:
        for kind, graph, _, number, payload in self._orders:
            with self._lock:
                port = self._ports.get(graph)
                self._busy_with = None if port is None else graph
            if port is not None and kind == frames.CLOSE:
                port.drain()
            elif port is not None:
                port.on_order(kind, number, payload)
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                self._busy_with = port = None
            if kind == frames.CLOSE:
                self.close_port(graph)

    def close_port_soon(self, graph: int) -> None:
        """CLOSE does it, once what was agreed on is complete. This is in case a peer has died meanwhile."""
        if graph in self._ports:
            asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self.close_port, graph)

    async def wait_for_ports(self) -> None:
        while self._ports:
            await asyncio.sleep(0.005)

    def stop(self) -> None:
        for graph in list(self._ports):
            self.close_port(graph)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()


def _make_new_threads_patient() -> None:
    """Gloo's thread spins on a lock. If it preempted the lock's holder when it woke, it would waste a time slice."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
