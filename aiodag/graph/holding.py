"""A graph or a flow among an actor's constructor arguments is *held* by that actor, and arrives there open."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aiodag.graph.flows import Flow
from aiodag.graph.nodes import MultiOutputNode, Node, Whole, is_container, rebuild, take_apart


@dataclass(frozen=True)
class HeldGraph:
    """It stands for a held graph on the way to the actor."""

    name: str


def _replaced(value: Any, name: str, kind: Any, replace: Callable[[str, Any], Any]) -> Any:
    """A container that has nothing to replace stays the same object."""
    if isinstance(value, kind):
        return replace(name, value)
    if not is_container(value):
        return value
    keys, items = take_apart(value)
    changed = {
        index: new
        for index, item in enumerate(items)
        if (is_container(item) or isinstance(item, kind))
        and (new := _replaced(item, f"{name}[{keys[index] if keys else index}]", kind, replace)) is not item
    }
    return rebuild(type(value), keys, [changed.get(at, item) for at, item in enumerate(items)]) if changed else value


def take_out_graphs(cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Gives the arguments with a HeldGraph for each graph, and the graphs under the names of their parameters."""
    graphs: dict[str, Any] = {}

    def take_out(name: str, graph: Any) -> HeldGraph:
        while name in graphs:
            name += "'"
        graphs[name] = graph
        return HeldGraph(name)

    kind = Node | Whole | MultiOutputNode | Flow
    parameters = list(inspect.signature(cls.__init__).parameters)[1:]  # type: ignore[misc]
    names = [parameters[min(index, len(parameters) - 1)] for index in range(len(args))]
    args = tuple(_replaced(value, name, kind, take_out) for name, value in zip(names, args, strict=True))
    return args, {name: _replaced(value, name, kind, take_out) for name, value in kwargs.items()}, graphs


def put_in_graphs(arguments: Any, graphs: dict[str, Any]) -> Any:
    return _replaced(arguments, "", HeldGraph, lambda _, held: graphs[held.name])
