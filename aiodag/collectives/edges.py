"""These are the two ends of an edge that has a tensor transport.

A value is pickled with its tensors left out of band. The pickle takes the link, followed by a message that says where
the tensors belong. Transfers on an edge keep their order, so the receiver pairs them with frames by counting.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from aiodag.collectives.transports import Announce, TensorTransport
from aiodag.protocol import frames, messages
from aiodag.serialization.tensors import host_bytes
from aiodag.serialization.values import Large, Packed, Packer
from aiodag.transport.link import Link
from aiodag.transport.streams import Address


class TensorSender:
    """It stands in for the link at the sending end. Values must be packed with its `packer`."""

    def __init__(self, link: Link, transport: TensorTransport, announce: Announce, where: tuple[int, int, int]) -> None:
        """`where` is the deployment, the epoch and the edge."""
        self._link = link
        self._transport = transport
        self._announce = announce
        self._report = functools.partial(messages.TensorsSent, *where)
        self.packer = Packer(transport.takes)

    def send(self, kind: int, route: bytes, request: int, edge: int = 0, amount: int = 0, packed: Packed = b"") -> int:
        send = functools.partial(self._link.send, kind, route, request, edge, amount)
        return self._split(send, packed) if kind == frames.VALUE else send(packed)

    def send_item(self, address: Address, packed: Packed) -> int:
        return self._split(functools.partial(self._link.send_item, address), packed)

    def _split(self, send: Callable[[Packed], int], packed: Packed) -> int:
        tensors: dict[int, torch.Tensor] = {}
        if isinstance(packed, Large):
            buffers = dict(enumerate(packed.buffers))
            tensors = {at: each for at, each in buffers.items() if isinstance(each, torch.Tensor)}
            if tensors and not self._transport.make_room(list(tensors.values())):
                buffers |= {at: host_bytes(tensor) for at, tensor in tensors.items()}
                tensors = {}
            packed = Large(packed.chunks, [each for at, each in buffers.items() if at not in tensors])
        size, positions = send(packed), None
        try:
            if tensors:
                self._transport.send(list(tensors.values()), self._announce)
            positions = list(tensors)
        finally:
            self._link.send(frames.MESSAGE, messages.encode(self._report(positions)), 0)
        return size + sum(tensor.nbytes for tensor in tensors.values())


class TensorReceiver:
    """It holds each frame, and those behind it, until the frame's tensors have arrived."""

    def __init__(self) -> None:
        self._frames: deque[tuple[Link, int, Any, Callable[[Any], None]]] = deque()
        self._positions: deque[list[int] | None] = deque()
        self._arrivals: deque[tuple[list[torch.Tensor], messages.Copied | None]] = deque()
        self._is_closed = False

    def on_frame(self, link: Link, kind: int, payload: Any, deliver: Callable[[Any], None]) -> None:
        self._frames.append((link, kind, payload, deliver))
        self._deliver()

    def on_positions(self, positions: list[int] | None) -> None:
        self._positions.append(positions)
        self._deliver()

    def on_tensors(self, tensors: list[torch.Tensor], receipt: messages.Copied | None) -> None:
        """The receipt goes back to the sender when the tensors' frame is delivered."""
        self._arrivals.append((tensors, receipt))
        self._deliver()

    def _deliver(self) -> None:
        while self._frames and not self._is_closed:
            link, kind, payload, deliver = self._frames[0]
            has_value = kind in (frames.VALUE, frames.ITEMS)
            if has_value and (not self._positions or (self._positions[0] and not self._arrivals)):
                return
            self._frames.popleft()
            if (positions := self._positions.popleft() if has_value else []) is None:
                continue  # The sender could not capture its tensors, and fails the request.
            tensors, receipt = self._arrivals.popleft() if positions else ([], None)
            if receipt is not None:
                link.send(frames.MESSAGE, messages.encode(receipt), 0)
            for at, tensor in zip(positions, tensors, strict=True):
                (payload[0] if kind == frames.ITEMS else payload).insert(1 + at, tensor)
            deliver(payload)
        if self._is_closed:
            self.close()

    def close(self) -> None:
        """From now on it drops whatever comes."""
        self._is_closed = True
        for held in (self._frames, self._positions, self._arrivals):
            held.clear()
