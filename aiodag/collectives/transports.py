"""A tensor transport moves tensors' bytes along one edge. The rest of a value takes the link, as on any edge.

The tensors of a value are captured side by side in one buffer, so that any number of them is one transfer.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from aiodag.collectives.devices import Completion, TransferStream
from aiodag.collectives.groups import Group

Launch = Callable[[], None]
"""The sender's communication thread calls this in its turn."""
Announce = Callable[[Any, Launch, Completion | None], None]
"""It has the receiver call `receive` with this header, in the same turn. It first waits for the completion, if any."""
Spans = list[tuple[int, int]]
"""Spans say where each tensor starts and stops in a buffer."""

_ALIGNMENT = 256


def lay_out(tensors: list[torch.Tensor], start: int = 0) -> Spans:
    spans = []
    for tensor in tensors:
        start = -(-start // _ALIGNMENT) * _ALIGNMENT
        spans.append((start, start := start + tensor.nbytes))
    return spans


def capture(tensors: list[torch.Tensor], buffer: torch.Tensor, spans: Spans) -> None:
    for tensor, (start, stop) in zip(tensors, spans, strict=True):
        buffer[start:stop].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


class TensorTransport(abc.ABC):
    stream: TransferStream

    def takes(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.stream.device.type

    def make_room(self, tensors: list[torch.Tensor]) -> bool:
        """The sender's thread calls it just before `send`. If it gives False, the tensors must take the link."""
        return True

    @abc.abstractmethod
    def send(self, tensors: list[torch.Tensor], announce: Announce) -> None:
        """The sender's thread calls it. The tensors are captured before this returns."""

    @abc.abstractmethod
    def receive(self, header: Any) -> list[torch.Tensor]:
        """The receiver's communication thread calls it. Gives each tensor's bytes, once all have arrived."""

    def receipt(self, header: Any) -> int | None:  # noqa: B027
        """Gives what the sender's `on_receipt` must be given once `receive` has returned, if anything."""

    def on_receipt(self, receipt: int) -> None:
        raise AssertionError("this transport gives no receipts")


class GroupTransport(TensorTransport):
    """It uses a process group of the edge's two actors."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._peer = 1 - group.rank
        self.stream = group.stream

    def send(self, tensors: list[torch.Tensor], announce: Announce) -> None:
        spans = lay_out(tensors)
        buffer = self.stream.empty([spans[-1][1]])
        if buffer.is_cuda:
            capture(tensors, buffer, spans)
            announce(spans, lambda: self._launch(buffer), self.stream.completion())
            return
        # The announcement follows the allocation, which can fail. It precedes the copy, so that the two overlap.
        filled: Future[torch.Tensor] = Future()
        announce(spans, lambda: self._launch(filled.result()), None)
        try:
            capture(tensors, buffer, spans)
            filled.set_result(buffer)
        except Exception as error:
            filled.set_exception(error)

    def _launch(self, buffer: torch.Tensor) -> None:
        with self.stream.running():
            self._group.send(buffer, self._peer)

    def receive(self, header: Spans) -> list[torch.Tensor]:
        with self.stream.running():
            self._group.receive(buffer := self.stream.empty([header[-1][1]]), self._peer)
            # Several are copied out, or a small one that is kept would hold the memory of all.
            return [buffer] if len(header) == 1 else [self.stream.copy_of(buffer[start:stop]) for start, stop in header]
