"""Refuses graphs whose streams could hang.

Streams are bounded, so one reader that is not reading stops the producer, and with it every other reader.
Calls joined by streams therefore form a *pipeline*, none of which is sure to end until all have started.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence

from aiodag.compiler.program import CLIENT, INPUT, Call, Edge
from aiodag.errors import GraphError

Event = tuple[str, int]


class _Groups:
    """This keeps disjoint sets of call numbers."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def find(self, number: int) -> int:
        while number in self._parents:
            number = self._parents[number]
        return number

    def join(self, earlier: int, later: int) -> bool:
        """Gives False if they were in one set already."""
        earlier, later = self.find(earlier), self.find(later)
        if earlier != later:
            self._parents[later] = earlier
        return earlier != later


def check_streams(calls: Sequence[Call], edges: Sequence[Edge]) -> None:
    for call in calls:
        _check_whole_reader(call)
        if call.collective and call.maps:
            raise GraphError(
                f"{call.name} cannot take a stream: ranks whose streams differ in length would wait for ever. "
                "Loop in a flow, with one request for each round"
            )
    _check_pairs(calls, edges)
    _check_waits(calls, _pipelines(calls, edges))


def _check_whole_reader(call: Call) -> None:
    if call.wholes and not call.kind.is_async:
        raise GraphError(f"{call.name} takes a whole() stream, so it must be `async def`, not a {call.kind.value}")
    if call.wholes and call.maps:
        raise GraphError(
            f"{call.name} is called for each item of a stream, so it cannot also take a whole() stream, "
            "which can be read only once"
        )


def _check_pairs(calls: Sequence[Call], edges: Sequence[Edge]) -> None:
    generators: dict[int, Call] = {}
    for call in calls:
        origins = {generators[edges[edge].source].number for edge in call.maps}
        if len(origins) > 1:
            names = " and ".join(calls[number - 1].name for number in sorted(origins))
            raise GraphError(
                f"{call.name} cannot pair the items of {names}: streams pair up only if they go "
                "item for item with one generator. Take them with whole() instead"
            )
        if call.streams:
            generators[call.number] = call if call.kind.yields else calls[origins.pop() - 1]


def _pipelines(calls: Sequence[Call], edges: Sequence[Edge]) -> _Groups:
    pipelines = _Groups()
    for call in calls:
        for edge in call.maps:
            pipelines.join(edges[edge].source, call.number)
        for read in call.wholes:
            source = edges[read.edge].source
            if not pipelines.join(source, call.number):
                raise GraphError(
                    f"{call.name} takes whole() streams that hold each other back, one of them from "
                    f"{calls[source - 1].name}: while it reads one, it would wait for its own reading of "
                    "the other. Pair their items in a method first, and take that stream"
                )
    return pipelines


def _waits(calls: Sequence[Call], pipelines: _Groups) -> Iterator[tuple[Event, Event]]:
    """Yields each event with one that must come before it."""
    previous: dict[int, Call] = {}
    for call in calls:
        number = call.number
        flowing = ("flow", pipelines.find(number))
        yield ("start", number), ("turn", number)
        yield flowing, ("start", number)
        yield ("end", number), flowing
        for source in call.needs - {INPUT}:
            yield ("start", number), ("end", source)
        for rank in call.collective.calls if call.collective else ():
            yield ("end", number), ("start", rank)
        if call.place != CLIENT and (earlier := previous.get(call.place)):
            yield ("turn", number), ("turn" if earlier.maps else "start", earlier.number)
        previous[call.place] = call


def _check_waits(calls: Sequence[Call], pipelines: _Groups) -> None:
    sorter: graphlib.TopologicalSorter[Event] = graphlib.TopologicalSorter()
    for event, earlier in _waits(calls, pipelines):
        sorter.add(event, earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle: list[Event] = error.args[1][:0:-1]
        raise GraphError(
            f"this graph would hang: {_explain(cycle, calls)}. Collect the stream into one value first, "
            "or bind its reader earlier or on another actor"
        ) from None


def _explain(cycle: list[Event], calls: Sequence[Call]) -> str:
    """`cycle` lists each event before the one that it waits for."""
    reasons = []
    for index, (stage, number) in enumerate(cycle):
        next_stage, next_number = cycle[(index + 1) % len(cycle)]
        name, awaited = calls[number - 1].name, calls[next_number - 1].name
        if stage == "turn":
            reasons.append(f"{name} waits its turn behind {awaited} in the bind order")
        elif next_stage == "end":
            reasons.append(f"{name} waits for {awaited} to end")
        elif (stage, next_stage) == ("end", "start"):
            reasons.append(f"{name} waits for {awaited} to take part")
        elif stage == "end":
            reader = calls[cycle[(index + 2) % len(cycle)][1] - 1]
            if reader.number != number:
                reasons.append(f"{name} cannot end until {reader.name} takes part in the stream of {awaited}")
    return "; ".join(reasons)
