"""Scales, updates and kills parts of a running service. Each change returns once the service has settled."""

import asyncio
import contextlib
import random
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import aiohttp
import psutil

from chaos.graphs import HOMES, RANKS, SPARED
from chaos.traffic import HANG_SECONDS, Traffic

ADMIN_KEY = "chaos"
SPOILT = "changes that a kill spoilt, and that were made again"
"""A graph cannot be installed on an actor that dies at that moment. The change then fails, and harms no request."""
_CYCLE = 25
"""Of this many kills, one is of a front end and one of a collective's member. Those take seconds to start."""


class Operator:
    def __init__(
        self, http: aiohttp.ClientSession, traffic: Traffic, pid: int, folder: Path, rng: random.Random
    ) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        """It has the time of each change, by its kind."""
        self._http = http
        self._traffic = traffic
        self._server = psutil.Process(pid)
        self._folder = folder
        self._rng = rng
        self._counts: dict[str, int] = {}
        self._spared_front_ends = self._front_ends()[:1]

    @property
    def kills(self) -> int:
        return sum(len(each) for kind, each in self.seconds.items() if kind.startswith("kill"))

    def _front_ends(self) -> list[psutil.Process]:
        return [each for each in self._server.children() if "front_end" in " ".join(_command_of(each))]

    async def _ask(self, method: str, path: str, body: Any = None) -> Any:
        """It asks again if a front end dies before it has answered."""
        async with asyncio.timeout(HANG_SECONDS):
            while True:
                with contextlib.suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                    async with self._http.request(method, path, json=body, headers={"x-api-key": ADMIN_KEY}) as reply:
                        return await (reply.text() if path == "/metrics" else reply.json())

    async def _stats(self, graph: str) -> Any:
        return (await self._ask("GET", f"/graphs/{graph}"))["stats"]

    async def _timed(self, kind: str, has_settled: Callable[[], Awaitable[object]]) -> None:
        started = perf_counter()
        while not await has_settled():
            if perf_counter() > started + HANG_SECONDS:
                raise TimeoutError(f"the service did not settle after this change: {kind}")
            await asyncio.sleep(0.03)
        self.seconds[kind].append(perf_counter() - started)

    async def _set_replicas(self, actor: str, count: int) -> bool:
        self._counts[actor] = count
        answer = await self._ask("PUT", f"/graphs/{HOMES[actor]}/actors/{actor}", {"replicas": count})
        if answer.get("status") == 500 and "ActorDiedError" in answer["detail"] and self.kills:
            self.seconds[SPOILT].append(0)
            return False
        if answer.get("replicas") != count:
            raise AssertionError(f"scaling {actor} to {count} gave {answer}")
        return True

    async def scale(self) -> None:
        actor = self._rng.choice(list(HOMES))
        count = self._rng.choice([each for each in (1, 2, 3) if each != self._counts.get(actor, 1)])
        await self._timed("scale", lambda: self._set_replicas(actor, count))

    async def update(self) -> None:
        (self._folder / "version").write_text(str(self._traffic.version + 1))
        log = self._folder / "log"
        start = log.stat().st_size

        async def has_ended() -> bool:
            nonlocal start
            said = log.read_bytes()[start:].decode()
            if failure := said.partition("the update failed")[2]:
                if not (self.kills and "ActorDiedError" in failure):
                    raise AssertionError(said)
                self.seconds[SPOILT].append(0)
                start = log.stat().st_size
                self._server.send_signal(signal.SIGHUP)
            return "Updated after" in said

        self._server.send_signal(signal.SIGHUP)
        await self._timed("update", has_ended)
        self._traffic.version += 1

    async def kill(self) -> None:
        victims = [each for each in self._front_ends() if each not in self._spared_front_ends]
        if victims and self.kills % _CYCLE == 2:
            await self._kill_front_end(victims[0])
        elif self.kills % _CYCLE == 4:
            await self._kill_actor("kill a member of a collective", "collective", f"rank{self._rng.randrange(RANKS)}")
        else:
            actor = self._rng.choice(list(HOMES))
            await self._kill_actor("kill an actor", HOMES[actor], actor)

    async def _kill_front_end(self, victim: psutil.Process) -> None:
        async def is_back() -> bool:
            return not victim.is_running() and "aiodag_front_ends 2" in await self._ask("GET", "/metrics")

        victim.kill()
        await self._timed("kill a front end", is_back)

    async def _kill_actor(self, kind: str, graph: str, actor: str) -> None:
        """An update or a change of scale may be under way, and may have stopped the victim already."""
        victim = self._rng.choice((await self._stats(graph))["actors"][actor]["pids"])

        async def is_back() -> bool:
            stats = await self._stats(graph)
            return bool(stats["ready"] and victim not in (pids := stats["actors"][actor]["pids"]) and all(pids))

        with contextlib.suppress(psutil.NoSuchProcess):
            if victim is not None and psutil.Process() in (process := psutil.Process(victim)).parents():
                process.kill()
                await self._timed(kind, is_back)

    async def processes(self) -> list[psutil.Process]:
        """On Ray, the actors are not the server's children."""
        graphs = (await self._ask("GET", "/graphs"))["graphs"]
        pids = {pid for graph in graphs for actor in graph["stats"]["actors"].values() for pid in actor["pids"]}
        return [*self._server.children(recursive=True), *map(psutil.Process, pids)]

    async def footprint(self) -> dict[str, float]:
        """Measures the processes that are never killed, with no load and with one replica of each actor."""
        for actor in HOMES:
            await self._set_replicas(actor, 1)
        await asyncio.sleep(1.5)  # Unused shared memory goes back within a second.
        spared = psutil.Process((await self._stats("streamed"))["actors"][SPARED]["pid"])
        processes = {"the server": self._server, "a spared actor": spared}
        processes |= {"a spared front end": self._spared_front_ends[0]} if self._spared_front_ends else {}
        return {
            f"{name}, {unit}": figure
            for name, process in processes.items()
            for unit, figure in (("MB", process.memory_info().rss / 1e6), ("descriptors", process.num_fds()))
        }


def _command_of(process: psutil.Process) -> list[str]:
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []
