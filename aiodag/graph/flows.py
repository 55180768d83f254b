"""A flow is plain async Python around graphs."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn, overload

from aiodag.errors import GraphError
from aiodag.graph.fields import Factory, with_plain_defaults
from aiodag.graph.functions import async_iterator_in, kind_of, resolve_annotation
from aiodag.graph.misuse import NoSuchMethodError
from aiodag.graph.stand_ins import StandIn, items_of
from aiodag.mistakes import candidates


class Flow:
    """A flow is an async function or generator, with the graphs that it is handed in compiled form."""

    def __init__(self, function: Callable[..., Any], graphs: dict[str, Any]) -> None:
        self.name: str = getattr(function, "__name__", "flow")
        self.kind = kind_of(function)
        if not self.kind.is_async:
            raise GraphError(f"the flow {self.name} must be an `async def` function or generator")
        self.function = function
        self.graphs = graphs
        self.signature = inspect.signature(function)
        for name in graphs:
            if name not in self.signature.parameters:
                others = candidates(name, self.signature.parameters)
                raise GraphError(f"the flow {self.name} has no parameter {name!r} to receive that graph{others}")
        for parameter in self.signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise GraphError(f"the flow {self.name} must name each of its inputs, not take {parameter}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the flow's body with no actors, for a test.

        Pass a function in the place of each graph. It may be a `def`, an `async def` or a generator of either kind. The
        body can `execute` it, `stream` it and open sequences on it. An object that has its own `execute`, such as a
        mock or an open `Dag`, is passed as it is.

        Args:
            *args: These are the flow's inputs. A list can stand for a live input.
            **kwargs: These are further inputs, and the stand-ins for the graphs. If no keyword names a graph, the
                arguments are those of the undecorated function.
        """
        signature = with_plain_defaults(self.signature)
        graphs = {name: kwargs.pop(name) for name in self.graphs if name in kwargs}
        others = [each for each in signature.parameters.values() if each.name not in graphs]
        try:
            bound = inspect.Signature(others, __validate_parameters__=False).bind(*args, **kwargs)
        except TypeError as error:
            stand_ins = "".join(f", {name}=function" for name in self.graphs)
            raise TypeError(
                f"the flow {self.name} was called directly ({error}). To run it, write aiodag.compile({self.name}). "
                f"To test its body, write {self.name}(...{stand_ins})"
            ) from None
        bound.apply_defaults()
        values = {name: self._stand_in(name, value) for name, value in (bound.arguments | graphs).items()}
        given = inspect.BoundArguments(self.signature, values)
        return self.function(*given.args, **given.kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if name != "bind":
            raise AttributeError(f"a flow has no attribute {name!r}")
        raise NoSuchMethodError(
            f"{self.name} is a flow, and only an actor's methods can be bound. Give a flow to another flow, or to an "
            f"actor's constructor. For a language model, write model.actor.{self.name}.bind(...)"
        )

    def _stand_in(self, name: str, value: Any) -> Any:
        if name in self.graphs:
            return StandIn(value) if callable(value) and not hasattr(value, "execute") else value
        if type(value) is Factory:
            return value.make()
        is_live = async_iterator_in(resolve_annotation(self.function, self.signature.parameters[name].annotation))
        return items_of(value) if is_live and value is not None else value

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels without its graphs. As a decorator it has taken its function's name, so pickle would miss that."""
        module = getattr(self.function, "__module__", "__main__")
        if module != "__main__" and getattr(sys.modules.get(module), self.name, None) is self:
            return _import_flow, (module, self.name)
        return Flow, (self.function, dict.fromkeys(self.graphs))


def _import_flow(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@overload
def flow(function: Callable[..., Any], /, **graphs: Any) -> Flow: ...
@overload
def flow(**graphs: Any) -> Callable[[Callable[..., Any]], Flow]: ...
def flow(function: Callable[..., Any] | None = None, /, **graphs: Any) -> Any:
    """Makes a flow of an async function or an async generator. Use it bare, or as `@aiodag.flow(step=graph)`.

    A flow runs in the process that compiles it. It is compiled, executed, streamed and served as a graph is, and its
    arguments and items are copied. A parameter that is annotated `AsyncIterator[...]` is a live input.

    `max_inflight`, `max_queued` and `Dag.close` count the calls of the flow. The requests that its body makes are never
    refused, so the body must pace itself. They are cancelled if the call fails or is cancelled. The body never runs
    twice for one call, even with `retries`.

    Args:
        function: This is the body, when the decorator is used bare.
        **graphs: Each is a graph or a flow. It arrives as an open `Dag` in the parameter of its name. The function's
            other parameters are the flow's inputs.
    """
    if function is None:
        return lambda function: Flow(function, graphs)
    return Flow(function, graphs)
