"""The communication thread launches a worker's transfers and collectives, one at a time, in the coordinator's order.

It reads its orders from a socket of its own, so a `def` that blocks the actor's loop holds up no transfer. Forming a
group and aborting one may block without end, so each of those gets a further thread that nothing waits for.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch

from aiodag.collectives import cuda_ipc
from aiodag.collectives.communicator import Communicator, WorkerContext
from aiodag.collectives.cuda_memory import SharedMemory
from aiodag.collectives.devices import CPU, CudaTransferStream, identify_gpu
from aiodag.collectives.forming import Groups, form_groups
from aiodag.compiler.placement import Placement
from aiodag.compiler.program import Program
from aiodag.concurrency import start_abandonable
from aiodag.errors import CollectiveError
from aiodag.protocol import messages
from aiodag.serialization.failures import summarize
from aiodag.transport import tcp
from aiodag.transport.link import Link, read_messages
from aiodag.transport.sockets import keep_private

_STOP_SECONDS = 2.0


class CommunicationThread:
    def __init__(
        self,
        sock: socket.socket,
        control: Link,
        post: Callable[..., None],
        on_failure: Callable[[], None],
        has_gpu: bool,
    ) -> None:
        """Make it on a thread whose current device is the actor's. `post` makes a call on the actor's thread."""
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            tcp.tune(sock)
        self._socket = keep_private(sock)
        self._orders = read_messages(sock)
        self._context = WorkerContext(control, post, on_failure, {"cpu": CPU}, queue.SimpleQueue())
        self.gpu = None
        if has_gpu and torch.cuda.is_available():
            stream = self._context.streams["cuda"] = CudaTransferStream()
            self.gpu = identify_gpu(stream.device)
            threading.Thread(target=self._follow_events, name="aiodag-events", daemon=True).start()
        self._sample: SharedMemory | None = None
        self._open: dict[int, Communicator] = {}
        self._aborted: dict[int, Communicator] = {}
        """Peers may still read the GPU memory that these have shared."""
        self._closing: list[Future[None]] = []
        self._lock = threading.Lock()
        self._busy_with: int | None = None
        self._start_thread()

    @property
    def is_in_use(self) -> bool:
        return bool(self._open or self._aborted)

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="aiodag communication", daemon=True)
        self._thread.start()

    def _follow_events(self) -> None:
        """It is never joined, because a kernel may run for any time."""
        for offer_when_complete in iter(self._context.incomplete.get, None):
            offer_when_complete()
            del offer_when_complete  # It would keep an aborted communicator alive.

    async def form(
        self, order: messages.FormGroups, program: Program, placement: Placement, listeners: list[socket.socket]
    ) -> Communicator:
        def form() -> Groups:
            _keep_new_threads_from_preempting()
            try:
                return form_groups(program.place, placement, listeners, self._context.streams)
            except Exception as error:
                raise CollectiveError(f"a process group could not be formed: {summarize(error)}") from error

        formed = start_abandonable(form, "aiodag-forming")
        try:
            groups = await asyncio.wrap_future(formed)
        except asyncio.CancelledError:
            formed.add_done_callback(_abort_unused)
            raise
        self._open[order.epoch] = Communicator(order.deployment, order.epoch, program, placement, groups, self._context)
        return self._open[order.epoch]

    def _serve(self) -> None:
        for order, call, attachment in self._orders:
            epoch = getattr(order, "epoch", 0)
            with self._lock:
                communicator = self._open.get(epoch)
                self._busy_with = epoch if communicator else None
            if call:
                self._answer(order, call, communicator)
            elif isinstance(order, messages.FreeShared):
                self._free(order.epoch)
            elif communicator is not None:
                communicator.on_order(order, attachment)
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                self._busy_with = communicator = None

    def _answer(self, order: messages.Message, call: int, communicator: Communicator | None) -> None:
        result: Any = None
        try:
            match order:  # A Drain needs only its reply.
                case messages.TryCudaIpc(handle=None):
                    self._sample = self._sample or cuda_ipc.share_sample(self._context.streams["cuda"])
                    result = self._sample.handle
                case messages.TryCudaIpc(handle=bytes(handle)):
                    cuda_ipc.check_sample(self._context.streams["cuda"], handle)
                case messages.WarmUp() if communicator is not None:
                    communicator.warm_up()
        except Exception as error:
            self._context.control.refuse(call, error, "an actor's communication thread")
            self._context.on_failure()
        else:
            self._context.control.reply(call, result)

    def halt(self, epoch: int) -> None:
        if communicator := self._open.get(epoch):
            communicator.stop()

    def abort(self, epoch: int) -> Future[None]:
        """It never waits. The future is done once the epoch's groups have been aborted."""
        with self._lock:
            # Neither Gloo in the middle of a message nor NCCL while it connects can be woken. So that thread is left
            # behind, and another takes the next order.
            if self._busy_with == epoch:
                self._busy_with = None
                self._start_thread()
            if communicator := self._open.pop(epoch, None):
                communicator.stop()
                self._aborted[epoch] = communicator
            return self._in_a_thread(communicator.close if communicator else lambda: None)

    def _free(self, epoch: int) -> None:
        with self._lock:
            if (communicator := self._aborted.pop(epoch, None)) and communicator.shares_memory:
                self._in_a_thread(communicator.free)

    def _in_a_thread(self, close: Callable[[], None]) -> Future[None]:
        closing = start_abandonable(close, "aiodag closing")
        self._closing = [*(each for each in self._closing if not each.done()), closing]
        return closing

    def stop(self) -> None:
        """It frees all that it can in a few seconds, because an inline or attached actor's process lives on."""
        for epoch in list(self._open):
            self.abort(epoch)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._context.incomplete.put(None)

        def finish() -> None:
            self._thread.join()
            wait(self._closing)
            for communicator in list(self._aborted.values()):
                communicator.free()
            if self._sample is not None:
                self._sample.close()

        wait([start_abandonable(finish, "aiodag closing")], _STOP_SECONDS)
        self._socket.close()


def _abort_unused(formed: Future[Groups]) -> None:
    """Nothing has run on these groups, so it is quick."""
    groups = {} if formed.exception() else formed.result()
    while groups:
        groups.popitem()[1].abort()


def _keep_new_threads_from_preempting() -> None:
    """Gloo's thread spins on a lock. If it preempted the lock's holder when it woke, it would waste a time slice."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
