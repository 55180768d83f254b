"""Sets up torch.distributed's default group, for the methods of an actor with ranks."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import socket
from typing import Any

import torch
import torch.distributed as dist

from aiodag.collectives.devices import identify_gpu
from aiodag.collectives.groups import keep_nccl_on_loopback
from aiodag.compiler.placement import CONNECT_SECONDS
from aiodag.concurrency import start_abandonable
from aiodag.errors import CollectiveError
from aiodag.serialization.failures import summarize

_GET_INTERFACE_ADDRESS = 0x8915


def form_default_group(store: Any, rank: int, size: int, address: str, *, has_gpu: bool, is_local: bool) -> None:
    """Call it before the constructor. Each rank sees only its own GPUs, so its local rank is 0."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    if interface := _interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if has_gpu and is_local:
        keep_nccl_on_loopback()
    backend = "cpu:gloo,cuda:nccl" if has_gpu and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def connect_default_group(store: Any, rank: int, size: int) -> None:
    """Call it after the constructor, which may choose the device. A failure then fails the start, and no request."""
    if not (torch.cuda.is_available() and dist.is_initialized()):
        return
    device = torch.device("cuda", torch.cuda.current_device())
    store.set(f"aiodag/gpu/{rank}", repr(gpu := identify_gpu(device)))
    if len({store.get(f"aiodag/gpu/{each}") for each in range(size)}) < size:
        # NCCL refuses two ranks on one GPU of one host, so each poses as a host.
        os.environ["NCCL_HOSTID"] = f"{gpu.uuid}-{os.getpid()}"
        if not rank:
            message = "some ranks share a GPU, so NCCL joins them by sockets, which is slow. Give each num_gpus=1"
            logging.getLogger("aiodag").warning(message)

    def connect() -> None:
        torch.cuda.set_device(device)
        dist.all_reduce(probe := torch.ones(1, device=device))
        probe.item()

    connected = start_abandonable(connect, "aiodag connecting")
    try:
        connected.result(CONNECT_SECONDS)
    except Exception as error:
        cause = summarize(error) if connected.done() else f"it was still trying after {CONNECT_SECONDS:g} s"
        raise CollectiveError(f"NCCL could not connect on rank {rank}: {cause}") from error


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
