"""A plan says what a graph or a flow will run. It is a frozen value."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiodag.compiler import drawing
from aiodag.compiler.inputs import Inputs
from aiodag.compiler.program import Dataflow, Program
from aiodag.graph.actors import Actor
from aiodag.graph.flows import Flow
from aiodag.graph.hints import Hint


@dataclass(frozen=True)
class Plan:
    """It says what will run. `str()`, `mermaid()` and `diagram()` draw it."""

    inputs: Inputs
    streams: bool
    result_annotation: Any
    """This is the type of the result or, for a stream, of an item."""
    actors: Mapping[Actor, str]
    """It gives each actor's name. The order gives the places."""

    @property
    def name(self) -> str:
        return "graph"

    def stages(self) -> list[Actor]:
        """Gives the actors, in the order of their first calls."""
        raise NotImplementedError

    def diagram(self, prefix: str = "") -> drawing.Diagram:
        """Gives its nodes and arrows, as dicts and lists."""
        raise NotImplementedError

    def mermaid(self) -> str:
        return drawing.mermaid(self.diagram())

    def _outline(self) -> str:
        return f"({self.inputs}) -> {'stream' if self.streams else 'value'}"

    def __str__(self) -> str:
        return "\n".join([self._outline(), "actors", *drawing.actor_lines(self.actors)])


@dataclass(frozen=True)
class GraphPlan(Plan, Dataflow):
    programs: tuple[Program, ...]
    input_hints: tuple[tuple[int, Hint], ...]
    """Each hint comes with the index of its input."""

    def stages(self) -> list[Actor]:
        actors = list(self.actors)
        return list(dict.fromkeys(actors[call.place] for call in self.calls))

    def diagram(self, prefix: str = "") -> drawing.Diagram:
        return drawing.diagram(self, str(self.inputs), list(self.actors.values()), prefix)

    def _outline(self) -> str:
        return "\n".join([f"graph{super()._outline()}", *drawing.graph_lines(self, list(self.actors.values()))])


@dataclass(frozen=True)
class FlowPlan(Plan):
    flow: Flow
    graphs: Mapping[str, Plan]

    @property
    def name(self) -> str:
        return self.flow.name

    def stages(self) -> list[Actor]:
        return list(dict.fromkeys(actor for graph in self.graphs.values() for actor in graph.stages()))

    def diagram(self, prefix: str = "") -> drawing.Diagram:
        flow = drawing.Node(name=f"{prefix}flow", kind="flow", label=f"{self.flow.name}({self.inputs})")
        graphs = {name: inner.diagram(f"{prefix}{name}/") for name, inner in self.graphs.items()}
        return drawing.Diagram(nodes=[flow], arrows=[], graphs=graphs)

    def _outline(self) -> str:
        inner = [textwrap.indent(f"{name}: {each._outline()}", "  ") for name, each in self.graphs.items()]
        return "\n".join([f"flow {self.flow.name}{super()._outline()}", *inner])
