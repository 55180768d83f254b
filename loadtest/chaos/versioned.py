"""These graphs are scaled and updated. Every actor adds its version to the answer, so a mixture shows."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiodag

SPARED = "witness"
"""This actor never changes, so every update keeps it, and what it accumulates can be seen."""
SCALED = {"chain": ["first", "last"], "held": ["holder"]}


@aiodag.actor
class Tagger:
    def __init__(self, version: str) -> None:
        self._version = version

    def echo(self, value: Any) -> Any:
        return value

    def tag(self, tags: list[str]) -> list[str]:
        return [*tags, self._version]

    @aiodag.batch(max_size=8)
    def tag_many(self, many: list[list[str]]) -> list[list[str]]:
        return [self.tag(tags) for tags in many]

    def repeat(self, tags: list[str]) -> Iterator[list[str]]:
        for _ in range(3):
            yield self.tag(tags)

    def collect(self, seen: list[str], tags: list[str]) -> list[str]:
        seen += self.tag(tags)
        return seen


@aiodag.actor
class Holder:
    def __init__(self, graph: aiodag.Dag) -> None:
        self._graph = graph

    async def twice(self, tags: list[str]) -> Any:
        return await self._graph.execute(tags=await self._graph.execute(tags=tags))


async def _stepping(steps: aiodag.Dag, tags: list[str]) -> AsyncIterator[Any]:
    async with steps.sequence() as sequence:
        for given in (tags, [], []):
            yield await sequence.execute(tags=given)
            await asyncio.sleep(0.005)


def build(version_file: Path) -> dict[str, Any]:
    tagger: Any = Tagger
    holder: Any = Holder
    first, last = (tagger.options(name=name).bind(version_file.read_text()) for name in ("first", "last"))
    witness = tagger.options(name=SPARED).bind("")
    with aiodag.InputNode() as inp:
        chain = witness.echo.bind(last.tag_many.bind(first.tag.bind(inp.tags)))
    with aiodag.InputNode() as inp:
        streamed = last.tag.bind(first.repeat.bind(inp.tags))
    with aiodag.InputNode() as inp:
        steps = first.collect.bind(aiodag.State(list), inp.tags)
    holding = holder.options(name="holder").bind(chain)
    with aiodag.InputNode() as inp:
        held = holding.twice.bind(inp.tags)
    return {"chain": chain, "streamed": streamed, "sequence": aiodag.flow(_stepping, steps=steps), "held": held}


def expected(graph: str, token: str, version: str) -> list[list[str]]:
    """Gives the items of a request whose tags are `[token]`."""
    counts = {"chain": [2], "streamed": [2, 2, 2], "sequence": [1, 2, 3], "held": [4]}
    return [[token, *[version] * count] for count in counts[graph]]
