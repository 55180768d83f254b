"""Draws a plan as text, as plain data of nodes and arrows, or as a Mermaid flowchart of that data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NotRequired, TypedDict

from aiodag.compiler.program import CLIENT, INPUT, Call, Dataflow, Edge, Template
from aiodag.graph.actors import Actor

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
    """The launcher may put TCP in the place of the planned shared memory. An `after` carries nothing."""


class Diagram(TypedDict):
    """A node comes after all that it reads. A flow is one node, with a diagram for each of its graphs."""

    nodes: list[Node]
    arrows: list[Arrow]
    graphs: dict[str, Diagram]


def actor_lines(actors: Mapping[Actor, str]) -> Iterator[str]:
    for actor, name in actors.items():
        options = actor._options
        resources = f"num_gpus={options.num_gpus:g}, num_cpus={options.num_cpus:g}, threads={options.threads}"
        for option in ("replicas", "ranks"):
            resources += f", {option}={count}" if (count := getattr(options, option)) != 1 else ""
        yield f"  {name}: {actor._blueprint.cls.__name__}, {resources}"


def graph_lines(plan: Dataflow, actors: list[str]) -> list[str]:
    lines = []
    for call in plan.calls:
        if call.live_input is not None:
            lines.append(f"  %{call.number} = {call.name}  [live input]")
            continue
        arguments = [_label(plan, each) for each in call.args]
        arguments += [f"{keyword}={_label(plan, each)}" for keyword, each in call.kwargs.items()]
        notes = [_kind(call), *(["per item"] if call.maps else [])]
        notes += ["spread"] if call.place == CLIENT else []
        notes += [f"batches of {call.batching.max_size}"] if call.batching else []
        notes += [f"after %{source}" for source in _waited_for(plan, call)]
        lines.append(f"  %{call.number} = {call.name}({', '.join(arguments)})  [{', '.join(notes)}]")
    lines.append(f"  return {_label(plan, plan.output.template)}")
    names = {CLIENT: "caller", **dict(enumerate(actors))}
    lines.append("  edges")
    for edge in plan.edges:
        source = "inp" if edge.source == INPUT else f"%{edge.source}"
        lines.append(f"    {source} {'=>' if edge.stream else '->'} {names[edge.receiver]}: {_transport(edge)}")
    return lines


def _kind(call: Call) -> str:
    if (collective := call.collective) is None:
        return call.kind.value
    details = [
        *([collective.op.value] if collective.op else []),
        *([] if collective.root is None else [f"root {collective.root}"]),
    ]
    return ", ".join([f"rank {collective.calls.index(call.number)} of {len(collective.calls)}", *details])


def _transport(edge: Edge) -> str:
    if edge.sender == edge.receiver:
        return _IN_PROCESS
    return "cuda_ipc on one GPU, else nccl" if edge.transport == "auto" else edge.transport


def _label(plan: Dataflow, template: Template) -> str:
    if isinstance(template, int):
        return plan.labels[template]
    items = [_label(plan, each) for each in template.items]
    if template.kind is dict:
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(template.keys, items, strict=True)) + "}"
    return f"[{', '.join(items)}]" if template.kind is list else f"({', '.join(items)})"


def _read_by(plan: Dataflow, call: Call) -> list[Edge]:
    wholes = {each.edge for each in call.wholes}
    return [each for each in plan.edges if each.number in wholes or call.slots.intersection(each.slots)]


def _waited_for(plan: Dataflow, call: Call) -> list[int]:
    read = {edge.source for edge in _read_by(plan, call) if not edge.stream}
    return sorted(call.needs - read - {INPUT})


def diagram(plan: Dataflow, inputs: str, actors: Mapping[int, str], prefix: str) -> Diagram:
    """`actors` is by call. A live input has none, and is drawn as a stream from the input."""
    calls = [each for each in plan.calls if each.number in actors]
    start = Node(name=f"{prefix}input", kind="input", label=f"input({inputs})")
    end = Node(name=f"{prefix}output", kind="output", label="output")
    nodes = {c.number: Node(name=prefix + c.name, kind="call", label=c.name, actor=actors[c.number]) for c in calls}

    def carrying(edge: Edge, target: Node) -> Arrow:
        source, kind = nodes.get(edge.source, start)["name"], "stream" if edge.stream else "value"
        transport = "shm" if edge.reader else _transport(edge)
        return Arrow(source=source, target=target["name"], kind=kind, transport=transport)  # type: ignore[typeddict-item]

    arrows = []
    for call in calls:
        target = nodes[call.number]
        arrows += [carrying(edge, target) for edge in _read_by(plan, call)]
        for source in (nodes.get(each, start) for each in _waited_for(plan, call)):
            arrows.append(Arrow(source=source["name"], target=target["name"], kind="after", transport=None))
    arrows += [carrying(edge, end) for edge in plan.edges if edge.receiver == CLIENT and not edge.reader]
    return Diagram(nodes=[start, *nodes.values(), end], arrows=arrows, graphs={})


def mermaid(drawn: Diagram) -> str:
    return "\n".join(["flowchart LR", *(f"  {line}" for line in _flowchart(drawn, "n"))])


def _flowchart(drawn: Diagram, prefix: str) -> Iterator[str]:
    """Values are plain arrows, streams thick ones, and `after` dotted ones."""
    ids: dict[str, str] = {}
    for number, node in enumerate(drawn["nodes"]):
        ids[node["name"]] = own = prefix + {"flow": "", "output": "out"}.get(node["kind"], str(number))
        is_call, label = node["kind"] == "call", _quoted(node["label"])
        yield f"{own}[{label}]" if is_call else f"{own}([{label}])"
        for arrow in drawn["arrows"]:
            if arrow["target"] == node["name"]:
                transport = arrow["transport"] if is_call else None
                note = f"|{_quoted(transport)}|" if transport and transport not in ("shm", _IN_PROCESS) else ""
                yield f"{ids[arrow['source']]} {_MERMAID_ARROWS[arrow['kind']]}{note} {own}"
    for index, (name, inner) in enumerate(drawn["graphs"].items()):
        yield f"subgraph {prefix}_g{index}[{_quoted(name)}]"
        yield from (f"  {line}" for line in _flowchart(inner, f"{prefix}_{index}_"))
        yield "end"
        holders = (ids[node["name"]] for node in drawn["nodes"] if name.startswith(f"{node.get('actor')}/"))
        yield f"{next(holders, prefix)} <--> {prefix}_g{index}"


def _quoted(label: str) -> str:
    return '"' + re.sub(r"[^\w .,()=\[\]-]", lambda found: f"#{ord(found[0])};", label) + '"'
