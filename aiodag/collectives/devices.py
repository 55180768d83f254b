"""A transfer stream is where transfers run beside an actor's own work. On a GPU it is a CUDA stream.

A tensor enters it only once the tensor is complete, and leaves it only once the tensor is complete again. So no CUDA
stream ever waits for another stream or another process, and nothing that dies can leave one waiting.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence

import torch

from aiodag.compiler.placement import Gpu
from aiodag.transport.buffers import pool

Completion = Callable[[], None]
"""It waits, on any thread, for the work that the actor had queued when it was made, and for nothing later."""

_POOLED_FROM = 256 << 10


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Gives a view of a contiguous tensor. As bytes, every dtype can travel on every backend."""
    return tensor.view(-1).view(torch.uint8)


class TransferStream:
    device = torch.device("cpu")

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        with torch.inference_mode(False):  # The communication thread, which is not in that mode, writes to it.
            size = math.prod(shape) * dtype.itemsize
            if self.device.type == "cpu" and size >= _POOLED_FROM:
                return torch.frombuffer(pool.take(size), dtype=dtype).view(shape)
            return torch.empty(shape, dtype=dtype, device=self.device)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Makes a contiguous copy on this stream's device."""
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor.detach())

    def completion(self) -> Completion | None:
        """The actor's thread calls it. Gives None if this device never queues work."""

    def enter_thread(self) -> None:
        """One of aiodag's threads calls it before it touches the device."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """It is for aiodag's threads. The work that is queued inside has ended on return."""
        yield

    def adopt(self, tensor: torch.Tensor) -> None:
        """The actor's thread calls it before it uses a tensor that the communication thread made."""


CPU = TransferStream()


class CudaTransferStream(TransferStream):
    def __init__(self) -> None:
        """Make it on a thread whose current device is the one that the actor's constructor chose."""
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._cuda_stream = torch.cuda.Stream(self.device, priority=-1)

    def completion(self) -> Completion:
        event = torch.cuda.current_stream(self.device).record_event()

        def wait() -> None:
            self.enter_thread()
            event.synchronize()

        return wait

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)  # Even a wait would otherwise make a context on device 0.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.enter_thread()
        try:
            with torch.cuda.stream(self._cuda_stream):
                yield
        finally:
            self._cuda_stream.synchronize()

    def adopt(self, tensor: torch.Tensor) -> None:
        # Once freed, its memory would otherwise go to the next transfer while the actor's kernels still read it.
        tensor.record_stream(torch.cuda.current_stream(self.device))


def identify_gpu(device: torch.device) -> Gpu:
    return Gpu(str(torch.cuda.get_device_properties(device).uuid), os.environ.get("NCCL_HOSTID"))
