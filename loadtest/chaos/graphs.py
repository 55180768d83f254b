"""These graphs are served. Every answer is a digest of its own request and of the version that served it.

So an answer that is damaged, is another request's, or has passed through two versions shows.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiodag

RANKS = 3
SPARED = "witness"
"""This actor is never killed, scaled or replaced, so that what it accumulates can be seen."""
HOMES = {"front": "batched", "back": "streamed", "speller": "streamed", "batcher": "batched", "holder": "held"}
"""These actors are scaled, and every update replaces them. Each is listed with a graph that has it."""
RETRIED = ("quick", "plain")
"""These graphs have retries, so no death of an actor may fail their requests."""


def sign(data: bytes, *salts: object) -> bytes:
    """Gives the data with a digest of it, so that large values stay large from stage to stage."""
    for salt in salts:
        data += hashlib.sha256(data + str(salt).encode()).digest()
    return data


@aiodag.actor
class Signer:
    def __init__(self, salt: str) -> None:
        self._salt = salt

    def sign(self, data: bytes) -> bytes:
        return sign(data, self._salt)

    async def sign_later(self, data: bytes) -> bytes:
        await asyncio.sleep(0.005)
        return self.sign(data)

    def spell(self, data: bytes, count: int) -> Iterator[bytes]:
        for index in range(count):
            yield sign(data, index, self._salt)

    @aiodag.batch(max_size=8, max_wait=0.003)
    def sign_many(self, data: list[bytes]) -> list[bytes]:
        return list(map(self.sign, data))

    def sign_again(self, data: bytes, state: dict[str, bytes]) -> bytes:
        state["data"] = self.sign(state.get("data", data))
        return state["data"]


@aiodag.actor
class Holder:
    def __init__(self, graph: aiodag.Dag) -> None:
        self._graph = graph

    async def twice(self, data: bytes) -> Any:
        return await self._graph.execute(data=await self._graph.execute(data=data))


@aiodag.actor
class Rank:
    def __init__(self, weight: int) -> None:
        import torch

        self._torch, self._weight = torch, weight

    def weigh(self, data: bytes) -> Any:
        return self._torch.frombuffer(bytearray(data), dtype=self._torch.uint8).int() * self._weight

    def restore(self, total: Any) -> bytes:
        return bytes((total // sum(range(1, RANKS + 1))).byte().numpy())


async def _cancelling(batched: aiodag.Dag, data: bytes) -> AsyncIterator[bytes]:
    """Cancels one of two requests that may share a batch."""
    doomed, kept = batched.execute(data=data[::-1]), batched.execute(data=data)
    await asyncio.sleep(data[0] / 50_000)
    if not doomed.cancel():
        doomed.exception()
    yield await kept


async def _stepping(steps: aiodag.Dag, data: bytes) -> AsyncIterator[bytes]:
    async with steps.sequence() as sequence:
        for given in (data, b"", b""):
            yield await sequence.execute(data=given)
            await asyncio.sleep(0.005)


def build(version_file: Path) -> dict[str, Any]:
    signer, holder, rank = (each.options for each in (Signer, Holder, Rank))  # type: ignore[union-attr]
    version = version_file.read_text()
    front, back, speller, batcher = (signer(name=name).bind(name + version) for name in list(HOMES)[:4])
    witness = signer(name=SPARED).bind(SPARED)
    ranks = [rank(name=f"rank{index}").bind(index + 1) for index in range(RANKS)]
    graphs: dict[str, Any] = {}
    with aiodag.InputNode() as inp:
        graphs["quick"] = witness.sign.bind(back.sign.bind(front.sign.bind(inp.data)))
    with aiodag.InputNode() as inp:
        graphs["plain"] = witness.sign.bind(back.sign_later.bind(front.sign.bind(inp.data)))
    with aiodag.InputNode() as inp:
        graphs["streamed"] = back.sign.bind(witness.sign.bind(speller.spell.bind(inp.data, inp.count)))
    with aiodag.InputNode() as inp:
        graphs["spread"] = batcher.sign_many.bind(speller.spell.bind(inp.data, inp.count)).spread()
    with aiodag.InputNode() as inp:
        graphs["live"] = back.sign.bind(witness.sign.bind(front.sign.bind(aiodag.streamed(inp.chunks))))
    with aiodag.InputNode() as inp:
        graphs["batched"] = batcher.sign_many.bind(front.sign.bind(inp.data))
    with aiodag.InputNode() as inp:
        totals = aiodag.collective.allreduce.bind([each.weigh.bind(inp.data) for each in ranks])
        graphs["collective"] = aiodag.MultiOutputNode([a.restore.bind(b) for a, b in zip(ranks, totals, strict=True)])
    holding = holder(name="holder").bind(graphs["batched"])
    with aiodag.InputNode() as inp:
        graphs["held"] = holding.twice.bind(inp.data)
    with aiodag.InputNode() as inp:
        steps = front.sign_again.bind(inp.data, aiodag.State())
    graphs["sequence"] = aiodag.flow(_stepping, steps=steps)
    graphs["cancelling"] = aiodag.flow(_cancelling, batched=graphs["batched"])
    return graphs | {name: aiodag.compile(graphs[name], retries=3) for name in RETRIED}


def expected(graph: str, data: bytes, count: int, version: int) -> list[Any]:
    """Gives a request's items. The live input is `count` chunks, and each is `data` signed with its index."""
    front, back, speller, batcher = (f"{name}{version}" for name in list(HOMES)[:4])
    match graph:
        case "quick" | "plain":
            return [sign(data, front, back, SPARED)]
        case "streamed":
            return [sign(data, index, speller, SPARED, back) for index in range(count)]
        case "spread":
            return [sign(data, index, speller, batcher) for index in range(count)]
        case "live":
            return [sign(data, index, front, SPARED, back) for index in range(count)]
        case "batched" | "cancelling":
            return [sign(data, front, batcher)]
        case "held":
            return [sign(data, front, batcher, front, batcher)]
        case "sequence":
            return [sign(data, *[front] * steps) for steps in (1, 2, 3)]
    return [[data] * RANKS]
