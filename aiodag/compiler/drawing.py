"""Draws a plan as text or as a Mermaid flowchart."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator

from aiodag.compiler import plan as plans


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
    names = {plans.CALLER: "caller", **dict(enumerate(plan.actors.values()))}
    lines.append("  edges")
    for edge in plan.edges:
        source = "inp" if edge.source == plans.INPUT else f"%{edge.source}"
        lines.append(f"    {source} {'=>' if edge.stream else '->'} {names[edge.receiver]}: {_transport(edge)}")
    return "\n".join(lines)


def _kind(call: plans.Call) -> str:
    if (round := call.round) is None:
        return call.kind.value
    details = [*([round.op.value] if round.op else []), *([] if round.root is None else [f"root {round.root}"])]
    return ", ".join([f"rank {round.calls.index(call.number)} of {len(round.calls)}", *details])


def _transport(edge: plans.Edge) -> str:
    if edge.sender == edge.receiver:
        return "in process"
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


def mermaid(plan: plans.Plan) -> str:
    return "\n".join(["flowchart LR", *(f"  {line}" for line in _flowchart(plan, "n"))])


def _flowchart(plan: plans.Plan, prefix: str) -> Iterator[str]:
    """Values are plain arrows, streams thick ones, and `after` dotted ones."""
    if isinstance(plan, plans.FlowPlan):
        yield f"{prefix}([{_quoted(f'{plan.flow.name}({plan.inputs})')}])"
        for index, (name, inner) in enumerate(plan.graphs.items()):
            yield f"subgraph {prefix}_g{index}[{_quoted(name)}]"
            yield from (f"  {line}" for line in _flowchart(inner, f"{prefix}_{index}_"))
            yield "end"
            yield f"{prefix} <--> {prefix}_g{index}"
        return
    assert isinstance(plan, plans.GraphPlan)
    yield f"{prefix}{plans.INPUT}([{_quoted(f'input({plan.inputs})')}])"
    for call in plan.calls:
        yield f"{prefix}{call.number}[{_quoted(call.name)}]"
        for edge in _read_by(plan, call):
            label = "" if edge.transport == "shm" else f"|{_quoted(_transport(edge))}|"
            yield f"{prefix}{edge.source} {'==>' if edge.stream else '-->'}{label} {prefix}{call.number}"
        for source in _waited_for(plan, call):
            yield f"{prefix}{source} -.-> {prefix}{call.number}"
    yield f'{prefix}out(["output"])'
    for edge in plan.edges:
        if edge.receiver == plans.CALLER:
            yield f"{prefix}{edge.source} {'==>' if edge.stream else '-->'} {prefix}out"


def _quoted(label: str) -> str:
    return '"' + re.sub(r"[^\w .,()=\[\]-]", lambda found: f"#{ord(found[0])};", label) + '"'
