"""Process groups carry transfers and collectives. One thread runs a group's operations, and any may abort it."""

from __future__ import annotations

import abc
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiodag.collectives.devices import CPU, TransferStream

Operation = Callable[[Any], Any]
"""Starts an operation on one of torch's backends, and gives its Work."""


_LIMIT = timedelta(minutes=30)
"""This limits an operation that all ranks have agreed on. It frees a thread that an abort has not woken."""
_FORMING = timedelta(minutes=10)
_UNUSED_TAG = 1
_LONGEST_PAUSE = 1e-3
_NCCL_SETTINGS = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
"""With this, torch starts no watchdog. One would end the process when a peer fails, or else sleep for a minute."""
_environment_lock = threading.Lock()


def open_store(address: tuple[str, int], listener: socket.socket | None) -> Any:
    """Rank 0 serves on `listener`. Left to bind by itself, a TCPStore listens on every interface."""
    descriptor = None if listener is None else listener.detach()
    return dist.TCPStore(  # type: ignore[attr-defined]
        *address, None, listener is not None, _FORMING, wait_for_workers=False, master_listen_fd=descriptor
    )


def keep_nccl_on_loopback() -> None:
    """NCCL reads this once for the whole process, so it is only for actors that can never have a peer elsewhere."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", socket.if_indextoname(1))


class Group(abc.ABC):
    """The default group is not touched."""

    def __init__(self, rank: int, size: int, stream: TransferStream) -> None:
        self.rank = rank
        self.size = size
        self.stream = stream
        self.is_busy = False
        """It says whether an operation has been launched and has not succeeded."""
        self._backend: Any = None
        self._aborted = False

    @abc.abstractmethod
    def run(self, operation: Operation) -> None:
        """Return only once the operation has succeeded. Its tensors must be complete."""

    @abc.abstractmethod
    def abort(self) -> None:
        """End what runs on this rank, and free the group. It may block. Every other rank must do the same."""

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self.run(lambda backend: backend.send([tensor], peer, 0))

    def receive(self, tensor: torch.Tensor, peer: int) -> None:
        self.run(lambda backend: backend.recv([tensor], peer, 0))

    def _check(self) -> None:
        if self._aborted:
            raise ConnectionAbortedError("the process group was aborted")


class GlooGroup(Group):
    def __init__(self, store: Any, rank: int, size: int, address: str) -> None:
        """Blocks until every rank has come."""
        super().__init__(rank, size, CPU)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = _LIMIT
        options._threads = 1
        self._backend = gloo(dist.PrefixStore("gloo", store), rank, size, options)  # type: ignore[attr-defined]

    def run(self, operation: Operation) -> None:
        backend = self._backend  # Freeing it waits for this operation, so this thread must be the last to let go.
        self._check()
        operation(backend).wait(_LIMIT)
        self._check()

    def abort(self) -> None:
        self._aborted = True
        backend, self._backend = self._backend, None
        # Gloo's own abort does nothing, but a receive that times out closes its connections.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                backend.recv([CPU.empty([1])], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class NcclGroup(Group):
    """It connects in its first operations, which block their thread until every rank has come.

    Its communicators are of the blocking kind. On the other kind torch takes "in progress" for an error in `alltoall`,
    and cannot abort one that is connecting either.
    """

    def __init__(self, store: Any, rank: int, size: int, stream: TransferStream) -> None:
        super().__init__(rank, size, stream)
        self._store: Any = dist.PrefixStore("nccl", store)  # type: ignore[attr-defined]
        self._lock = threading.Lock()
        """NCCL must not be aborted while another thread is inside it."""
        self._unfinished: Any = None
        """Holds a failed operation's tensors, which its kernel may go on using until the abort."""

    def run(self, operation: Operation) -> None:
        with self._lock:
            self._check()
            if self._backend is None:
                self._backend = self._new_backend()
            self.is_busy = True
            work = operation(self._backend)
            self._unfinished = (operation, work)
            # Over NVLink a dead peer raises nothing, and the kernel spins. A wait in CUDA could never be ended.
            started = time.monotonic()
            while not work.is_completed():
                self._check()
                if (waited := time.monotonic() - started) > _LIMIT.total_seconds():
                    raise TimeoutError(f"an NCCL operation did not end within {_LIMIT}")
                time.sleep(min(waited / 16, _LONGEST_PAUSE))
            work.wait()  # It raises if the operation ended in an error.
            self._check()
            self.is_busy, self._unfinished = False, None

    def _new_backend(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options(is_high_priority_stream=True)
        options._timeout = _LIMIT
        options.config.blocking = 1
        with _environment_lock, _environment(_NCCL_SETTINGS):
            return nccl(self._store, self.rank, self.size, options)

    def abort(self) -> None:
        self._aborted = True
        with self._lock:
            if self._backend is not None:
                self.stream.enter_thread()
                self._backend.abort()
            self._backend = self._unfinished = self._store = None


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """A group reads these as it is made, and the user's own groups must not."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
