"""Runs one rank's part of a round. The ranks have agreed on the tensor, and it is a private, contiguous copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from aiodag.graph.rounds import ReduceOp, Round
from aiodag.tensors.groups import Group, Operation
from aiodag.tensors.lanes import as_bytes


def run_round(round: Round, group: Group, tensor: torch.Tensor) -> torch.Tensor | None:
    operation = _OPERATIONS[round.operation]
    if round.op in (ReduceOp.MIN, ReduceOp.MAX) and tensor.is_floating_point():
        # A backend keeps or drops a NaN by which side of a comparison it happens to be on.
        nans = operation(dataclasses.replace(round, op=ReduceOp.MAX), group, tensor.isnan().to(torch.uint8))
        extremes = operation(round, group, tensor)
        return None if extremes is None or nans is None else extremes.masked_fill_(nans.bool(), torch.nan)
    if round.op is not ReduceOp.AVG:
        return operation(round, group, tensor)
    # The sum of half-precision numbers can overflow where their mean does not.
    total = operation(round, group, tensor.float() if tensor.dtype is torch.float16 else tensor)
    return None if total is None else total.div_(group.size).to(tensor.dtype)


def _options(options: Any, round: Round) -> Any:
    if round.op is not None:
        options.reduceOp = getattr(dist.ReduceOp, "SUM" if round.op is ReduceOp.AVG else round.op.name)
    if round.root is not None:
        options.rootRank = round.root
    return options


def _launch(group: Group, tensor: torch.Tensor, operation: Operation) -> None:
    if tensor.numel():
        group.run(operation)


def _allreduce(round: Round, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    _launch(group, tensor, lambda backend: backend.allreduce([tensor], _options(dist.AllreduceOptions(), round)))
    return tensor


def _reduce(round: Round, group: Group, tensor: torch.Tensor) -> torch.Tensor | None:
    _launch(group, tensor, lambda backend: backend.reduce([tensor], _options(dist.ReduceOptions(), round)))
    return tensor if group.rank == round.root else None


def _reducescatter(round: Round, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    shard = group.lane.empty([len(tensor) // group.size, *tensor.shape[1:]], tensor.dtype)
    options = _options(dist.ReduceScatterOptions(), round)
    _launch(group, tensor, lambda backend: backend._reduce_scatter_base(shard, tensor, options))
    return shard


def _allgather(round: Round, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.atleast_1d(tensor)
    joined = group.lane.empty([len(tensor) * group.size, *tensor.shape[1:]], tensor.dtype)
    _launch(group, tensor, lambda backend: backend._allgather_base(as_bytes(joined), as_bytes(tensor)))
    return joined


def _alltoall(round: Round, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    swapped, options = group.lane.empty(tensor.shape, tensor.dtype), dist.AllToAllOptions()
    _launch(group, tensor, lambda backend: backend.alltoall_base(as_bytes(swapped), as_bytes(tensor), [], [], options))
    return swapped


def _broadcast(round: Round, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    options = _options(dist.BroadcastOptions(), round)
    _launch(group, tensor, lambda backend: backend.broadcast([as_bytes(tensor)], options))
    return tensor


_OPERATIONS: dict[str, Callable[[Round, Group, torch.Tensor], torch.Tensor | None]] = {
    "allreduce": _allreduce,
    "reduce": _reduce,
    "reducescatter": _reducescatter,
    "allgather": _allgather,
    "alltoall": _alltoall,
    "broadcast": _broadcast,
}
