"""A lane is where a transfer runs beside an actor's own work: for the CPU just a thread, for a GPU also a stream."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from aiodag.channels.pool import pool

_POOLED_FROM = 256 << 10


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor. As bytes, every dtype can travel on every backend."""
    return tensor.view(-1).view(torch.uint8)


class Lane:
    device = "cpu"

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if (size := math.prod(shape) * dtype.itemsize) < _POOLED_FROM:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(pool.take(size), dtype=dtype).view(shape)

    def room_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a contiguous copy."""
        with torch.inference_mode(False):  # The courier, which is not in that mode, writes to it.
            return self.empty(tensor.shape, tensor.dtype)

    def mark(self) -> Any:
        """On the actor's thread: stands for all that it has asked of the device so far."""

    @contextlib.contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        """On the courier's thread: what runs inside comes after `mark`, and has ended on return."""
        yield

    def follow(self, work: Any) -> None:
        """Wait for a process group's work in whatever way is quicker than asking the work itself."""

    def adopt(self, tensor: torch.Tensor) -> None:
        """On the actor's thread, before it uses a tensor that the courier made."""


class CudaLane(Lane):
    """Every wait is for one event, never for the whole device."""

    device = "cuda"

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda")

    def mark(self) -> Any:
        return torch.cuda.current_stream().record_event()

    @contextlib.contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            if mark is not None:
                self._stream.wait_event(mark)
            yield
            self._stream.record_event().synchronize()

    def follow(self, work: Any) -> None:
        work.wait()  # This only makes the stream wait.
        self._stream.record_event().synchronize()

    def adopt(self, tensor: torch.Tensor) -> None:
        # Once freed, its memory would otherwise go to the next transfer while the actor's kernels still read it.
        tensor.record_stream(torch.cuda.current_stream())


@functools.cache
def lane_for(device: str) -> Lane:
    return CudaLane() if device == "cuda" else Lane()
