"""Runs one rank's part of a collective. The ranks have agreed on the tensor, and it is a private, contiguous copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from aiodag.collectives.devices import as_bytes
from aiodag.collectives.groups import Group, Operation
from aiodag.graph.collectives import CollectiveOp, ReduceOp


def run_collective(collective: CollectiveOp, group: Group, tensor: torch.Tensor) -> torch.Tensor | None:
    operation = _OPERATIONS[collective.operation]
    if collective.op in (ReduceOp.MIN, ReduceOp.MAX) and tensor.is_floating_point():
        # A backend keeps or drops a NaN by which side of a comparison it happens to be on.
        nans = operation(dataclasses.replace(collective, op=ReduceOp.MAX), group, tensor.isnan().to(torch.uint8))
        extremes = operation(collective, group, tensor)
        return None if extremes is None or nans is None else extremes.masked_fill_(nans.bool(), torch.nan)
    if collective.op is not ReduceOp.AVG:
        return operation(collective, group, tensor)
    # The sum of half-precision numbers can overflow where their mean does not.
    total = operation(collective, group, tensor.float() if tensor.dtype is torch.float16 else tensor)
    return None if total is None else total.div_(group.size).to(tensor.dtype)


def _options(options: Any, collective: CollectiveOp) -> Any:
    if collective.op is not None:
        options.reduceOp = getattr(dist.ReduceOp, "SUM" if collective.op is ReduceOp.AVG else collective.op.name)
    if collective.root is not None:
        options.rootRank = collective.root
    return options


def _launch(group: Group, tensor: torch.Tensor, operation: Operation) -> None:
    if tensor.numel():
        group.run(operation)


def _allreduce(collective: CollectiveOp, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    _launch(group, tensor, lambda backend: backend.allreduce([tensor], _options(dist.AllreduceOptions(), collective)))
    return tensor


def _reduce(collective: CollectiveOp, group: Group, tensor: torch.Tensor) -> torch.Tensor | None:
    _launch(group, tensor, lambda backend: backend.reduce([tensor], _options(dist.ReduceOptions(), collective)))
    return tensor if group.rank == collective.root else None


def _reducescatter(collective: CollectiveOp, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    shard = group.stream.empty([len(tensor) // group.size, *tensor.shape[1:]], tensor.dtype)
    options = _options(dist.ReduceScatterOptions(), collective)
    _launch(group, tensor, lambda backend: backend._reduce_scatter_base(shard, tensor, options))
    return shard


def _allgather(collective: CollectiveOp, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.atleast_1d(tensor)
    joined = group.stream.empty([len(tensor) * group.size, *tensor.shape[1:]], tensor.dtype)
    _launch(group, tensor, lambda backend: backend._allgather_base(as_bytes(joined), as_bytes(tensor)))
    return joined


def _alltoall(collective: CollectiveOp, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    swapped, options = group.stream.empty(tensor.shape, tensor.dtype), dist.AllToAllOptions()
    _launch(group, tensor, lambda backend: backend.alltoall_base(as_bytes(swapped), as_bytes(tensor), [], [], options))
    return swapped


def _broadcast(collective: CollectiveOp, group: Group, tensor: torch.Tensor) -> torch.Tensor:
    options = _options(dist.BroadcastOptions(), collective)
    _launch(group, tensor, lambda backend: backend.broadcast([as_bytes(tensor)], options))
    return tensor


_OPERATIONS: dict[str, Callable[[CollectiveOp, Group, torch.Tensor], torch.Tensor | None]] = {
    "allreduce": _allreduce,
    "reduce": _reduce,
    "reducescatter": _reducescatter,
    "allgather": _allgather,
    "alltoall": _alltoall,
    "broadcast": _broadcast,
}
