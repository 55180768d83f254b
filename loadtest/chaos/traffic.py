"""Clients that check every answer, and now and then hang up."""

import asyncio
import contextlib
import random
from collections import Counter

import aiodag
from aiodag.client import Client
from chaos.graphs import RANKS, SPARED, sign

HANG_SECONDS = 60
_DISCONNECT_SHARE = 0.1
_LARGE_SHARE = 0.05

Outcomes = Counter[tuple[str, str]]
"""Requests are counted by graph and outcome."""


def _expected(graph: str, data: bytes, count: int) -> list[object]:
    if graph == "streamed":
        return [sign(data, index, SPARED, "back") for index in range(count)]
    if graph == "collective":
        return [[data] * RANKS]
    return [sign(data, "front", "back", SPARED) if graph == "plain" else sign(data, "front", "batched")]


async def _outcome(client: Client, graph: str, rng: random.Random) -> str:
    is_large = rng.random() < _LARGE_SHARE
    data, count = rng.randbytes(300_000 if is_large else rng.randint(1, 200)), rng.randint(0, 4 if is_large else 50)
    inputs = {"data": data, "count": count} if graph == "streamed" else {"data": data}
    expected, items = _expected(graph, data, count), []
    hangs_up = rng.random() < _DISCONNECT_SHARE
    try:
        async with (
            asyncio.timeout(rng.uniform(0, 0.02) if hangs_up else HANG_SECONDS),
            contextlib.aclosing(client.stream(graph, **inputs)) as stream,
        ):
            async for item in stream:
                items.append(item)
        return "right" if items == expected else "wrong"
    except TimeoutError:
        outcome = "disconnected" if hangs_up else "hung"
    except aiodag.ActorDiedError:
        outcome = "actor died"
    except Exception as error:
        outcome = f"unexpected {type(error).__name__}"
    return outcome if items == expected[: len(items)] else "wrong"


async def keep_sending(client: Client, graph: str, rng: random.Random, outcomes: Outcomes, stop: asyncio.Event) -> None:
    while not stop.is_set():
        outcomes[graph, await _outcome(client, graph, rng)] += 1
        await asyncio.sleep(rng.uniform(0, 0.03))
