"""Carries tensors between two actors that share a GPU.

The sender copies them into a *segment* of shared GPU memory, and announces them once that copy has ended. The
receiver copies them out, and sends a receipt. So no value depends on the sender staying alive. Sharing is slow, so
each segment is shared once and then reused.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import torch

from aiodag.collectives.cuda_memory import CudaDriverError, SharedMemory
from aiodag.collectives.devices import TransferStream
from aiodag.collectives.transports import Announce, Spans, TensorTransport, capture, lay_out
from aiodag.transport.buffers import round_up

_SMALLEST_SEGMENT = 8 << 20
_MOST_OF_THE_GPU = 1 / 16
"""The segments of one edge may take this much together."""
_SAMPLE_BYTES = 2 << 20
_SAMPLE_VALUE = 0xA5


@dataclass
class Segment:
    """Values fill it from the front, and it is empty again once all have been received."""

    memory: SharedMemory
    used: int = 0
    unreceived: int = 0


class IpcTransport(TensorTransport):
    def __init__(self, stream: TransferStream) -> None:
        self.stream = stream
        self._limit = torch.cuda.get_device_properties(stream.device).total_memory * _MOST_OF_THE_GPU
        self._own: list[Segment] = []
        self._mapped: dict[int, SharedMemory] = {}
        self._lock = threading.Lock()
        """Keeps memory from being closed under a copy."""
        self._closed = False

    def _find_room(self, tensors: list[torch.Tensor]) -> tuple[int, Spans] | None:
        for number, segment in enumerate(self._own):
            if (spans := lay_out(tensors, segment.used))[-1][1] <= segment.memory.size:
                return number, spans
        return None

    def make_room(self, tensors: list[torch.Tensor]) -> bool:
        with self._lock:
            if self._closed:
                return False
            if self._find_room(tensors):
                return True
            size = max(_SMALLEST_SEGMENT, round_up(lay_out(tensors)[-1][1]))
            if size + sum(each.memory.size for each in self._own) > self._limit:
                return False
            try:
                self._own.append(Segment(SharedMemory(self.stream.device, size)))
            except CudaDriverError:  # The GPU is full.
                return False
            return True

    def send(self, tensors: list[torch.Tensor], announce: Announce) -> None:
        with self._lock:
            self._check()
            room = self._find_room(tensors)
            assert room is not None
            number, spans = room
            segment = self._own[number]
            capture(tensors, segment.memory.bytes, spans)
            segment.used, segment.unreceived = spans[-1][1], segment.unreceived + 1
        announce((number, segment.memory.size, segment.memory.handle, spans), lambda: None, self.stream.completion())

    def receive(self, header: Any) -> list[torch.Tensor]:
        number, size, handle, spans = header
        with self._lock, self.stream.running():
            self._check()
            if number not in self._mapped:
                self._mapped[number] = SharedMemory(self.stream.device, size, handle)
            return [self.stream.copy_of(self._mapped[number].bytes[start:stop]) for start, stop in spans]

    def _check(self) -> None:
        if self._closed:
            raise ConnectionAbortedError("the edge's shared GPU memory was closed")

    def receipt(self, header: Any) -> int:
        return int(header[0])

    def on_receipt(self, receipt: int) -> None:
        segment = self._own[receipt]
        segment.unreceived -= 1
        if not segment.unreceived:
            segment.used = 0

    def close(self) -> None:
        """Stop, and unmap the sender's memory."""
        with self._lock:
            self._closed = True
        for memory in self._mapped.values():
            memory.close()

    def free(self) -> None:
        """Free the sender's memory, once both ends have closed or died."""
        with self._lock:
            self._closed = True
        if self._own:
            torch.cuda.synchronize(self.stream.device)  # A copy into a segment may still be queued.
        while self._own:
            self._own.pop().memory.close()


def share_sample(stream: TransferStream) -> SharedMemory:
    """Shares memory with known content, by which another process can try whether CUDA IPC works."""
    with stream.running():
        (sample := SharedMemory(stream.device, _SAMPLE_BYTES)).bytes.fill_(_SAMPLE_VALUE)
    return sample


def check_sample(stream: TransferStream, handle: bytes) -> None:
    with stream.running():
        sample = SharedMemory(stream.device, _SAMPLE_BYTES, handle)
        try:
            if sample.bytes[-1].item() != _SAMPLE_VALUE:
                raise CudaDriverError("the memory does not hold what the other process wrote")
        finally:
            sample.close()
