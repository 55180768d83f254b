"""One graph's transfers and collectives on one actor.

Agree, then launch: the actor *stages* an operation under a ticket, and sends the caller's sequencer an OFFER.
The sequencer answers each ticket once, to the courier, which launches operations in the order of those answers.
Only an answer unstages one, so whatever is cancelled meanwhile, all ranks launch it or none does.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import itertools
import pickle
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
from aiodag.tensors.forming import Groups, warm_up
from aiodag.tensors.lanes import CPU, Completion, Lane
from aiodag.tensors.outbox import Outbox


class Port:
    def __init__(
        self,
        graph: int,
        program: Program,
        placement: Placement,
        groups: Groups,
        lanes: Mapping[str, Lane],
        outbox: Outbox,
        on_failure: Callable[[], None],
    ) -> None:
        """`lanes` is by the type of device."""
        self._graph = graph
        self._program = program
        self._placement = placement
        self._groups = groups
        self._lanes = lanes
        self._outbox = outbox
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        """Delivering a value may unpack CUDA tensors, and only the actor's own context says that it has a GPU."""
        self._tickets = itertools.count()
        self._staged: dict[int, Callable[[Any], None]] = {}
        self._broken = False
        self._carriers: dict[int, Carrier] = {}
        self._links: dict[int, Link] = {}
        self.inlets: dict[int, Inlet] = {}
        for edge in program.edges:
            if transport := placement.transports.get(edge.number):
                is_ipc = transport == "cuda_ipc"
                carrier = IpcCarrier(lanes["cuda"]) if is_ipc else GroupCarrier(groups[transport, edge.ends])
                self._carriers[edge.number] = carrier
                if edge.receiver == program.place:
                    self.inlets[edge.number] = Inlet()
        self._ipc_carriers = [each for each in self._carriers.values() if isinstance(each, IpcCarrier)]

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

    def connect_groups(self) -> None:
        """On the courier's thread, in its turn: all of a GPU's NCCL operations need one order."""
        warm_up(self._groups, self._program, self._placement)

    def _announce(self, edge: int, header: Any, launch: Launch, completion: Completion | None) -> None:
        # Pickled apart, because the caller passes it on unread and need not have torch.
        self._stage(0, ("send", edge, pickle.dumps(header)), lambda _: launch(), completion)

    def _stage(self, request: int, offer: Any, launch: Callable[[Any], None], completion: Completion | None) -> None:
        if self._broken:
            return
        ticket = next(self._tickets)
        self._staged[ticket] = launch
        frame = (frames.OFFER, self._graph, request, ticket, pickle.dumps(offer))
        if completion is None:
            self._outbox.tell(frame)
        else:
            self._outbox.tell_after(completion, frame, self._break)

    def on_receipt(self, edge: int, receipt: int) -> None:
        if not self._broken:
            self._carriers[edge].on_receipt(receipt)

    async def take_part(self, call: Call, request: int, value: Any) -> Any:
        round = call.round
        assert round is not None
        offer: Any = None
        tensor = completion = None
        if value is SKIP:
            offer = "skip"
        elif not (value is None and round.operation == "broadcast" and call.number != round.calls[round.root or 0]):
            value = _dense(value, call)
            offer = (tuple(value.shape), dtype_name(value.dtype), value.device.type)
            if lane := self._lanes.get(value.device.type):  # The sequencer refuses any other device.
                tensor, completion = lane.copy_of(value), lane.completion()
        outcome: asyncio.Future[torch.Tensor | None] = self._loop.create_future()

        def launch(agreed: bytes) -> None:
            result = self._run_round(call, tensor, *pickle.loads(agreed)) if agreed else SKIP
            if not self._broken:
                self._on_loop(_resolve, outcome, result)

        self._stage(request, ("round", call.number, offer), launch, completion)
        if isinstance(result := await outcome, torch.Tensor):
            self._lanes[result.device.type].adopt(result)
        return result

    def _run_round(
        self, call: Call, tensor: torch.Tensor | None, shape: tuple[int, ...], dtype: str, device: str
    ) -> torch.Tensor | None:
        assert call.round is not None
        lane = self._lanes[device]
        with lane.running():
            own = lane.empty(shape, getattr(torch, dtype)) if tensor is None else tensor
            if group := self._groups.get(("gloo" if lane is CPU else "nccl", call.round_places)):
                return run_round(call.round, group, own)
            # Some ranks share a GPU, which NCCL refuses.
            result = run_round(call.round, self._groups["gloo", call.round_places], CPU.copy_of(own))
            return None if result is None else lane.copy_of(result)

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
            self._break(error)

    def _break(self, error: Exception) -> None:
        """It does not abort the groups. Their other ranks would take what an aborted kernel leaves for a result."""
        if not self._broken:
            self._broken = True
            self._outbox.tell((frames.BROKEN, self._graph, 0, 0, summarize(error)))
            self._on_loop(self._on_failure)

    def _on_loop(self, callback: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments, context=self._context)

    def _on_received(self, edge: int, header: Any, tensors: list[torch.Tensor]) -> None:
        if self._broken:
            return
        carrier = self._carriers[edge]
        if (receipt := carrier.receipt(header)) is not None:
            self._links[edge].send(frames.COPIED, self._graph, 0, edge, receipt)
        for tensor in tensors:
            carrier.lane.adopt(tensor)
        self.inlets[edge].on_tensors(tensors)

    def stop(self) -> None:
        """From any thread: launch and deliver nothing more."""
        self._broken = True

    def close(self) -> None:
        """After `stop`. It may block."""
        # An abort waits for the whole device, so the group whose kernel may be spinning goes first.
        for group in sorted(self._groups.values(), key=lambda group: not group.is_busy):
            group.abort()
        self._staged.clear()
        for carrier in self._ipc_carriers:
            carrier.close()

    @property
    def shares_memory(self) -> bool:
        return bool(self._ipc_carriers)

    def free(self) -> None:
        """Once every actor of the graph has closed its port or died. It may block."""
        for carrier in self._ipc_carriers:
            carrier.free()


def _dense(value: Any, call: Call) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise CollectiveError(f"{call.name} takes a dense tensor, but got {type(value).__name__}")
    if not is_dense(value, torch):
        raise CollectiveError(f"{call.name} takes a dense tensor, but got a sparse, nested, quantized or meta tensor")
    return readable(value)  # type: ignore[no-any-return]


def _resolve(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():
        future.set_result(result)
