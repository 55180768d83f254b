"""`streamed` makes an input a stream. To the rest of the graph it is a generator, which the caller runs."""

import inspect
from collections.abc import AsyncIterator
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.actors import Method
from aiodag.graph.functions import Kind
from aiodag.graph.nodes import Argument, BoundCall, CallNode, Node, add_call


async def _items_of(iterable: Any) -> AsyncIterator[Any]:
    """It only lends its signature."""
    yield iterable


class LiveMethod(Method):
    """It stands for a method in the call that reads the caller's iterable. It has no actor."""

    def __init__(self) -> None:
        self.name = "streamed"
        self.function = _items_of
        self.kind = Kind.ASYNC_GENERATOR
        self.signature = inspect.signature(_items_of)

    def __repr__(self) -> str:
        return "aiodag.streamed"


def is_live(call: BoundCall) -> bool:
    return isinstance(call.method, LiveMethod)


def streamed(input: Node) -> CallNode:
    """Makes an input a stream, which binds as a generator's node does. Results then flow while the input is still
    arriving.

    - The caller passes any iterable or async iterable. It is read only as fast as the graph takes its items.
    - A plain iterable is read on the event loop, so it must not block. Make an async generator of a source that does.
    - If the iterable raises, the request fails with that exception.
    - However the request ends, the iterable is closed. So a flow that passes its live input to a graph cannot read on
      afterwards.
    - An open file iterates by lines. To send it in even pieces, pass `iter(lambda: file.read(3200), b"")`.
    - Once an item has been read, the request is never retried.

    Args:
        input: This is a whole input, such as `inp.audio`.
    """
    if not (isinstance(input, Node) and isinstance(input._source, Argument)):
        raise GraphError("streamed() takes an input, such as inp.audio. To make a stream in a method, write `yield`")
    if input._path:
        raise GraphError("streamed() takes a whole input. For a part of each item, write streamed(inp.name)[key]")
    for call in input._block.calls:
        if is_live(call) and call.args[0]._source == input._source:
            return CallNode(input._block, call)
    return add_call(input._block, LiveMethod(), (input,), {})
