"""Runs the passes: name the actors, infer the inputs, wire the calls, check the streams, split by actor."""

from __future__ import annotations

import dataclasses
import inspect
import logging
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from aiodag.compiler.edges import EdgeBuilder, Reads, describe, numbered
from aiodag.compiler.inputs import Inputs, flow_inputs, graph_inputs
from aiodag.compiler.plan import FlowPlan, GraphPlan, Plan
from aiodag.compiler.program import CLIENT, INPUT, Call, Edge, OpKind, Output, Program
from aiodag.compiler.results import annotation_of
from aiodag.compiler.spreading import check_spread, graph_for_one_item, preceding
from aiodag.compiler.streams import check_streams
from aiodag.compiler.transports import choose_transports
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor, Method
from aiodag.graph.autoscale import Autoscale
from aiodag.graph.choices import ChoiceMethod
from aiodag.graph.collectives import CollectiveMethod
from aiodag.graph.fields import is_field, with_plain_defaults
from aiodag.graph.flows import Flow
from aiodag.graph.functions import async_iterator_in, result_annotation
from aiodag.graph.hints import Hint
from aiodag.graph.live import LiveMethod, is_live
from aiodag.graph.nodes import Argument, BoundCall, CallNode, InputNode, MultiOutputNode, Node, Whole, nodes_in


def make_plan(target: Any, *, ordered: bool = False, names: Mapping[Actor, str] | None = None) -> Plan:
    """Plans a graph or a flow. `names` names the actors where they are part of something larger."""
    actors = sorted(set(_actors(target)), key=lambda actor: actor._declared)
    names = names or _name_actors(sorted(_with_held(actors, ()), key=lambda actor: actor._declared))
    own = {actor: names[actor] for actor in actors}
    held = {
        actor: {name: make_plan(graph, names=names) for name, graph in graphs.items()}
        for actor in actors
        if (graphs := actor._without_graphs()[1])
    }
    if not isinstance(target, Flow):
        return _plan_graph(target, own, held, ordered)
    return FlowPlan(
        inputs=flow_inputs(target),
        streams=target.kind.yields,
        result_annotation=result_annotation(target.function),
        actors=own,
        held=held,
        flow=target,
        graphs={name: make_plan(each, ordered=ordered, names=names) for name, each in target.graphs.items()},
        ordered=ordered,
    )


def plan_one_call(method: Method, positions: int, keywords: Sequence[str], name: str) -> GraphPlan:
    with InputNode() as inp:
        node = method.bind(*[inp[each] for each in range(positions)], **{each: inp[each] for each in keywords})
    return _plan_graph(node, {method.actor: name}, {}, ordered=False)


def _actors(target: Any) -> Iterator[Actor]:
    if isinstance(target, Flow):
        for inner in target.graphs.values():
            yield from _actors(inner)
    else:
        yield from (call.method.actor for call in _bound_calls(target) if not is_live(call))


def _with_held(actors: Iterable[Actor], holders: tuple[Actor, ...]) -> set[Actor]:
    found = set(actors)
    for actor in list(found):
        if actor in holders:
            raise GraphError(f"{actor} is given a graph that holds {actor} itself, so neither could start first")
        for graph in actor._without_graphs()[1].values():
            if actor._options.ranks > 1:
                raise GraphError(f"{actor} has ranks, whose methods cannot await, so it cannot be given a graph")
            found |= _with_held(_actors(graph), (*holders, actor))
    return found


def _bound_calls(graph: Any) -> list[BoundCall]:
    if not isinstance(graph, Node | Whole | MultiOutputNode):
        raise GraphError(
            f"expected a graph or a flow, not {type(graph).__name__}. A graph is the node that "
            "`method.bind(...)` returns, or an aiodag.MultiOutputNode of several"
        )
    blocks = {node._block for node in nodes_in(graph)}
    if len(blocks) != 1:
        raise GraphError(f"the outputs must be nodes of one `with` block, but they come from {len(blocks)}")
    return blocks.pop().calls


def _name_actors(actors: Sequence[Actor]) -> dict[Actor, str]:
    explicit: dict[str, Actor] = {}
    for actor in actors:
        name = actor._options.name
        if name is not None and explicit.setdefault(name, actor) is not actor:
            raise GraphError(f"two actors are named {name!r}")
    unnamed = [repr(actor) for actor in actors if actor._options.name is None]
    defaults = iter(numbered(unnamed, explicit, "_"))
    return {actor: actor._options.name or next(defaults) for actor in actors}


def _plan_graph(
    graph: Any,
    named: Mapping[Actor, str],
    held: Mapping[Actor, Mapping[str, Plan]],
    ordered: bool,
    spread_name: str | None = None,
) -> GraphPlan:
    """With `spread_name`, it is the graph for one item of the call that has this name."""
    bound = _bound_calls(graph)
    inputs = graph_inputs(bound, graph)
    on_actors = {call: call.method.actor for call in bound if not (call.is_spread or is_live(call))}
    actors = {actor: name for actor, name in named.items() if actor in on_actors.values()}
    place_of = {actor: place for place, actor in enumerate(actors)}
    places = [CLIENT, *(place_of[on_actors[call]] if call in on_actors else CLIENT for call in bound)]
    names = ["the input", *numbered([spread_name or _name_of(call, named) for call in bound], {}, "#")]
    builder = EdgeBuilder(inputs, places, names)
    hints = next(nodes_in(graph))._block.hints
    hints_of = {each: [hint for source, hint in hints if source is each] for each in bound}
    wired: list[Call] = []
    for each in bound:
        after = [call.number for call in each.after]
        if each.is_spread and not is_live(each):
            after += preceding(wired, place_of.get(each.method.actor))
        wired.append(_wire_call(each, after, places, names[each.number], hints_of[each], builder, ordered, inputs))
    calls = tuple(wired)
    output = dataclasses.replace(_wire_output(graph, builder, names), keeps_skips=spread_name is not None)
    edges = choose_transports(builder.edges(), calls, actors)
    spread = {}
    for each, call in zip(bound, calls, strict=True):
        if each.is_spread:
            check_spread(call, calls, edges, ordered)
            spread[call.number] = _plan_graph(graph_for_one_item(each, call), named, held, False, call.name)
    check_streams(calls, edges)
    feeders = _feeders(calls, edges, output)
    programs = [
        _program(place, calls, edges, names, builder.sequence_slots.get(place), ordered, feeders, actor)
        for actor, place in place_of.items()
    ]
    return GraphPlan(
        inputs=inputs,
        streams=output.stream is not None,
        result_annotation=annotation_of(graph),
        actors=actors,
        held={actor: graphs for actor, graphs in held.items() if actor in actors},
        ordered=ordered,
        calls=calls,
        edges=edges,
        output=output,
        programs=tuple(programs if spread_name is None else map(_with_short_window, programs)),
        labels=builder.labels,
        input_hints=tuple(
            (inputs.index(source), hint) for source, hint in hints if isinstance(source, Argument) and hint.checks
        ),
        feeders=feeders,
        spread=spread,
    )


def _name_of(call: BoundCall, actors: Mapping[Actor, str]) -> str:
    if call.is_spread and isinstance(call.method, LiveMethod | ChoiceMethod | CollectiveMethod):
        raise GraphError(f"spread() goes on a call of an actor's method, not on {call.method.name}")
    if is_live(call):
        return f"streamed({describe(call.args[0])})"
    return f"{actors[call.method.actor]}.{call.method.name}"


def _with_short_window(program: Program) -> Program:
    """The window stays short, because an item that waits at one replica cannot go to another that has become free."""
    size = batching.max_size if (batching := program.calls[0].batching) else 1
    return dataclasses.replace(program, least_window=program.least_window and 2 * size, has_fixed_window=True)


def _with_defaults(bound: BoundCall) -> inspect.BoundArguments | BoundCall:
    """Defaults become arguments where Python's own would not do.

    All calls of a batched method must have one form, with each default as a list too. A `Field(3)` must arrive as 3.
    """
    signature = bound.method.signature
    if not (bound.method.batching or any(is_field(each.default) for each in signature.parameters.values())):
        return bound
    given = with_plain_defaults(signature).bind(*bound.args, **bound.kwargs)
    given.apply_defaults()
    return given


def _wire_call(
    bound: BoundCall,
    after: Sequence[int],
    places: Sequence[int],
    name: str,
    hints: Sequence[Hint],
    builder: EdgeBuilder,
    ordered: bool,
    inputs: Inputs,
) -> Call:
    place = places[bound.number]
    collective = bound.method.collective if isinstance(bound.method, CollectiveMethod) else None
    reads = Reads(place, bound.number if place == CLIENT else 0)
    is_choice = isinstance(bound.method, ChoiceMethod)
    batching = bound.method.batching
    arguments = _with_defaults(bound)
    args = () if is_live(bound) else tuple(builder.template(value, reads) for value in arguments.args)
    kwargs = {keyword: builder.template(value, reads) for keyword, value in arguments.kwargs.items()}
    if batching and ordered:
        raise GraphError(f"{name} is batched, but with ordered=True an actor takes one request at a time")
    if batching and reads.wholes:
        raise GraphError(f"{name} is batched, so it cannot take whole(): one slow stream would hold up the others")
    if reads.maps:
        _warn_of_a_missing_whole(bound, name, builder.stream_sources)
    for earlier in after:
        builder.wait_for(earlier, reads)
    # The input edge also tells an actor that a request exists and, by its order, which request is next.
    if place != CLIENT and (ordered or not (reads.needs or reads.maps)):
        builder.wait_for(INPUT, reads)
    call = Call(
        number=bound.number,
        name=name,
        place=place,
        method=bound.method.name,
        kind=bound.method.kind,
        args=args,
        kwargs=kwargs,
        needs=frozenset(reads.needs),
        maps=tuple(reads.maps.values()),
        wholes=tuple(reads.wholes),
        states=reads.states,
        constants=reads.constants,
        slots=frozenset(reads.slots),
        skipped_by=() if is_choice or collective else tuple(reads.results),
        is_choice=is_choice,
        batching=batching,
        hints=tuple(hints),
        returns=bound.returns,
        collective=collective,
        collective_places=tuple(places[number] for number in collective.calls) if collective else (),
        live_input=inputs.index(bound.args[0]._source) if is_live(bound) else None,
    )
    if call.streams:
        builder.stream_sources.add(call.number)
    return call


def _warn_of_a_missing_whole(bound: BoundCall, name: str, streams: Container[int]) -> None:
    """It is not refused, because nothing else holds a method to its annotations."""
    signature = bound.method.signature
    for parameter, value in signature.bind_partial(*bound.args, **bound.kwargs).arguments.items():
        is_stream = isinstance(value, CallNode) and value._source.number in streams
        if is_stream and async_iterator_in(bound.method.annotation(signature.parameters[parameter].annotation)):
            logging.getLogger("aiodag").warning(
                "%s is called for each item of a stream, but its parameter %r is annotated as an async iterator. "
                "To give it the whole stream, bind it to aiodag.whole(node)",
                name,
                parameter,
            )


def _wire_output(graph: Any, builder: EdgeBuilder, names: Sequence[str]) -> Output:
    reads = Reads(CLIENT)
    several = isinstance(graph, MultiOutputNode)
    template = builder.template(graph.outputs if several else graph, reads)
    if several and reads.maps:
        raise GraphError(
            f"{names[next(iter(reads.maps))]} is a stream, so it goes into a MultiOutputNode only as "
            "aiodag.whole(node), the list of its items"
        )
    return Output(template, next(iter(reads.maps.values()), None), tuple(reads.wholes), reads.constants)


def _program(
    place: int,
    calls: Sequence[Call],
    edges: Sequence[Edge],
    names: Sequence[str],
    sequence_slot: int | None,
    ordered: bool,
    feeders: frozenset[int],
    actor: Actor,
) -> Program:
    own_calls = tuple(call for call in calls if call.place == place)
    own_edges = tuple(edge for edge in edges if place in (edge.sender, edge.receiver))
    # Whatever waits for a plain call ends after it, so its end needs no frame of its own.
    awaited = {edge.source for edge in own_edges}
    return Program(
        place=place,
        calls=own_calls,
        edges=own_edges,
        source_names={source: names[source] for source in awaited},
        sequence_slot=sequence_slot,
        reports=any(call.streams or call.wholes or call.number not in awaited for call in own_calls),
        ordered=ordered,
        feeders=feeders,
        least_window=0 if ordered else _least_window(own_calls, calls, actor),
        is_autoscaled=isinstance(actor._options.replicas, Autoscale),
    )


def _least_window(own: Sequence[Call], calls: Sequence[Call], actor: Actor) -> int:
    """Only an actor whose calls wait for each other has a window. The least one keeps every stage busy."""
    serial = [call for call in own if call.op in (OpKind.DEF, OpKind.BATCH) and not call.is_choice]
    # Requests that take another branch must not wait behind this one's. An autoscaled branch is meant to catch up.
    is_branch = any(call.is_choice for call in calls) and any(call.skipped_by for call in serial)
    if not serial or (is_branch and not isinstance(actor._options.replicas, Autoscale)):
        return 0
    places = {call.place for call in calls} - {CLIENT}
    return 2 + 2 * len(places) + 2 * sum(call.batching.max_size for call in calls if call.batching)


def _feeders(calls: Sequence[Call], edges: Sequence[Edge], output: Output) -> frozenset[int]:
    feeders = set() if output.stream is None else {edges[output.stream].source}
    for call in reversed(calls):
        if call.number in feeders:
            feeders |= {edges[edge].source for edge in call.maps}
    return frozenset(feeders)
