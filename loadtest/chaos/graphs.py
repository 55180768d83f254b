"""These graphs are served. Every answer is a digest of its own request, so one that is mixed up or damaged shows."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiodag

RANKS = 3
SPARED = "witness"
"""This actor is never killed, so that what it accumulates can be seen."""


def sign(data: bytes, *salts: object) -> bytes:
    """Gives the data with a digest of it, so that large values stay large from stage to stage."""
    for salt in salts:
        data += hashlib.sha256(data + str(salt).encode()).digest()
    return data


@aiodag.actor
class Signer:
    def sign(self, data: bytes, salt: str) -> bytes:
        return sign(data, salt)

    async def sign_later(self, data: bytes, salt: str) -> bytes:
        await asyncio.sleep(0.005)
        return sign(data, salt)

    def spell(self, data: bytes, count: int) -> Iterator[bytes]:
        for index in range(count):
            yield sign(data, index)

    @aiodag.batch(max_size=8, max_wait=0.003)
    def sign_many(self, data: list[bytes]) -> list[bytes]:
        return [sign(each, "batched") for each in data]


@aiodag.actor
class Rank:
    def __init__(self, weight: int) -> None:
        import torch

        self._torch, self._weight = torch, weight

    def weigh(self, data: bytes) -> Any:
        return self._torch.frombuffer(bytearray(data), dtype=self._torch.uint8).int() * self._weight

    def restore(self, total: Any) -> bytes:
        return bytes((total // sum(range(1, RANKS + 1))).byte().numpy())


def _signer(name: str, replicas: int = 1) -> Any:
    return Signer.options(name=name, replicas=replicas).bind()  # type: ignore[attr-defined]


front, back, speller, batcher = _signer("front", 2), _signer("back", 2), _signer("speller"), _signer("batcher")
witness = _signer(SPARED)
ranks = [Rank.options(name=f"rank{index}").bind(index + 1) for index in range(RANKS)]  # type: ignore[attr-defined]

with aiodag.InputNode() as inp:
    plain = witness.sign.bind(back.sign_later.bind(front.sign.bind(inp.data, "front"), "back"), SPARED)
with aiodag.InputNode() as inp:
    streamed = back.sign.bind(witness.sign.bind(speller.spell.bind(inp.data, inp.count), SPARED), "back")
with aiodag.InputNode() as inp:
    batched = batcher.sign_many.bind(front.sign.bind(inp.data, "front"))
with aiodag.InputNode() as inp:
    totals = aiodag.collective.allreduce.bind([rank.weigh.bind(inp.data) for rank in ranks])
    collective = aiodag.MultiOutputNode([rank.restore.bind(total) for rank, total in zip(ranks, totals, strict=True)])


@aiodag.flow(batched=batched)
async def cancelling(batched: Any, data: bytes) -> AsyncIterator[bytes]:
    """Cancels one of two requests that may share a batch."""
    doomed, kept = batched.execute(data=data[::-1]), batched.execute(data=data)
    await asyncio.sleep(data[0] / 50_000)
    if not doomed.cancel():
        doomed.exception()
    yield await kept


served = {
    "plain": aiodag.compile(plain, retries=2),
    "streamed": streamed,
    "batched": batched,
    "collective": collective,
    "cancelling": cancelling,
}
