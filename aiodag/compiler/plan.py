"""A plan says what a graph or a flow will run. It is a frozen value."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aiodag.compiler import drawing, spreading
from aiodag.compiler.inputs import Inputs
from aiodag.compiler.program import CLIENT, INPUT, Dataflow, Edge, Program
from aiodag.graph.actors import Actor
from aiodag.graph.flows import Flow
from aiodag.graph.hints import Hint


@dataclass(frozen=True, repr=False)
class Plan:
    """This says what a graph or a flow will run. Print it, or make it the value of a notebook's cell.

    Only the two methods below are meant for you. Its other attributes are the runtime's.
    """

    inputs: Inputs
    streams: bool
    result_annotation: Any
    """This is the type of the result or, for a stream, of an item."""
    actors: Mapping[Actor, str]
    """It gives each actor's name. The order gives the places. `all_actors` has those of the plans within it too."""
    held: Mapping[Actor, Mapping[str, Plan]]
    """Each of its actors that was given graphs has their plans here, by name."""
    ordered: bool

    @property
    def all_actors(self) -> dict[Actor, str]:
        """Gives its actors, and those of the graphs that they hold, in the order of their declarations."""
        found = {actor: name for _, part in self.all_parts() for actor, name in part.actors.items()}
        # In a plan that has been sent to an actor, the actors are only references.
        return dict(sorted(found.items(), key=lambda each: getattr(each[0], "_declared", 0)))

    def parts(self, prefix: str = "") -> Iterator[tuple[str, Plan]]:
        """Yields itself, a flow's graphs, and the graphs of the calls that are spread. Each has its prefix."""
        yield prefix, self

    def all_parts(self, prefix: str = "") -> Iterator[tuple[str, Plan]]:
        """Yields the parts of the held graphs too."""
        parts = list(self.parts(prefix))
        yield from parts
        holders = {part.actors[actor]: graphs for _, part in parts for actor, graphs in part.held.items()}
        for holder, graphs in holders.items():
            for name, inner in graphs.items():
                yield from inner.all_parts(f"{holder}/{name}/")

    @property
    def name(self) -> str:
        return "graph"

    def fixed_actors(self) -> set[Actor]:
        """Gives the actors that must have exactly one replica."""
        graphs = [part for _, part in self.all_parts() if isinstance(part, GraphPlan)]
        return {list(graph.actors)[place] for graph in graphs for place in graph.fixed_places()}

    def stages(self) -> list[Actor]:
        """Gives the actors, in the order of their first calls."""
        raise NotImplementedError

    def diagram(self, prefix: str = "") -> drawing.Diagram:
        """Gives its nodes and arrows, as dicts and lists.

        Args:
            prefix: It is put before the name of each node.
        """
        raise NotImplementedError

    def mermaid(self) -> str:
        """Draws it as a Mermaid flowchart."""
        return drawing.mermaid(self.diagram())

    def _outline(self) -> str:
        return f"({self.inputs}) -> {'stream' if self.streams else 'value'}"

    def _repr_html_(self) -> str:
        """A notebook shows this for a cell's value."""
        return f"<pre>{html.escape(str(self))}</pre>"

    def __repr__(self) -> str:
        held = [
            f"{plan.actors[actor]} holds {name}: {inner._outline()}"
            for plan in {id(each): each for _, each in self.all_parts() if isinstance(each, GraphPlan)}.values()
            for actor, graphs in plan.held.items()
            for name, inner in graphs.items()
        ]
        return "\n".join([self._outline(), *dict.fromkeys(held), "actors", *drawing.actor_lines(self.all_actors)])


@dataclass(frozen=True, repr=False)
class GraphPlan(Plan, Dataflow):
    programs: tuple[Program, ...]
    input_hints: tuple[tuple[int, Hint], ...]
    """Each hint comes with the index of its input."""
    feeders: frozenset[int]
    """The items of these calls become those of the output stream."""
    spread: Mapping[int, GraphPlan]
    """Each call that is spread has the graph for one item here. Its actor is a place only in that graph."""

    def parts(self, prefix: str = "") -> Iterator[tuple[str, Plan]]:
        yield prefix, self
        for number, inner in self.spread.items():
            yield prefix + spreading.prefix_of(number), inner

    def _actors_of_calls(self) -> dict[int, tuple[Actor, str]]:
        """Gives each call's actor and its name, by the call's number. A live input has none."""
        actors = list(self.actors.items())
        found = {call.number: actors[call.place] for call in self.calls if call.place != CLIENT}
        found |= {number: next(iter(inner.actors.items())) for number, inner in self.spread.items()}
        return dict(sorted(found.items()))

    def stages(self) -> list[Actor]:
        return list(dict.fromkeys(actor for actor, _ in self._actors_of_calls().values()))

    def edge_name(self, edge: Edge) -> tuple[str, str]:
        """Gives its source and its receiver, in the words of `stats()`."""
        receiver = "caller" if edge.receiver == CLIENT else list(self.actors.values())[edge.receiver]
        is_input = edge.source == INPUT or self.calls[edge.source - 1].live_input is not None
        return "input" if is_input else self.source_name(edge.source), receiver

    def shape(self) -> str:
        """Two plans with the same shape send the same frames for a request."""
        calls = [(call.name, call.place, call.kind.value, sorted(call.slots)) for call in self.calls]
        edges = [(edge.source, edge.receiver, edge.stream, edge.slots) for edge in self.edges]
        return repr((calls, edges, [each.name for each in self.inputs]))

    def fixed_places(self) -> set[int]:
        """Gives the places that process groups may join, which must therefore have exactly one replica."""
        ends = {place for edge in self.edges if edge.transport != "shm" for place in edge.ends}
        return ends.union(*(call.collective_places for call in self.calls))

    def diagram(self, prefix: str = "") -> drawing.Diagram:
        actors = {number: name for number, (_, name) in self._actors_of_calls().items()}
        drawn = drawing.diagram(self, str(self.inputs), actors, prefix)
        for _, part in self.parts():
            for actor, graphs in part.held.items():
                for name, inner in graphs.items():
                    drawn["graphs"][f"{part.actors[actor]}/{name}"] = inner.diagram(f"{part.actors[actor]}/{name}/")
        return drawn

    def _outline(self) -> str:
        return "\n".join([f"graph{super()._outline()}", *drawing.graph_lines(self, list(self.actors.values()))])


@dataclass(frozen=True, repr=False)
class FlowPlan(Plan):
    flow: Flow
    graphs: Mapping[str, Plan]

    @property
    def name(self) -> str:
        return self.flow.name

    def parts(self, prefix: str = "") -> Iterator[tuple[str, Plan]]:
        yield prefix, self
        for name, inner in self.graphs.items():
            yield from inner.parts(f"{prefix}{name}/")

    def stages(self) -> list[Actor]:
        return list(dict.fromkeys(actor for graph in self.graphs.values() for actor in graph.stages()))

    def diagram(self, prefix: str = "") -> drawing.Diagram:
        flow = drawing.Node(name=f"{prefix}flow", kind="flow", label=f"{self.flow.name}({self.inputs})")
        graphs = {name: inner.diagram(f"{prefix}{name}/") for name, inner in self.graphs.items()}
        return drawing.Diagram(nodes=[flow], arrows=[], graphs=graphs)

    def _outline(self) -> str:
        inner = [textwrap.indent(f"{name}: {each._outline()}", "  ") for name, each in self.graphs.items()]
        return "\n".join([f"flow {self.flow.name}{super()._outline()}", *inner])
