"""Carries tensors between two actors that share a GPU.

The sender copies them into a *slab* of GPU memory, and records the slab's event. The receiver waits for that event,
copies them out, and hands the slab back. So no value depends on the sender staying alive. Sharing is slow, so
each slab is shared once and then reused.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from aiodag.tensors.carriers import Announce, Carrier
from aiodag.tensors.lanes import lane_for

_SMALLEST_SLAB = 1 << 20
_ALIGNMENT = 256


@dataclass(frozen=True)
class Slab:
    memory: torch.Tensor
    filled: Any
    """An event that both processes see."""


def new_slab(size: int) -> tuple[Slab, Any]:
    """A slab, and the handle with which another process opens it."""
    # An inference tensor could not be written to later, outside inference mode.
    with torch.inference_mode(False):
        slab = Slab(torch.empty(size, dtype=torch.uint8, device="cuda"), torch.cuda.Event(interprocess=True))
    slab.filled.record()
    return slab, (reduce_tensor(slab.memory), slab.filled.ipc_handle())


def open_slab(handle: Any) -> Slab:
    (rebuild, arguments), event = handle
    memory = rebuild(*arguments)
    return Slab(memory, torch.cuda.Event.from_ipc_handle(memory.device, event))


class IpcCarrier(Carrier):
    def __init__(self) -> None:
        self.lane = lane_for("cuda")
        self._slabs: dict[int, Slab] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        """The sender's unused slabs, by size."""
        self._unshared: dict[int, Any] = {}
        """The handles of slabs that the receiver has not been told of."""

    def send(self, tensors: list[torch.Tensor], announce: Announce) -> None:
        spans, end = [], 0
        for tensor in tensors:
            spans.append((end, end + tensor.nbytes))
            end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        free = self._free[size := max(_SMALLEST_SLAB, 1 << (end - 1).bit_length())]
        if not free:
            number = len(self._slabs)
            self._slabs[number], self._unshared[number] = new_slab(size)
            free.append(number)
        slab = self._slabs[free[-1]]
        for tensor, (start, stop) in zip(tensors, spans, strict=True):
            slab.memory[start:stop].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        slab.filled.record()
        number = free.pop()
        announce((number, self._unshared.pop(number, None), spans), lambda: None)

    def receive(self, header: Any) -> list[torch.Tensor]:
        number, handle, spans = header
        if handle is not None:
            self._slabs[number] = open_slab(handle)
        slab = self._slabs[number]
        with self.lane.after(slab.filled):
            return [slab.memory[start:stop].clone() for start, stop in spans]

    def receipt(self, header: Any) -> int:
        return int(header[0])

    def on_receipt(self, receipt: int) -> None:
        self._free[len(self._slabs[receipt].memory)].append(receipt)
