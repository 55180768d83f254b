"""Draws a plan as text, as plain data of nodes and arrows, or as a Mermaid flowchart of that data."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import Literal, NotRequired, TypedDict

from aiodag.compiler import plan as plans

_IN_PROCESS = "in process"
_MERMAID_ARROWS = {"value": "-->", "stream": "==>", "after": "-.->"}


class Node(TypedDict):
    name: str
    """A call's is the one that it has in `dag.stats().nodes`."""
    kind: Literal["input", "call", "output", "flow"]
    label: str
    actor: NotRequired[str]


class Arrow(TypedDict):
    source: str
    target: str
    kind: Literal["value", "stream", "after"]
    transport: str | None
    """As planned: the launcher may put TCP in the place of shared memory. An `after` carries nothing."""


class Diagram(TypedDict):
    """A node comes after all that it reads. A flow is one node, with a diagram for each of its graphs."""

    nodes: list[Node]
    arrows: list[Arrow]
    graphs: dict[str, Diagram]


def text(plan: plans.Plan) -> str:
    actors = []
    for actor, name in plan.actors.items():
        options = actor._options
        resources = f"num_gpus={options.num_gpus:g}, num_cpus={options.num_cpus:g}, threads={options.threads}"
        for option in ("replicas", "ranks"):
            resources += f", {option}={count}" if (count := getattr(options, option)) > 1 else ""
        actors.append(f"  {name}: {actor._blueprint.cls.__name__}, {resources}")
    return "\n".join([_outline(plan), "actors", *actors])


def _outline(plan: plans.Plan) -> str:
    heading = f"({plan.inputs}) -> {'stream' if plan.streams else 'value'}"
    if isinstance(plan, plans.FlowPlan):
        inner = [textwrap.indent(f"{name}: {_outline(each)}", "  ") for name, each in plan.graphs.items()]
        return "\n".join([f"flow {plan.flow.name}{heading}", *inner])
    assert isinstance(plan, plans.GraphPlan)
    lines = [f"graph{heading}"]
    for call in plan.calls:
        arguments = [_label(plan, each) for each in call.args]
        arguments += [f"{keyword}={_label(plan, each)}" for keyword, each in call.kwargs.items()]
        notes = [_kind(call), *(["per item"] if call.maps else [])]
        notes += [f"batches of {call.batching.max_size}"] if call.batching else []
        notes += [f"after %{source}" for source in _waited_for(plan, call)]
        lines.append(f"  %{call.number} = {call.name}({', '.join(arguments)})  [{', '.join(notes)}]")
    lines.append(f"  return {_label(plan, plan.output.template)}")
    names = {plans.CLIENT: "caller", **dict(enumerate(plan.actors.values()))}
    lines.append("  edges")
    for edge in plan.edges:
        source = "inp" if edge.source == plans.INPUT else f"%{edge.source}"
        lines.append(f"    {source} {'=>' if edge.stream else '->'} {names[edge.receiver]}: {_transport(edge)}")
    return "\n".join(lines)


def _kind(call: plans.Call) -> str:
    if (collective := call.collective) is None:
        return call.kind.value
    details = [
        *([collective.op.value] if collective.op else []),
        *([] if collective.root is None else [f"root {collective.root}"]),
    ]
    return ", ".join([f"rank {collective.calls.index(call.number)} of {len(collective.calls)}", *details])


def _transport(edge: plans.Edge) -> str:
    if edge.sender == edge.receiver:
        return _IN_PROCESS
    return "cuda_ipc on one GPU, else nccl" if edge.transport == "auto" else edge.transport


def _label(plan: plans.GraphPlan, template: plans.Template) -> str:
    if isinstance(template, int):
        return plan.labels[template]
    items = [_label(plan, each) for each in template.items]
    if template.kind is dict:
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(template.keys, items, strict=True)) + "}"
    return f"[{', '.join(items)}]" if template.kind is list else f"({', '.join(items)})"


def _read_by(plan: plans.GraphPlan, call: plans.Call) -> list[plans.Edge]:
    wholes = {each.edge for each in call.wholes}
    return [each for each in plan.edges if each.number in wholes or call.slots.intersection(each.slots)]


def _waited_for(plan: plans.GraphPlan, call: plans.Call) -> list[int]:
    read = {edge.source for edge in _read_by(plan, call) if not edge.stream}
    return sorted(call.needs - read - {plans.INPUT})


def diagram(plan: plans.Plan, prefix: str = "") -> Diagram:
    if isinstance(plan, plans.FlowPlan):
        flow = Node(name=f"{prefix}flow", kind="flow", label=f"{plan.flow.name}({plan.inputs})")
        graphs = {name: diagram(inner, f"{prefix}{name}/") for name, inner in plan.graphs.items()}
        return Diagram(nodes=[flow], arrows=[], graphs=graphs)
    assert isinstance(plan, plans.GraphPlan)
    actors = list(plan.actors.values())
    nodes = [Node(name=f"{prefix}input", kind="input", label=f"input({plan.inputs})")]
    nodes += [
        Node(name=prefix + each.name, kind="call", label=each.name, actor=actors[each.place]) for each in plan.calls
    ]
    nodes.append(Node(name=f"{prefix}output", kind="output", label="output"))

    def carrying(edge: plans.Edge, target: Node) -> Arrow:
        source = nodes[edge.source]["name"]
        return Arrow(
            source=source, target=target["name"], kind="stream" if edge.stream else "value", transport=_transport(edge)
        )

    arrows = []
    for call in plan.calls:
        target = nodes[call.number]
        arrows += [carrying(edge, target) for edge in _read_by(plan, call)]
        for source in _waited_for(plan, call):
            arrows.append(Arrow(source=nodes[source]["name"], target=target["name"], kind="after", transport=None))
    arrows += [carrying(edge, nodes[-1]) for edge in plan.edges if edge.receiver == plans.CLIENT]
    return Diagram(nodes=nodes, arrows=arrows, graphs={})


def mermaid(plan: plans.Plan) -> str:
    return "\n".join(["flowchart LR", *(f"  {line}" for line in _flowchart(diagram(plan), "n"))])


def _flowchart(drawn: Diagram, prefix: str) -> Iterator[str]:
    """Values are plain arrows, streams thick ones, and `after` dotted ones."""
    ids: dict[str, str] = {}
    for number, node in enumerate(drawn["nodes"]):
        ids[node["name"]] = own = prefix + {"flow": "", "output": "out"}.get(node["kind"], str(number))
        is_call, label = node["kind"] == "call", _quoted(node["label"])
        yield f"{own}[{label}]" if is_call else f"{own}([{label}])"
        for arrow in drawn["arrows"]:
            if arrow["target"] == node["name"]:
                transport = arrow["transport"]
                note = (
                    f"|{_quoted(transport)}|" if is_call and transport and transport not in ("shm", _IN_PROCESS) else ""
                )
                yield f"{ids[arrow['source']]} {_MERMAID_ARROWS[arrow['kind']]}{note} {own}"
    for index, (name, inner) in enumerate(drawn["graphs"].items()):
        yield f"subgraph {prefix}_g{index}[{_quoted(name)}]"
        yield from (f"  {line}" for line in _flowchart(inner, f"{prefix}_{index}_"))
        yield "end"
        yield f"{prefix} <--> {prefix}_g{index}"


def _quoted(label: str) -> str:
    return '"' + re.sub(r"[^\w .,()=\[\]-]", lambda found: f"#{ord(found[0])};", label) + '"'
