"""A communicator carries one graph's transfers and collectives on one worker, for one epoch.

The ranks first agree, and then launch. The worker stages an operation under a ticket, and offers it to the coordinator.
The coordinator answers each ticket once, to the communication thread, which launches operations in the order of those
answers. Only an answer unstages an operation. So whatever is cancelled meanwhile, all ranks launch it or none does.

An operation is offered only once its tensor is complete. If it were offered while its kernels are queued, the thread
would wait for that tensor while later ones that are ready stand behind it.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import pickle
import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from aiodag.collectives.cuda_ipc import IpcTransport
from aiodag.collectives.devices import CPU, Completion, TransferStream
from aiodag.collectives.edges import TensorReceiver, TensorSender
from aiodag.collectives.forming import Groups, warm_up
from aiodag.collectives.operations import run_collective
from aiodag.collectives.transports import GroupTransport, Launch, TensorTransport
from aiodag.compiler.placement import Placement
from aiodag.compiler.program import Call, Program
from aiodag.errors import CollectiveError
from aiodag.graph.skipping import SKIP
from aiodag.protocol import messages
from aiodag.protocol.messages import Message, TensorSpec, Verdict
from aiodag.serialization.failures import summarize
from aiodag.serialization.tensors import dtype_name, is_dense, readable
from aiodag.transport.link import Link
from aiodag.transport.streams import Sender

_tickets = itertools.count(-1, -1)
"""Barriers count upwards, and the coordinator must be able to tell all of a request's arrivals apart."""


@dataclass(frozen=True)
class WorkerContext:
    control: Link
    post: Callable[..., None]
    """It makes a call on the actor's thread, whose context says whether CUDA tensors may be unpacked."""
    on_failure: Callable[[], None]
    """It is called after anything has failed, because the cause may have been the GPU."""
    streams: dict[str, TransferStream]
    """They are keyed by the type of device."""
    incomplete: queue.SimpleQueue[Callable[[], None] | None]
    """A thread calls these in their order. Each waits for the GPU, and then makes its offer."""


class Communicator:
    def __init__(
        self, deployment: int, epoch: int, program: Program, placement: Placement, groups: Groups, worker: WorkerContext
    ) -> None:
        self.epoch = epoch
        self.receivers: dict[int, TensorReceiver] = {}
        self.warm_up = functools.partial(warm_up, groups, program, placement)
        self._deployment = deployment
        self._groups = groups
        self._worker = worker
        self._staged: dict[int, Callable[[Verdict], None]] = {}
        self._is_stopped = False
        self._transports: dict[int, TensorTransport] = {}
        for edge in program.edges:
            if name := placement.transports.get(edge.number):
                self._transports[edge.number] = (
                    IpcTransport(worker.streams["cuda"])
                    if name == "cuda_ipc"
                    else GroupTransport(groups[name, edge.ends])
                )
                if edge.receiver == program.place:
                    self.receivers[edge.number] = TensorReceiver()
        self._ipc = [each for each in self._transports.values() if isinstance(each, IpcTransport)]
        self.shares_memory = bool(self._ipc)

    def sender(self, edge: int, link: Link) -> Sender:
        """Gives what to send this edge's values with. `link` leads to its receiver."""
        if (transport := self._transports.get(edge)) is None:
            return link
        announce = functools.partial(self._announce, edge)
        return TensorSender(link, transport, announce, (self._deployment, self.epoch, edge))

    def _announce(self, edge: int, header: Any, launch: Launch, completion: Completion | None) -> None:
        offer = messages.OfferTransfer(self._deployment, self.epoch, edge, next(_tickets))
        self._stage(offer, pickle.dumps(header), lambda _: launch(), completion)

    def _stage(
        self,
        offer: messages.OfferTransfer | messages.Arrive,
        attachment: bytes,
        launch: Callable[[Verdict], None],
        completion: Completion | None,
    ) -> None:
        def make_offer() -> None:
            try:
                if completion is not None:
                    completion()
                self._worker.control.tell(offer, 0, attachment)
            except Exception as error:
                self._break(error)

        if not self._is_stopped:
            self._staged[offer.ticket] = launch
            if completion is None:
                make_offer()
            else:
                self._worker.incomplete.put(make_offer)

    def on_report(self, report: messages.TensorReport) -> None:
        if isinstance(report, messages.TensorsSent):
            self.receivers[report.edge].on_positions(report.positions)
        elif isinstance(report, messages.Copied) and not self._is_stopped:
            self._transports[report.edge].on_receipt(report.segment)

    async def take_part(self, call: Call, request: int, value: Any) -> Any:
        collective = call.collective
        assert collective is not None
        spec = tensor = completion = None
        may_be_none = collective.operation == "broadcast" and call.number != collective.calls[collective.root or 0]
        if not (value is SKIP or (value is None and may_be_none)):
            value = _dense(value, call)
            spec = TensorSpec(tuple(value.shape), dtype_name(value.dtype), value.device.type)
            if stream := self._worker.streams.get(value.device.type):  # The coordinator refuses any other device.
                tensor, completion = stream.copy_of(value), stream.completion()
        outcome: asyncio.Future[torch.Tensor | None] = asyncio.get_running_loop().create_future()

        def launch(verdict: Verdict) -> None:
            result = SKIP if verdict.tensor is None else self._run_collective(call, tensor, verdict.tensor)
            if not self._is_stopped:
                self._worker.post(_resolve, outcome, result)

        offer = messages.Arrive(self._deployment, request, next(_tickets), call.number, None, value is SKIP, spec)
        self._stage(offer, b"", launch, completion)
        if isinstance(result := await outcome, torch.Tensor):
            self._worker.streams[result.device.type].adopt(result)
        return result

    def _run_collective(self, call: Call, tensor: torch.Tensor | None, spec: TensorSpec) -> torch.Tensor | None:
        assert call.collective is not None
        stream = self._worker.streams[spec.device]
        with stream.running():
            own = stream.empty(spec.shape, getattr(torch, spec.dtype)) if tensor is None else tensor
            if group := self._groups.get(("gloo" if stream is CPU else "nccl", call.collective_places)):
                return run_collective(call.collective, group, own)
            # Some ranks share a GPU, which NCCL refuses.
            result = run_collective(call.collective, self._groups["gloo", call.collective_places], CPU.copy_of(own))
            return None if result is None else stream.copy_of(result)

    def on_order(self, order: Message, attachment: bytes) -> None:
        """The communication thread calls it. After a failure it delivers nothing, and the requests fail."""
        try:
            if isinstance(order, Verdict):
                if (launch := self._staged.pop(order.ticket, None)) and not (order.error or self._is_stopped):
                    launch(order)
            elif isinstance(order, messages.Receive) and not self._is_stopped:
                header = pickle.loads(attachment)
                self._worker.post(self._on_received, order.edge, header, self._transports[order.edge].receive(header))
        except Exception as error:
            self._break(error)

    def _break(self, error: Exception) -> None:
        """It does not abort the groups. Their other ranks would take what an aborted kernel leaves for a result."""
        if not self._is_stopped:
            self._is_stopped = True
            self._worker.control.tell(messages.GroupsBroken(self._deployment, self.epoch, summarize(error)))
            self._worker.on_failure()

    def _on_received(self, edge: int, header: Any, tensors: list[torch.Tensor]) -> None:
        if self._is_stopped:
            return
        transport = self._transports[edge]
        for tensor in tensors:
            transport.stream.adopt(tensor)
        segment = transport.receipt(header)
        receipt = None if segment is None else messages.Copied(self._deployment, self.epoch, edge, segment)
        self.receivers[edge].on_tensors(tensors, receipt)

    def stop(self) -> None:
        """It launches and delivers nothing more after this. Any thread may call it."""
        self._is_stopped = True

    def close(self) -> None:
        """Call it after `stop`. It may block."""
        for receiver in self.receivers.values():
            self._worker.post(receiver.close)
        # An abort waits for the whole device, so the group whose kernel may be spinning goes first.
        for group in sorted(self._groups.values(), key=lambda group: not group.is_busy):
            group.abort()
        self._staged.clear()
        for transport in self._ipc:
            transport.close()

    def free(self) -> None:
        """Call it once every worker of the graph has closed its communicator or died. It may block."""
        for transport in self._ipc:
            transport.free()


def _dense(value: Any, call: Call) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise CollectiveError(f"{call.name} takes a dense tensor, but got {type(value).__name__}")
    if not is_dense(value, torch):
        raise CollectiveError(f"{call.name} takes a dense tensor, but got a sparse, nested, quantized or meta tensor")
    return readable(value)  # type: ignore[no-any-return]


def _resolve(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():
        future.set_result(result)
