"""A collective op is a call on each of several actors, which they make together."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.actors import Actor, Method
from aiodag.graph.functions import Kind
from aiodag.graph.live import is_live
from aiodag.graph.nodes import CallNode, Node, bind_call


class ReduceOp(enum.Enum):
    """Says how a collective combines tensors. It is `SUM`, `PRODUCT`, `MIN`, `MAX` or `AVG`.

    All five take 16-, 32- and 64-bit floats. All but `AVG` also take `uint8`, `int8`, `int32` and `int64`.
    """

    SUM = "sum"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    AVG = "avg"


@dataclass(frozen=True)
class CollectiveOp:
    operation: str
    calls: range
    """These are the numbers of its calls, in the order of their ranks."""
    op: ReduceOp | None
    root: int | None


def _takes_one(value: Any) -> Any:
    """Lends a collective's calls their signature."""


class CollectiveMethod(Method):
    """It stands for a method in a collective's calls."""

    def __init__(self, actor: Actor, collective: CollectiveOp) -> None:
        self.actor = actor
        self.name = collective.operation
        self.function = _takes_one
        self.kind = Kind.ASYNC
        self.signature = inspect.signature(_takes_one)
        self.collective = collective


def bind_collective(
    operation: str, nodes: Sequence[Node], op: ReduceOp | None = None, root: int | None = None
) -> list[CallNode]:
    if not isinstance(nodes, list | tuple) or not nodes:
        raise GraphError(f"{operation} takes a list with one node for each actor, not {nodes!r}")
    actors: list[Actor] = []
    for rank, node in enumerate(nodes):
        if isinstance(node, CallNode) and is_live(node._source):
            raise GraphError(f"{operation} takes results of actors' methods, but entry {rank} is a live input")
        if not isinstance(node, CallNode):
            raise GraphError(f"{operation} takes results of actors' methods, but entry {rank} is {type(node).__name__}")
        actor = node._source.method.actor
        if actor in actors:
            raise GraphError(
                f"{operation} takes one node for each actor, but entries {actors.index(actor)} and {rank} "
                f"are both on {actor}"
            )
        if actor._options.has_replicas:
            raise GraphError(
                f"{actor} has replicas, so it cannot take part in {operation}: a process group joins fixed processes. "
                "Declare one actor for each member, or use ranks="
            )
        actors.append(actor)
    if root is not None and not (type(root) is int and 0 <= root < len(nodes)):
        raise GraphError(f"the root of {operation} must be a position in its list, 0 to {len(nodes) - 1}; not {root!r}")
    if len({node._block for node in nodes}) > 1:
        raise GraphError(f"{operation} takes nodes of one `with` block")
    first = len(nodes[0]._block.calls) + 1
    collective = CollectiveOp(operation, range(first, first + len(nodes)), op, root)
    return [
        bind_call(CollectiveMethod(actor, collective), (node,), {}) for actor, node in zip(actors, nodes, strict=True)
    ]
