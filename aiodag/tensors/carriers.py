"""A carrier moves tensors' bytes along one edge. The rest of a value takes the link, as on any edge."""

from __future__ import annotations

import abc
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from aiodag.tensors.groups import Group
from aiodag.tensors.lanes import Lane, as_bytes

Launch = Callable[[], None]
"""What the sender's courier does in its turn."""
Announce = Callable[[Any, Launch], None]
"""Has the receiver's courier call `receive` with this header, in the same turn."""


class Carrier(abc.ABC):
    lane: Lane

    def takes(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.lane.device

    @abc.abstractmethod
    def send(self, tensors: list[torch.Tensor], announce: Announce) -> None:
        """On the sender's own thread. The tensors are captured before this returns."""

    @abc.abstractmethod
    def receive(self, header: Any) -> list[torch.Tensor]:
        """On the receiver's courier. Gives each tensor's bytes, once all have arrived."""

    @abc.abstractmethod
    def receipt(self, header: Any) -> int | None:
        """What the sender's `on_receipt` must be given once `receive` has returned, if anything."""

    @abc.abstractmethod
    def on_receipt(self, receipt: int) -> None: ...


class GroupCarrier(Carrier):
    """Over a process group of the edge's two actors."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._peer = 1 - group.rank
        self.lane = group.lane

    def send(self, tensors: list[torch.Tensor], announce: Announce) -> None:
        copies = [self.lane.room_for(tensor) for tensor in tensors]
        filled: Future[Any] = Future()

        def launch() -> None:
            with self.lane.after(filled.result()):
                for copy in copies:
                    self._group.finish(self._group.backend.send([as_bytes(copy)], self._peer, 0))

        # After what can fail, but before the copying, so that the turn is agreed on meanwhile.
        announce([copy.nbytes for copy in copies], launch)
        try:
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor.detach())
            filled.set_result(self.lane.mark())
        except Exception as error:
            filled.set_exception(error)

    def receive(self, header: list[int]) -> list[torch.Tensor]:
        with self.lane.after(None):
            buffers = [self.lane.empty([size], torch.uint8) for size in header]
            for buffer in buffers:
                self._group.finish(self._group.backend.recv([buffer], self._peer, 0))
        return buffers

    def receipt(self, header: Any) -> None:
        """The sender's copies are its own to free."""

    def on_receipt(self, receipt: int) -> None:
        raise AssertionError("a process group gives no receipts")
