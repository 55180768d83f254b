"""These clients check every answer."""

import asyncio
import base64
import contextlib
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiodag
from aiodag.client import Client
from chaos.graphs import expected, sign

HANG_SECONDS = 60
GRAPHS = ("plain", "streamed", "spread", "live", "batched", "collective", "held", "sequence", "cancelling")
_DISCONNECT_SHARE = 0.1
_LARGE_SHARE = 0.05
_QUICK_CONNECTIONS = 48
_SENT_AHEAD = 16
_HEAD = b"POST /graphs/quick HTTP/1.1\r\nhost: chaos\r\ncontent-length: %d\r\n\r\n"
_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclass
class Traffic:
    url: str
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Requests are counted by their graph and their outcome."""
    version: int = 1
    """Every front end has had this version in service since before now. The next one may be in service too."""
    is_over: bool = False

    @property
    def has_failed(self) -> bool:
        """A run ends at its first such outcome, because it might never reach its count of right answers."""
        return any(outcome.startswith(("wrong", "hung", "unexpected")) for _, outcome in self.outcomes)

    async def send(self, rng: random.Random) -> None:
        """It returns once `is_over` has been set, and every request has ended."""
        async with Client(self.url, retry_budget=0) as client, asyncio.TaskGroup() as group:
            for graph in (*GRAPHS, "live", "live", "streamed"):
                group.create_task(self._keep_calling(client, graph, random.Random(rng.random())))
            for _ in range(_QUICK_CONNECTIONS):
                group.create_task(self._keep_posting(random.Random(rng.random())))

    def _versions(self, least: int) -> range:
        return range(least, self.version + 2)

    async def _keep_calling(self, client: Client, graph: str, rng: random.Random) -> None:
        while not self.is_over:
            aiodag.priority.set(rng.choice((0, 0, 0, -1)))
            self.outcomes[graph, await self._call(client, graph, rng)] += 1
            await asyncio.sleep(rng.uniform(0, 0.03))

    async def _call(self, client: Client, graph: str, rng: random.Random) -> str:
        """Some requests are large, and some hang up. What has arrived by then must still be right."""
        is_large, hangs_up = rng.random() < _LARGE_SHARE, rng.random() < _DISCONNECT_SHARE
        data = rng.randbytes(300_000 if is_large else rng.randint(1, 200))
        count, least, items = rng.randint(0, 4 if is_large else 50), self.version, []
        try:
            async with (
                asyncio.timeout(rng.uniform(0, 0.02) if hangs_up else HANG_SECONDS),
                contextlib.aclosing(client.stream(graph, **_inputs(graph, data, count))) as stream,
            ):
                async for item in stream:
                    items.append(item)
            outcome = "right"
        except Exception as error:
            outcome = "disconnected" if hangs_up and isinstance(error, TimeoutError) else _failure(error)
        wholes = (expected(graph, data, count, version) for version in self._versions(least))
        is_right = any(items == (each if outcome == "right" else each[: len(items)]) for each in wholes)
        return outcome if is_right else "wrong"

    async def _keep_posting(self, rng: random.Random) -> None:
        """It writes HTTP itself, because a library's client would take most of a core for these millions."""
        address = urlsplit(self.url)
        while not self.is_over:
            try:
                reader, writer = await asyncio.open_connection(address.hostname, address.port)
                with contextlib.closing(writer):
                    while not self.is_over:
                        async with asyncio.timeout(HANG_SECONDS):
                            await self._post(reader, writer, rng)
            except (OSError, asyncio.IncompleteReadError) as error:
                self.outcomes["quick", _failure(error)] += 1

    async def _post(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, rng: random.Random) -> None:
        least, inputs = self.version, [rng.randbytes(12) for _ in range(_SENT_AHEAD)]
        bodies = [b'{"data":"%b"}' % base64.b64encode(data) for data in inputs]
        writer.write(b"".join(_HEAD % len(body) + body for body in bodies))
        for data in inputs:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_LENGTH.findall(head)[0]))
            if (status := head[9:12]) == b"200":
                answer = [base64.b64decode(body)]
                outcome = (
                    "right" if any(answer == expected("quick", data, 0, v) for v in self._versions(least)) else "wrong"
                )
            else:
                outcome = "actor died" if status == b"502" else f"unexpected {body!r}"
            self.outcomes["quick", outcome] += 1


def _inputs(graph: str, data: bytes, count: int) -> dict[str, Any]:
    if graph == "live":  # The client opens a WebSocket for an iterator.
        chunks: Iterator[bytes] = (sign(data, index) for index in range(count))
        return {"chunks": chunks}
    return {"data": data, "count": count} if graph in ("streamed", "spread") else {"data": data}


def _failure(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "hung"
    if isinstance(error, aiodag.ActorDiedError):
        return "actor died"
    is_cut = isinstance(error, aiodag.ClosedError) and "was cut short" in str(error)
    is_lost = is_cut or isinstance(error, ConnectionError | asyncio.IncompleteReadError)
    return "connection lost" if is_lost else f"unexpected {error!r} {getattr(error, '__notes__', [])}"
