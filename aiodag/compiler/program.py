"""This module defines the parts of a plan, and the words that the rest of the runtime uses.

A *place* is an actor's index in the plan, or CLIENT. A *source* is a call's number, or INPUT. A *slot*
numbers one value of one request at one place. An *edge* carries all that one place needs from one source.

Two kinds of call have the place CLIENT. One reads a live input. The other is spread, and makes a request for each item.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Final, TypeAlias

from aiodag.graph.batching import Batching
from aiodag.graph.collectives import CollectiveOp
from aiodag.graph.functions import Kind
from aiodag.graph.hints import Hint
from aiodag.graph.nodes import rebuild

CLIENT: Final = -1
INPUT: Final = 0


@dataclass(frozen=True)
class Container:
    """This is a list, tuple or dict with slots inside."""

    kind: type
    keys: tuple[Any, ...]
    items: tuple[Template, ...]


Template: TypeAlias = int | Container


def fill(template: Template, values: Mapping[int, Any]) -> Any:
    if isinstance(template, int):
        return values[template]
    return rebuild(template.kind, template.keys, [fill(item, values) for item in template.items])


@dataclass(frozen=True)
class Edge:
    """Carries the parts at `paths` into `slots`: once, when the source ends, or for each item of a stream.

    An edge with no paths only says that its source has ended.
    """

    number: int
    source: int
    sender: int
    receiver: int
    stream: bool
    paths: tuple[tuple[Any, ...], ...]
    slots: tuple[int, ...]
    transport: str = "shm"
    """It says how its tensors travel. "auto" is left only where the choice depends on which GPUs the actors get."""
    reader: int = 0
    """A call in the client has edges of its own, which have its number here. The others to the client are outputs."""

    @property
    def ends(self) -> tuple[int, int]:
        """Gives its two places, whichever way it leads. They are the ranks of its process group, in order."""
        return min(self.sender, self.receiver), max(self.sender, self.receiver)

    def store(self, parts: Any, values: dict[int, Any]) -> None:
        for index, slot in enumerate(self.slots):
            values[slot] = parts[index]

    def picker(self) -> Callable[[Any], Any]:
        """Gives a function from the source's value to the sequence of parts that travels."""
        paths = self.paths
        if paths == ((),):
            return lambda value: (value,)
        if len(paths) == 1 and len(paths[0]) == 1:
            ((key,),) = paths
            return itemgetter(slice(key, key + 1)) if self.source == INPUT else lambda value: (value[key],)
        if len(paths) > 1 and all(len(path) == 1 for path in paths):
            return itemgetter(*(path[0] for path in paths))

        def pick(value: Any) -> list[Any]:
            parts = []
            for path in paths:
                part = value
                for step in path:
                    part = part[step]
                parts.append(part)
            return parts

        return pick


@dataclass(frozen=True)
class WholeRead:
    """Puts one part of every item on `edge` into `slot`: as an iterator, or in the client as a list."""

    edge: int
    part: int
    slot: int


class OpKind(enum.Enum):
    """An op's kind says how a worker runs a call."""

    DEF = enum.auto()
    COROUTINE = enum.auto()
    BATCH = enum.auto()
    STREAM = enum.auto()
    """The method is a generator, or is called for each item of a stream."""


@dataclass(frozen=True)
class Call:
    number: int
    name: str
    place: int
    method: str
    kind: Kind
    args: tuple[Template, ...]
    kwargs: Mapping[str, Template]
    needs: frozenset[int]
    """These sources must have ended before the call starts."""
    maps: tuple[int, ...]
    """The method is called for each item on these stream edges."""
    wholes: tuple[WholeRead, ...]
    states: Mapping[int, Callable[[], Any]]
    constants: Mapping[int, Any]
    slots: frozenset[int]
    """The call's arguments read these slots."""
    skipped_by: tuple[int, ...]
    """These slots hold other calls' results. It is skipped if one of them is SKIP."""
    is_choice: bool
    """It is true for an `either`, which has no method."""
    batching: Batching | None
    hints: tuple[Hint, ...]
    returns: int | None
    """If it is set, the method must return a tuple of this length."""
    collective: CollectiveOp | None
    """The call is one rank's part of this collective. Such a call has no method."""
    collective_places: tuple[int, ...]
    live_input: int | None = None
    """The call gives the items of the input with this index. It has no method."""

    @property
    def varying_slots(self) -> list[int]:
        """Gives the slots that it reads, without those of constants."""
        return sorted(self.slots.difference(self.constants))

    @property
    def streams(self) -> bool:
        return self.kind.yields or bool(self.maps)

    @property
    def op(self) -> OpKind:
        if self.streams:
            return OpKind.STREAM
        return OpKind.BATCH if self.batching else OpKind.COROUTINE if self.kind.is_async else OpKind.DEF


@dataclass(frozen=True)
class Output:
    """The user gets `template`, filled once. If `stream` names an edge, the user gets its items instead."""

    template: Template
    stream: int | None
    wholes: tuple[WholeRead, ...]
    constants: Mapping[int, Any]
    keeps_skips: bool = False
    """The results of a call that is spread go on into a graph, so a skipped one must not become None."""


@dataclass(frozen=True)
class Program:
    """A program is one actor's share of a plan."""

    place: int
    calls: tuple[Call, ...]
    edges: tuple[Edge, ...]
    source_names: Mapping[int, str]
    sequence_slot: int | None
    reports: bool
    """It is true if the worker must tell the client that its calls have ended, because no result implies that."""
    ordered: bool
    feeders: frozenset[int]
    """The items of these calls become those of the output stream."""
    least_window: int
    """A replica is always given this many requests at once. At 0, it is given all that are admitted."""
    is_autoscaled: bool
    has_fixed_window: bool = False
    """The window never grows beyond the least."""

    @property
    def neighbours(self) -> set[int]:
        """Gives the places of the other actors that share an edge with this one."""
        return {place for edge in self.edges for place in edge.ends} - {CLIENT, self.place}


@dataclass(frozen=True)
class Dataflow:
    """A dataflow holds all the calls of a graph, and the edges between them."""

    calls: tuple[Call, ...]
    edges: tuple[Edge, ...]
    output: Output
    labels: Mapping[int, str]
    """They say what each slot holds, for drawing."""

    def source_name(self, source: int) -> str:
        return "the input" if source == INPUT else self.calls[source - 1].name

    def readers(self, edge: Edge) -> str:
        """Says in words who reads the values on `edge`."""
        return " and ".join(call.name for call in self.calls if call.slots & set(edge.slots)) or "the output"
