"""Flows: plain async Python around graphs."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, overload

from aiodag.errors import GraphError
from aiodag.graph.functions import kind_of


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
                raise GraphError(f"the flow {self.name} has no parameter {name!r} to receive that graph")
        for parameter in self.signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise GraphError(f"the flow {self.name} must name each of its inputs, not take {parameter}")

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
    """Make a flow. Each keyword is a graph or a flow, which arrives compiled in the parameter of its name."""
    if function is None:
        return lambda function: Flow(function, graphs)
    return Flow(function, graphs)
