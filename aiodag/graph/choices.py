"""`either` joins branches of which some may have been skipped."""

import inspect
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.actors import Actor, Method
from aiodag.graph.functions import Kind
from aiodag.graph.live import is_live
from aiodag.graph.nodes import CallNode, Node, add_call, placeholders
from aiodag.graph.skipping import first_not_skipped


class ChoiceMethod(Method):
    """It stands for a method in the call that makes a choice."""

    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self.name = "either"
        self.function = first_not_skipped
        self.kind = Kind.DEF
        self.signature = inspect.signature(first_not_skipped)


def either(*options: Any) -> CallNode:
    """Stands for the first of its options that was not skipped. Over streams, it chooses for each item.

    It is a call on the actor of the option that was bound last, and it waits for all its options. It goes ahead of that
    actor's queue, but does wait for a `def` that is running there.

    Args:
        *options: These are nodes or constants. At least one must be the result of a method.
    """
    for each in options:
        if not isinstance(each, Node) and any(True for _ in placeholders(each)):
            raise GraphError(
                f"either() takes nodes and constants, not a {type(each).__name__} that stands for or holds one"
            )
    results = [each for each in options if isinstance(each, CallNode) and not is_live(each._source)]
    if not results:
        raise GraphError("either() takes at least one result of a method: nothing else can be skipped")
    last = max(results, key=lambda node: node._source.number)
    return add_call(last._block, ChoiceMethod(last._source.method.actor), options, {})
