"""Process groups. NCCL and Gloo differ only in how one is made and aborted."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiodag.tensors.lanes import lane_for

_LIMIT = timedelta(minutes=30)
"""For one operation that all ranks have agreed on. It frees a thread that an abort has not woken."""
_FORMING = timedelta(minutes=10)
_GET_INTERFACE_ADDRESS = 0x8915
_UNUSED_TAG = 1
# NCCL's watchdog would otherwise end the process when a peer fails.
_NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
_environment_lock = threading.Lock()


def open_store(address: tuple[str, int], listener: socket.socket | None) -> Any:
    """Rank 0 serves on `listener`. Left to bind by itself, a TCPStore listens on every interface."""
    descriptor = None if listener is None else listener.detach()
    return dist.TCPStore(  # type: ignore[attr-defined]
        *address, None, listener is not None, _FORMING, wait_for_workers=False, master_listen_fd=descriptor
    )


def form_default_group(store: Any, rank: int, size: int, address: str, has_gpu: bool) -> None:
    """For an actor with ranks. Each sees only its own GPUs, so its local rank is 0."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    if interface := _interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def _interface_of(address: str) -> str | None:
    """The default group can be told only an interface. Left alone, it takes whatever the host's name resolves to."""
    if address.startswith("127."):
        return socket.if_indextoname(1)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


class Group:
    def __init__(self, backend: str, store: Any, rank: int, size: int, address: str) -> None:
        """Blocks until every rank has come. The default group is not touched."""
        self.rank = rank
        self.size = size
        self._is_nccl = backend == "nccl"
        self.lane = lane_for("cuda" if self._is_nccl else "cpu")
        store = dist.PrefixStore(backend, store)  # type: ignore[attr-defined]
        self.backend: Any = _nccl(store, rank, size) if self._is_nccl else _gloo(store, rank, size, address)
        self._aborted = False

    def finish(self, work: Any) -> None:
        """Return only if `work` has succeeded."""
        self.lane.follow(work)
        work.wait(_LIMIT)
        if self._aborted:
            raise ConnectionAbortedError("the process group was aborted")

    def drain(self) -> None:
        """Wait until every rank has finished all before, so that closing cuts no message in two."""
        if not self._is_nccl:
            with contextlib.suppress(RuntimeError):
                self.backend.barrier().wait(_LIMIT)

    def abort(self) -> None:
        """From any thread: make what waits on this rank fail. Every other rank must do the same."""
        if self._aborted:
            return
        self._aborted = True
        if self._is_nccl:
            self.backend.abort()
            return
        # Gloo's own abort does nothing, but a receive that times out closes its connections.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self.backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _gloo(store: Any, rank: int, size: int, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = _LIMIT
    options._threads = 1
    return gloo(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _LIMIT
    options.config.blocking = 0  # A blocking communicator cannot be aborted while it connects.
    with _environment_lock, _environment(_NCCL_SETTINGS):
        return nccl(store, rank, size, options)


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
