"""One graph's transfers and collectives on one actor.

Agree, then launch: the actor *stages* an operation under a ticket, and sends the caller's sequencer an OFFER.
The sequencer answers each ticket once, to the courier, which launches operations in the order of those answers.
Only an answer unstages one, so whatever is cancelled meanwhile, all ranks launch it or none does.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import pickle
import socket
from collections.abc import Callable, Mapping
from typing import Any

import torch

from aiodag.channels import frames
from aiodag.channels.failures import summarize
from aiodag.channels.link import Link
from aiodag.channels.tensors import dtype_name, is_dense, readable
from aiodag.compiler.placement import Placement
from aiodag.compiler.plan import Call, Program
from aiodag.errors import CollectiveError
from aiodag.graph.skipping import SKIP
from aiodag.tensors.carriers import Carrier, GroupCarrier, Launch
from aiodag.tensors.collectives import run_round
from aiodag.tensors.cuda_ipc import IpcCarrier
from aiodag.tensors.edges import Inlet, TensorLink
from aiodag.tensors.groups import Group, open_store
from aiodag.tensors.lanes import lane_for

Groups = dict[tuple[str, tuple[int, ...]], Group]
"""By backend, and the places of their ranks."""


def form_groups(place: int, placement: Placement, listeners: list[socket.socket]) -> Groups:
    """Blocks. Every actor takes the groups in one order, so none waits for a rank that waits for it."""
    groups = {}
    for setup in placement.groups:
        if place in setup.places:
            rank = setup.places.index(place)
            store = open_store((setup.addresses[0], setup.port), None if rank else listeners.pop(0))
            for backend in setup.backends:
                groups[backend, setup.places] = Group(backend, store, rank, len(setup.places), setup.addresses[rank])
    return groups


class Port:
    def __init__(self, graph: int, program: Program, placement: Placement, groups: Groups, caller: Link) -> None:
        self._graph = graph
        self._program = program
        self._groups = groups
        self._caller = caller
        self._loop = asyncio.get_running_loop()
        self._tickets = itertools.count()
        self._staged: dict[int, Callable[[Any], None]] = {}
        self._broken = False
        self._carriers: dict[int, Carrier] = {}
        self._links: dict[int, Link] = {}
        self.inlets: dict[int, Inlet] = {}
        for edge in program.edges:
            if transport := placement.transports.get(edge.number):
                pair = tuple(sorted((edge.sender, edge.receiver)))
                carrier = IpcCarrier() if transport == "cuda_ipc" else GroupCarrier(groups[transport, pair])
                self._carriers[edge.number] = carrier
                if edge.receiver == program.place:
                    self.inlets[edge.number] = Inlet()

    def connect(self, links: Mapping[int, Link]) -> dict[int, TensorLink]:
        """`links` is by place. Gives the sending end of each edge that has a carrier."""
        ends = {}
        for edge in self._program.edges:
            if edge.number in self.inlets:
                self._links[edge.number] = links[edge.sender]
            elif carrier := self._carriers.get(edge.number):
                announce = functools.partial(self._announce, edge.number)
                ends[edge.number] = TensorLink(links[edge.receiver], carrier, announce)
        return ends

    def _announce(self, edge: int, header: Any, launch: Launch) -> None:
        # Pickled apart, because the caller passes it on unread and need not have torch.
        self._stage(0, ("send", edge, pickle.dumps(header)), lambda _: launch())

    def _stage(self, request: int, offer: Any, launch: Callable[[Any], None]) -> None:
        ticket = next(self._tickets)
        self._staged[ticket] = launch
        self._caller.send(frames.OFFER, self._graph, request, ticket, pickle.dumps(offer))
        self._caller.flush()

    def on_receipt(self, edge: int, receipt: int) -> None:
        if carrier := self._carriers.get(edge):
            carrier.on_receipt(receipt)

    async def take_part(self, call: Call, request: int, value: Any) -> Any:
        round = call.round
        assert round is not None
        offer: Any = None
        tensor = mark = None
        if value is SKIP:
            offer = "skip"
        elif not (value is None and round.operation == "broadcast" and call.number != round.calls[round.root or 0]):
            if not (isinstance(value, torch.Tensor) and is_dense(value, torch)):
                found = (
                    "a sparse, nested, quantized or meta tensor"
                    if isinstance(value, torch.Tensor)
                    else type(value).__name__
                )
                raise CollectiveError(f"{call.name} takes a dense tensor, but got {found}")
            value = readable(value)
            offer = (tuple(value.shape), dtype_name(value.dtype), value.device.type)
            lane = lane_for(value.device.type)
            tensor, mark = lane.room_for(value).copy_(value.detach()), lane.mark()
        outcome: asyncio.Future[torch.Tensor | None] = self._loop.create_future()

        def launch(agreed: bytes) -> None:
            if not agreed:
                self._on_loop(_resolve, outcome, SKIP)
                return
            shape, dtype, device = pickle.loads(agreed)
            group = self._groups["nccl" if device == "cuda" else "gloo", call.round_places]
            with group.lane.after(mark):
                own = group.lane.empty(shape, getattr(torch, dtype)) if tensor is None else tensor
                result = run_round(round, group, own)
            self._on_loop(_resolve, outcome, result)

        self._stage(request, ("round", call.number, offer), launch)
        if isinstance(result := await outcome, torch.Tensor):
            lane_for(result.device.type).adopt(result)
        return result

    def on_order(self, kind: int, number: int, payload: Any) -> None:
        """On the courier's thread. After a failure nothing is delivered: the caller fails the requests."""
        try:
            if kind == frames.RECEIVE:
                if not self._broken:
                    header = pickle.loads(payload)
                    self._on_loop(self._on_received, number, header, self._carriers[number].receive(header))
            elif (launch := self._staged.pop(number, None)) and kind == frames.GO and not self._broken:
                launch(payload)
        except Exception as error:
            if not self._broken:
                self._broken = True
                self._on_loop(self._caller.send, frames.BROKEN, self._graph, 0, 0, summarize(error))

    def _on_loop(self, callback: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _on_received(self, edge: int, header: Any, tensors: list[torch.Tensor]) -> None:
        if carrier := self._carriers.get(edge):
            if (receipt := carrier.receipt(header)) is not None:
                self._links[edge].send(frames.COPIED, self._graph, 0, edge, receipt)
            for tensor in tensors:
                carrier.lane.adopt(tensor)
            self.inlets[edge].on_tensors(tensors)

    def drain(self) -> None:
        """On the courier's thread, in its turn."""
        for group in [] if self._broken else list(self._groups.values()):
            group.drain()

    def disband(self) -> None:
        self._broken = True
        for group in self._groups.values():
            group.abort()
        self._staged.clear()
        self._carriers.clear()
        self._groups.clear()


def _resolve(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():
        future.set_result(result)
