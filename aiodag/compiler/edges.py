"""Resolves the nodes in arguments to slots, and collects the edges that fill those slots."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiodag.compiler.inputs import Inputs
from aiodag.compiler.program import CLIENT, INPUT, Container, Edge, Template, WholeRead
from aiodag.errors import GraphError
from aiodag.graph.nodes import Argument, Node, State, Whole, is_container, placeholders, take_apart


@dataclass
class _OpenEdge:
    number: int
    paths: list[tuple[Any, ...]] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)


@dataclass
class Reads:
    """This lists what one call, or the output, reads."""

    place: int
    reader: int = 0
    """It is the number of a call in the client."""
    needs: set[int] = field(default_factory=set)
    maps: dict[int, int] = field(default_factory=dict)
    """It gives the edge of each stream that it reads item by item, by source."""
    wholes: list[WholeRead] = field(default_factory=list)
    states: dict[int, Callable[[], Any]] = field(default_factory=dict)
    constants: dict[int, Any] = field(default_factory=dict)
    slots: set[int] = field(default_factory=set)
    results: set[int] = field(default_factory=set)
    """Other calls fill these of the `slots`."""


class EdgeBuilder:
    def __init__(self, inputs: Inputs, places: Sequence[int], names: Sequence[str]) -> None:
        """`places` and `names` are indexed by source."""
        self._inputs = inputs
        self._places = places
        self._names = names
        self._edges: dict[tuple[int, int, bool, int], _OpenEdge] = {}
        self._states: dict[tuple[State, int], int] = {}
        self.stream_sources: set[int] = set()
        self.sequence_slots: dict[int, int] = {}
        self.labels: dict[int, str] = {}

    def edges(self) -> tuple[Edge, ...]:
        return tuple(
            Edge(each.number, source, self._places[source], place, stream, (*each.paths,), (*each.slots,), reader=call)
            for (source, place, stream, call), each in self._edges.items()
        )

    def wait_for(self, source: int, reads: Reads) -> None:
        self._edge(source, reads, stream=False)
        reads.needs.add(source)

    def template(self, value: Any, reads: Reads) -> Template:
        if is_container(value) and any(True for _ in placeholders(value)):
            keys, items = take_apart(value)
            return Container(type(value), keys, tuple(self.template(item, reads) for item in items))
        if isinstance(value, Node):
            slot = self._node(value, reads)
            if not isinstance(value._source, Argument):
                reads.results.add(slot)
        elif isinstance(value, Whole):
            slot = self._whole(value, reads)
        elif isinstance(value, State):
            slot = self._state(value, reads)
        else:
            slot = self._new_slot(" ".join(reprlib.repr(value).split()))
            reads.constants[slot] = value
        reads.slots.add(slot)
        return slot

    def _node(self, node: Node, reads: Reads) -> int:
        if isinstance(node._source, Argument):
            source, path = INPUT, (self._inputs.index(node._source), *node._path)
        else:
            source, path = node._source.number, node._path
        stream = source in self.stream_sources
        edge = self._edge(source, reads, stream)
        if stream:
            reads.maps[source] = edge.number
        else:
            reads.needs.add(source)
        return edge.slots[self._part(edge, path, describe(node))]

    def _whole(self, whole: Whole, reads: Reads) -> int:
        node = whole.node
        source = node._source.number
        if source not in self.stream_sources:
            raise GraphError(f"whole() takes a stream, but {self._names[source]} gives one value")
        edge = self._edge(source, reads, stream=True)
        part = self._part(edge, node._path, describe(node))
        slot = self._new_slot(f"whole({describe(node)})")
        reads.wholes.append(WholeRead(edge.number, part, slot))
        return slot

    def _state(self, state: State, reads: Reads) -> int:
        if reads.place == CLIENT and not reads.reader:
            raise GraphError("a State lives on an actor, so it cannot be an output")
        if (state, reads.place) not in self._states:
            self._states[state, reads.place] = self._new_slot("State()")
        # The sequence's number travels as one more input, after the caller's own.
        edge = self._edge(INPUT, reads, stream=False)
        self.sequence_slots[reads.place] = edge.slots[self._part(edge, (len(self._inputs),), "sequence")]
        reads.needs.add(INPUT)
        slot = self._states[state, reads.place]
        reads.states[slot] = state.factory
        return slot

    def _edge(self, source: int, reads: Reads, stream: bool) -> _OpenEdge:
        return self._edges.setdefault((source, reads.place, stream, reads.reader), _OpenEdge(len(self._edges)))

    def _part(self, edge: _OpenEdge, path: tuple[Any, ...], label: str) -> int:
        for part, known in enumerate(edge.paths):
            if len(known) == len(path) and all(map(same_key, known, path)):
                return part
        edge.paths.append(path)
        edge.slots.append(self._new_slot(label))
        return len(edge.paths) - 1

    def _new_slot(self, label: str) -> int:
        slot = len(self.labels)
        self.labels[slot] = label
        return slot


def same_key(first: Any, second: Any) -> bool:
    # Keys can be arrays, which do not compare to a truth value.
    return first is second or (type(first) is type(second) and type(first) in (int, str) and first == second)


def describe(node: Node) -> str:
    source = node._source
    if not isinstance(source, Argument):
        root = f"%{source.number}"
    elif source.key is None:
        root = "inp"
    else:
        root = f"inp.{source.key}" if str(source.key).isidentifier() else f"inp[{source.key!r}]"
    return root + "".join(f"[{reprlib.repr(key)}]" for key in node._path)


def numbered(names: Sequence[str], taken: Mapping[str, Any], separator: str) -> list[str]:
    """Makes `names` distinct from each other and from `taken`, by numbering the repeats."""
    used = set(taken)
    counts: dict[str, int] = {}
    distinct = []
    for name in names:
        candidate = name
        while candidate in used:
            counts[name] = counts.get(name, 1) + 1
            candidate = f"{name}{separator}{counts[name]}"
        used.add(candidate)
        distinct.append(candidate)
    return distinct
