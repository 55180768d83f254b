"""A call that is spread becomes a graph of its own, to which the client sends one request for each item.

So its items are routed, batched, retried and counted as any request is.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from aiodag.compiler.program import Call, Edge, fill
from aiodag.errors import GraphError
from aiodag.graph.nodes import BoundCall, CallNode, InputNode


def prefix_of(call: int) -> str:
    """Gives the prefix by which a controller finds the call's graph."""
    return f"%{call}/"


def shown(prefix: str) -> str:
    """Gives the prefix of a graph's nodes in `stats()`. A call that is spread is listed where it was bound."""
    return re.sub(r"%\d+/$", "", prefix)


def preceding(earlier: Sequence[Call], place: int | None) -> list[int]:
    """Gives the calls that must end before a call of the actor at `place` is spread.

    The actor cannot keep that order itself, because it sees the items as other requests. Streams run side by side.
    """
    return [call.number for call in earlier if call.place == place and not (call.streams or call.wholes)]


def check_spread(call: Call, calls: Sequence[Call], edges: Sequence[Edge], ordered: bool) -> None:
    if not call.maps:
        raise GraphError(
            f"{call.name} is not called for each item of a stream, so it has nothing to spread. "
            "Whole requests are shared among replicas without spread()"
        )
    if call.states:
        raise GraphError(f"{call.name} takes a State, which lives on one replica, so it cannot be spread")
    if ordered:
        raise GraphError(f"{call.name} is spread, but with ordered=True an actor takes one request at a time")
    sources = {edge.source for edge in edges if edge.reader == call.number and edge.source}
    for hint in (*call.hints, *(hint for source in sources for hint in calls[source - 1].hints)):
        if hint.type.transport not in ("shm", "auto"):
            raise GraphError(
                f'transport="{hint.type.transport}" joins two fixed processes, but {call.name} is spread. '
                'Use "shm" or "auto"'
            )


def graph_for_one_item(bound: BoundCall, call: Call) -> CallNode:
    """Its inputs are the call's `varying_slots`. Constants stay with the actor."""
    with InputNode() as inp:
        values = {**call.constants, **{slot: inp[index] for index, slot in enumerate(call.varying_slots)}}
        args = [fill(each, values) for each in call.args]
        node: CallNode = bound.method.bind(*args, **{name: fill(each, values) for name, each in call.kwargs.items()})
    node._source.returns = bound.returns
    node._block.hints += [(node._source, hint) for hint in call.hints]
    return node
