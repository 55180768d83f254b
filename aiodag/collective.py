"""A collective takes one node for each actor, and gives one node for each, in the same order.

An actor's rank is its position in that list. CUDA tensors use NCCL, and CPU tensors use Gloo. The inputs are left
unchanged, and so is your default process group. A collective that does not reduce takes any dtype.

Ranks that disagree on a shape or a dtype get a `CollectiveError` that names theirs. If one rank fails or is cancelled
before the collective, all of them leave it out. A stream cannot take part, and nor can an actor with replicas.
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
        return bind_collective("broadcast", nodes, root=root)


class _Reduce:
    def bind(self, nodes: Sequence[Node], op: ReduceOp = ReduceOp.SUM, root: int = 0) -> list[CallNode]:
        return bind_collective("reduce", nodes, _checked(op), root)


allreduce = _Reduction("allreduce")
"""Each rank gets the `nodes`' tensors, combined by `op`."""
reducescatter = _Reduction("reducescatter")
"""The `nodes`' tensors are combined by `op`, and each rank gets its share. Dimension 0 must divide evenly."""
allgather = _Plain("allgather")
"""Each rank gets the tensors of all the `nodes`, joined along dimension 0."""
alltoall = _Plain("alltoall")
"""Each rank gets its share of the tensor of each of the `nodes`, joined. Dimension 0 must divide evenly."""
barrier = _Plain("barrier")
"""Each rank gets its own value back, once all the `nodes` have one. The values may be of any type."""
broadcast = _Broadcast()
"""Each rank gets the tensor of the rank `root`. The other `nodes` may give None."""
reduce = _Reduce()
"""The rank `root` gets the `nodes`' tensors, combined by `op`. The others get None."""
