"""The two ends of an edge that has a carrier.

A value is pickled with its tensors left out of band. The pickle takes the link, followed by a TENSORS frame that
says where they belong. Transfers on an edge keep their order, so the receiver pairs them with frames by counting.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from aiodag.channels import frames
from aiodag.channels.link import Link
from aiodag.channels.tensors import host_bytes
from aiodag.channels.values import Large, Packed, Packer
from aiodag.tensors.carriers import Announce, Carrier


class TensorLink:
    """Stands in for the link at the sending end. Values must be packed with its `packer`."""

    def __init__(self, link: Link, carrier: Carrier, announce: Announce) -> None:
        self._link = link
        self._carrier = carrier
        self._announce = announce
        self.packer = Packer(carrier.takes)
        self.send = link.send

    def send_value(self, kind: int, graph: int, request: int, edge: int, packed: Packed) -> int:
        tensors: dict[int, torch.Tensor] = {}
        if isinstance(packed, Large):
            buffers = dict(enumerate(packed.buffers))
            tensors = {at: each for at, each in buffers.items() if isinstance(each, torch.Tensor)}
            if tensors and not self._carrier.make_room(list(tensors.values())):
                buffers |= {at: host_bytes(tensor) for at, tensor in tensors.items()}
                tensors = {}
            packed = Large(packed.chunks, [each for at, each in buffers.items() if at not in tensors]).shrunk()
        size = self._link.send_value(kind, graph, request, edge, packed)
        places = None
        try:
            if tensors:
                self._carrier.send(list(tensors.values()), self._announce)
            places = dict.fromkeys(tensors)
        finally:
            self._link.send(frames.TENSORS, graph, request, edge, places)
        return size + sum(tensor.nbytes for tensor in tensors.values())

    def send_item(self, address: frames.Address, packed: Packed) -> int:
        return self.send_value(frames.ITEM, *address, packed)


class Inlet:
    """The receiving end. It holds each frame, and those behind it, until the frame's tensors have arrived."""

    def __init__(self) -> None:
        self._frames: deque[tuple[Callable[[Any], None] | None, int, Any]] = deque()
        self._arrivals: deque[list[torch.Tensor]] = deque()

    def on_frame(self, kind: int, payload: Any, deliver: Callable[[Any], None] | None) -> None:
        self._frames.append((deliver, kind, payload))
        self._deliver()

    def on_tensors(self, tensors: list[torch.Tensor]) -> None:
        self._arrivals.append(tensors)
        self._deliver()

    def _deliver(self) -> None:
        waiting = self._frames
        while waiting:
            deliver, kind, payload = waiting[0]
            if kind in (frames.VALUE, frames.ITEM):
                if len(waiting) < 2 or ((places := waiting[1][2]) and not self._arrivals):
                    return
                waiting.popleft()
                if places is None:
                    deliver = None  # The sender could not capture them, and fails the request.
                elif places:
                    payload = payload if isinstance(payload, list) else [payload]
                    for at, tensor in zip(places, self._arrivals.popleft(), strict=True):
                        payload.insert(1 + at, tensor)
            waiting.popleft()
            if deliver is not None:
                deliver(payload)
