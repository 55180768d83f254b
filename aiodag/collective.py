"""Collectives. Each takes one node for each actor, and gives one node for each, in the same order.

They split and join along dimension 0, and leave their inputs unchanged. CUDA tensors use NCCL, and CPU tensors Gloo.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from aiodag.errors import GraphError
from aiodag.graph.collectives import ReduceOp, bind_collective
from aiodag.graph.nodes import CallNode, Node

__all__ = ["allgather", "allreduce", "alltoall", "barrier", "broadcast", "reduce", "reducescatter"]


def _checked(op: ReduceOp) -> ReduceOp:
    if not isinstance(op, ReduceOp):
        raise GraphError(f"op must be an aiodag.ReduceOp, such as ReduceOp.SUM; not {op!r}")
    return op


@dataclass(frozen=True)
class _Plain:
    operation: str

    def bind(self, nodes: Sequence[Node]) -> list[CallNode]:
        return bind_collective(self.operation, nodes)


@dataclass(frozen=True)
class _Reduction:
    operation: str

    def bind(self, nodes: Sequence[Node], op: ReduceOp = ReduceOp.SUM) -> list[CallNode]:
        return bind_collective(self.operation, nodes, _checked(op))


class _Broadcast:
    def bind(self, nodes: Sequence[Node], root: int = 0) -> list[CallNode]:
        """Off the root, a node may give None instead of a tensor of the root's shape."""
        return bind_collective("broadcast", nodes, root=root)


class _Reduce:
    def bind(self, nodes: Sequence[Node], op: ReduceOp = ReduceOp.SUM, root: int = 0) -> list[CallNode]:
        """Gives None off the root."""
        return bind_collective("reduce", nodes, _checked(op), root)


allreduce = _Reduction("allreduce")
reducescatter = _Reduction("reducescatter")
allgather = _Plain("allgather")
alltoall = _Plain("alltoall")
barrier = _Plain("barrier")
"""Passes any values through, once all have arrived."""
broadcast = _Broadcast()
reduce = _Reduce()
