"""Nodes stand for values that exist only once a request runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, TypeAlias

from aiodag.errors import GraphError
from aiodag.graph.fields import with_plain_defaults
from aiodag.graph.hints import Hint, TorchTensorType
from aiodag.graph.misuse import REPR_PREFIX, NotAValueError, Placeholder, open_block
from aiodag.mistakes import guess, unknown_keyword

Method: TypeAlias = Any
"""It stands for `actors.Method`, whose `bind` needs this module."""


@dataclass(eq=False)
class Block:
    """A block holds the calls of one `with InputNode()`, in bind order."""

    calls: list[BoundCall] = field(default_factory=list)
    hints: list[tuple[BoundCall | Argument, Hint]] = field(default_factory=list)


@dataclass(eq=False)
class BoundCall:
    """This is one use of `method.bind(...)`. Calls are numbered from 1, in bind order."""

    number: int
    method: Method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    after: list[BoundCall] = field(default_factory=list)
    returns: int | None = None
    """A Ray method with `num_returns` must return a tuple of this length."""
    is_spread: bool = False


@dataclass(frozen=True)
class Argument:
    """A request's argument has a position or a keyword. None stands for the only positional argument."""

    key: int | str | None


class NoSuchAttributeError(GraphError, AttributeError):
    """It is also an AttributeError, so that `hasattr` works on a node."""


class Node(Placeholder):
    """A node stands for a value of a request, or the part of it that `_path` leads to.

    Attributes are underscored so that none of them hides a keyword such as `inp.source`.
    """

    def __init__(self, block: Block, source: BoundCall | Argument, path: tuple[Any, ...] = ()) -> None:
        self._block = block
        self._source = source
        self._path = path

    def __getitem__(self, key: Any) -> Node:
        """`node[key]` stands for a part of the value. Only that part travels to the actor that reads it.

        Args:
            key: This is a constant, such as a dict's key or a list's index.
        """
        if isinstance(key, Node):
            raise GraphError("a key must be a constant, not a node: index inside a method instead")
        return type(self)(self._block, self._source, (*self._path, key))

    def with_type_hint(self, hint: TorchTensorType) -> Self:
        """Says how this value's tensors travel between actors, and what they must look like. Gives the same node.

        Args:
            hint: This is an `aiodag.TorchTensorType`.
        """
        if not isinstance(hint, TorchTensorType):
            raise GraphError(f"with_type_hint takes an aiodag.TorchTensorType(...), not {hint!r}")
        self._block.hints.append((self._source, Hint(self._path, hint)))
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("after", "spread"):
            raise NoSuchAttributeError(
                f"{name}() goes on the node that `method.bind(...)` returns, not on an input or a part. "
                "An input becomes a stream with aiodag.streamed(inp.name)"
            )
        raise NoSuchAttributeError(
            f"a node has no attribute {name!r}{guess(name, ('after', 'spread', 'with_type_hint'))}, because it has no "
            f"value until a request runs: pick a key with node[{name!r}], or pass the node to a method"
        )

    def __reduce__(self) -> NoReturn:
        raise GraphError("a node can stand only in an argument of bind, or in its lists, tuples and dicts")


class CallNode(Node):
    """It stands for the result of a call."""

    _source: BoundCall

    def _may_compare(self, other: object) -> bool:
        """Comparing is allowed, so that a program can look for a call in its own list of them."""
        return isinstance(other, CallNode)

    def after(self, *others: Node | Whole) -> Self:
        """Makes this call wait for calls whose results it does not read. Gives the same node.

        Args:
            *others: These calls were bound earlier. This one starts once they have all ended, or were skipped.
        """
        for other in others:
            node = other.node if isinstance(other, Whole) else other
            if not isinstance(node, CallNode) or node._block is not self._block:
                raise GraphError("after() takes calls that were bound in the same `with` block")
            if node._source.number >= self._source.number:
                raise GraphError(
                    f"{self._source.method} cannot wait for {node._source.method}: "
                    "after() takes calls that were bound earlier"
                )
            self._source.after.append(node._source)
        return self

    def spread(self) -> Self:
        """Sends each item of this call's stream to whichever replica has room. Gives the same node.

        The results keep the order of their items. Each replica batches its share, and a replica that is added takes
        part at once. If a replica dies, `retries` runs only its items again.

        - Each item and its result pass through the process that made the request. That costs about as much as a request
          of its own, so spread a call that takes a millisecond or more.
        - The call's other arguments are sent again with each item, and a `default_factory` runs for each item. So cut a
          large image first, and spread its crops.
        - The call waits for the calls that were bound before it on its actor, unless they give or read a stream. Those
          calls run on one replica, so the other replicas do not see what they change.
        - `compile` refuses to spread a call that takes a `State`, or that uses the `nccl`, `gloo` or `cuda_ipc`
          transport. It also refuses `ordered=True`.
        """
        self._source.is_spread = True
        return self


class InputNode(Node):
    """Opens a graph, as in `with aiodag.InputNode() as inp:`. One block is one graph.

    - `inp.name` and `inp["name"]` stand for a keyword argument of each request.
    - `inp[0]` stands for a positional argument.
    - `inp` itself stands for the only positional argument.

    Callers may leave out `k` if every method that takes `inp.k` gives that parameter the same default. A request with a
    missing or an unknown argument raises a `TypeError`.

    A node has no value until a request runs. So `f"{node}"`, `node + 1`, `node == "yes"` and `if node` raise a
    `GraphError`. Pass the node to a method, and do the work there.
    """

    def __init__(self) -> None:
        super().__init__(Block(), Argument(None))

    def __enter__(self) -> Self:
        self._token = open_block.set(self._block)
        return self

    def __exit__(self, *_: object) -> None:
        open_block.reset(self._token)

    def __getitem__(self, key: int | str) -> Node:
        if not (isinstance(key, str) or (type(key) is int and key >= 0)):
            raise GraphError(f"inp[...] takes a position from 0 or a keyword's name, not {key!r}")
        return Node(self._block, Argument(key))

    def __getattr__(self, name: str) -> Node:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True, eq=False, repr=False)
class Whole(Placeholder):
    """It stands for a stream taken as one value. See `whole`."""

    node: CallNode


def whole(node: Node) -> Whole:
    """Hands a whole stream to one call of an async method, as an async iterator. As a graph's output, it is the list of
    the items.

    The iterator lasts as long as the method. A task that reads on after that gets a `ClosedError` if it has missed
    items. A method may return before it has read them all. A producer is cancelled once all its readers have left, and
    does not start if they have left already.

    `compile` refuses a graph in which a reader would wait for the end of its own stream. The error says who waits for
    whom.

    Args:
        node: This is a stream.
    """
    if not isinstance(node, CallNode):
        raise GraphError(
            "whole() takes a stream: a generator method's node, aiodag.streamed(inp.name), or a node bound to one"
        )
    return Whole(node)


class MultiOutputNode:
    """Joins several nodes into one output.

    Args:
        outputs: With a list of nodes, the result is a list. With a dict of nodes, it is a dict. A stream must be
            wrapped in `aiodag.whole`.
    """

    def __init__(self, outputs: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> None:
        if not isinstance(outputs, list | tuple | dict):
            raise GraphError(f"MultiOutputNode takes a list or a dict of nodes, not {type(outputs).__name__}")
        self.outputs = _snapshot(dict(outputs) if isinstance(outputs, dict) else list(outputs))

    def __repr__(self) -> str:
        return f"MultiOutputNode({self.outputs!r})"


class State:
    """Stands for an object that lives on an actor for one sequence. Pass it to `bind` as an argument.

    Outside a sequence, the object lives for one request. It is dropped however the sequence ends, once the running
    calls have returned. If it has a `close` method, that is called.

    Args:
        factory: The actor calls this to make the object.
    """

    def __init__(self, factory: Callable[[], Any] = dict) -> None:
        if not callable(factory):
            raise GraphError(f"State takes a function that makes the object, not {type(factory).__name__}")
        self.factory = factory

    def __reduce__(self) -> NoReturn:
        raise GraphError("a State can stand only in an argument of bind, or in its lists, tuples and dicts")


def is_container(value: Any) -> bool:
    """Says whether nodes are looked for inside `value`."""
    return type(value) in (list, tuple, dict) or (isinstance(value, tuple) and hasattr(value, "_make"))


def rebuild(kind: Any, keys: tuple[Any, ...], items: list[Any]) -> Any:
    """Makes a container of the type `kind`. Only a dict has `keys`."""
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return getattr(kind, "_make", kind)(items)


def take_apart(container: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """Gives the keys and items that `rebuild` needs."""
    if isinstance(container, dict):
        return tuple(container), list(container.values())
    return (), list(container)


def placeholders(value: Any) -> Iterator[Node | Whole | State]:
    """Yields everything in `value` that is not a constant."""
    if isinstance(value, Node | Whole | State):
        yield value
    elif isinstance(value, MultiOutputNode):
        yield from placeholders(value.outputs)
    elif is_container(value):
        for item in take_apart(value)[1]:
            yield from placeholders(item)


def nodes_in(value: Any) -> Iterator[Node]:
    for found in placeholders(value):
        if not isinstance(found, State):
            yield found.node if isinstance(found, Whole) else found


def _snapshot(value: Any) -> Any:
    """Copies the containers, so that a list that grows after `bind` does not rewire the graph."""
    if isinstance(value, MultiOutputNode):
        return value.outputs
    if isinstance(value, str) and REPR_PREFIX in value:  # As from f"{node!r}" or str([node]).
        raise NotAValueError("turned into text")
    if not is_container(value):
        return value
    keys, items = take_apart(value)
    return rebuild(type(value), keys, [_snapshot(item) for item in items])


def check_signature(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        cause = unknown_keyword(signature, kwargs) or error
        raise GraphError(f"cannot bind {name}({', '.join(signature.parameters)}): {cause}") from None


def bind_call(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallNode:
    block = open_block.get()
    if block is None:
        raise GraphError(f"{method} was bound outside a graph: bind it in `with aiodag.InputNode() as inp:`")
    return add_call(block, method, args, kwargs)


def add_call(block: Block, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallNode:
    check_signature(str(method), with_plain_defaults(method.signature), args, kwargs)
    if any(node._block is not block for node in nodes_in((args, kwargs))):
        raise GraphError(f"{method} was bound to a node from another `with` block; a flow joins graphs")
    call = BoundCall(len(block.calls) + 1, method, _snapshot(args), _snapshot(kwargs))
    block.calls.append(call)
    return CallNode(block, call)
