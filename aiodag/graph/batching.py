"""`@aiodag.batch` marks a method that takes many calls at once."""

from __future__ import annotations

import math
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from aiodag.errors import GraphError
from aiodag.graph.functions import kind_of
from aiodag.mistakes import naming_keywords

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Batching:
    max_size: int
    max_wait: float
    max_cost: float | None
    cost: Callable[..., float] | None

    def __post_init__(self) -> None:
        if not (type(self.max_size) is int and self.max_size >= 1):
            raise GraphError(f"max_size must be a whole number from 1, not {self.max_size!r}")
        if not (isinstance(self.max_wait, int | float) and 0 <= self.max_wait < math.inf):
            raise GraphError(f"max_wait must be a number of seconds, not {self.max_wait!r}")
        if (self.max_cost is None) != (self.cost is None):
            raise GraphError("max_cost and cost go together: a limit, and a function of one call's arguments")
        if self.cost is not None and not callable(self.cost):
            raise GraphError(f"cost must be a function of one call's arguments, not {self.cost!r}")
        if self.max_cost is not None and not (isinstance(self.max_cost, int | float) and self.max_cost > 0):
            raise GraphError(f"max_cost must be a number above 0, not {self.max_cost!r}")


@overload
def batch(method: Function, /) -> Function: ...
@overload
def batch(
    max_size: int = 32, max_wait: float = 0.0, max_cost: float | None = None, cost: Callable[..., float] | None = None
) -> Callable[[Function], Function]: ...
@naming_keywords
def batch(
    max_size: Any = 32, max_wait: float = 0.0, max_cost: float | None = None, cost: Callable[..., float] | None = None
) -> Any:
    """Makes a `def` or an `async def` method take many calls at once. Use it bare, or with options.

    Every parameter arrives as a list with one entry for each call. That includes constants, defaults and `State`s. The
    method returns a list, an array or a tensor of the same length. Any other length is a `NodeError` for that batch.
    The HTTP server checks an input against the type of the list's elements.

    - A batch forms from all the requests, sequence steps, stream items and graphs that call the method. An `async def`
      runs one batch at a time.
    - The items of one stream share a batch if they come from another actor. From the same actor they come one by one,
      and do not wait.
    - A cancelled call leaves the queue. A running `async def` is cancelled only once all its calls are.
    - A generator cannot be batched. Nor can a method that takes a stream `whole`, or one in a graph with
      `ordered=True`.

    An exception *in* the returned list fails only its own call. So does an exception from `cost`. If the method itself
    raises, its calls are tried again one by one:

    - Each try gets its arguments as they were before the batch, even if the method wrote to them. To allow that, the
      mutable arguments of every batch of two or more are copied first. So keep a large object that all calls share on
      `self`, and do not pass it to each call.
    - An argument that has not changed is passed again as it is. A changed list, dict, set, array or plain object gets
      its old contents back, as copies. Any other changed argument is replaced by its copy, and so is every changed
      argument of an `async def`.
    - A call is not tried again if the method takes a `State`, or if an argument holds a generator or an open file.
      Those cannot be restored, so the call gets the batch's exception.

    Args:
        max_size: A batch has at most this many calls.
        max_wait: A call waits at most this many seconds for others. With 0, a batch is whatever is ready when the actor
            is free.
        max_cost: The costs of a batch's calls add up to at most this. A call that costs more runs alone.
        cost: This function is given one call's arguments, and returns its cost. It goes together with `max_cost`.
    """
    if callable(max_size) or isinstance(max_size, classmethod):
        return batch()(max_size)
    batching = Batching(max_size, max_wait, max_cost, cost)

    def decorate(method: Any) -> Any:
        function = getattr(method, "__func__", method)
        if kind_of(function).yields:
            raise GraphError(f"{function.__name__} is a generator, so it cannot be batched: batch the step of its loop")
        function.__aiodag_batching__ = batching
        return method

    return decorate


def batching_of(function: Callable[..., Any]) -> Batching | None:
    return getattr(function, "__aiodag_batching__", None)


def element_annotation(annotation: Any) -> Any:
    """Gives what one call passes, or gets, where its batched method has `annotation`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated or origin in (typing.Union, types.UnionType):
        return element_annotation(next(each for each in arguments if each is not type(None)))
    if not (arguments and isinstance(origin, type) and issubclass(origin, Sequence)):
        return Any
    if typing.get_origin(element := arguments[0]) not in (typing.Union, types.UnionType):
        return element
    kept = [
        each for each in typing.get_args(element) if not (isinstance(each, type) and issubclass(each, BaseException))
    ]
    return typing.Union[tuple(kept)] if kept else Any  # noqa: UP007
