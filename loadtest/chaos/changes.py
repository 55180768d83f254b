"""Scales and updates a service with two front ends under load, and then does so beside kills."""

import asyncio
import contextlib
import os
import random
import signal
import statistics
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import aiohttp
import psutil
import uvloop

import aiodag
from aiodag.client import Client
from benchmarks.servers import server
from chaos.kills import Figures
from chaos.traffic import HANG_SECONDS
from chaos.versioned import SCALED, SPARED, expected

_GRAPHS = ("chain", "streamed", "sequence", "held")
_CLIENTS_PER_GRAPH = 2
_KEY = "chaos"
_FRONT_ENDS = 2


@dataclass
class Report:
    calm: Counter[str] = field(default_factory=Counter)
    """These are the outcomes of the requests while nothing was killed."""
    deadly: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """It has the time of each change, by its kind."""
    footprints: list[dict[str, float]] = field(default_factory=list)
    strays: int = 0

    def faults(self) -> list[str]:
        found = [f"{count} {kind} during scaling and updates" for kind, count in self.calm.items() if kind != "right"]
        found += [f"{n} {kind} beside kills" for kind, n in self.deadly.items() if kind not in ("right", "lost")]
        found += [f"{self.strays} processes outlived the server"] if self.strays else []
        return found if self.calm["right"] and self.deadly["right"] else [*found, "no right answer"]

    def rows(self) -> dict[str, str]:
        before, after = self.footprints
        return {
            "requests while it changes": f"{self.calm.total():,}",
            "of those, failed or wrong": f"{self.calm.total() - self.calm['right']}",
            "requests beside kills": f"{self.deadly.total():,}",
            "of those, lost to a kill": f"{self.deadly['lost']:,}",
            "of those, wrong or hung": f"{self.deadly.total() - self.deadly['right'] - self.deadly['lost']}",
            **{
                f"{kind}: count, median": f"{len(each)}, {statistics.median(each) * 1e3:,.0f} ms"
                for kind, each in self.seconds.items()
            },
            **{f"{name}: after warm-up, at the end": f"{before[name]:.0f}, {after[name]:.0f}" for name in before},
        }


class _Operator:
    def __init__(self, session: aiohttp.ClientSession, pid: int, version_file: Path, rng: random.Random) -> None:
        self.version = 1
        """Every front end has had this version in service since before now."""
        self._session = session
        self._figures = Figures(session)
        self._server = psutil.Process(pid)
        self._version_file = version_file
        self._rng = rng
        self._counts: dict[str, int] = {}

    def front_ends(self) -> list[psutil.Process]:
        return [each for each in self._server.children() if "front_end" in " ".join(_command_of(each))]

    async def scale(self) -> None:
        actor = self._rng.choice(SCALED[graph := self._rng.choice(list(SCALED))])
        count = self._counts[actor] = self._rng.choice([n for n in (1, 2, 3) if n != self._counts.get(actor, 1)])
        body, headers = {"replicas": count}, {"x-api-key": _KEY}
        async with self._session.put(f"/graphs/{graph}/actors/{actor}", json=body, headers=headers) as response:
            if (await response.json()).get("replicas") != count:
                raise AssertionError(f"scaling {actor} to {count} gave {await response.text()}")

    async def update(self) -> None:
        self._version_file.write_text(str(self.version + 1))
        old = (await self._figures.of("chain"))["actors"]["first"]["pid"]
        self._server.send_signal(signal.SIGHUP)
        # The old actors stop only when every front end has switched and drained.
        await self._figures.until("chain", lambda s: s["version"] > self.version and not psutil.pid_exists(old), 0.02)
        self.version += 1

    async def kill_a_front_end(self) -> None:
        (victim := self._rng.choice(self.front_ends())).kill()
        async with asyncio.timeout(HANG_SECONDS):
            while victim.is_running() or f"aiodag_front_ends {_FRONT_ENDS}" not in await self._metrics():
                await asyncio.sleep(0.05)

    async def _metrics(self) -> str:
        with contextlib.suppress(aiohttp.ClientError):  # The victim may have accepted this connection.
            async with self._session.get("/metrics") as response:
                return await response.text()
        return ""

    async def kill_an_actor(self) -> None:
        actor = self._rng.choice(SCALED[graph := self._rng.choice(list(SCALED))])

        def pids(stats: Any) -> Any:
            return stats["actors"][actor]["pids"]

        os.kill(victim := self._rng.choice(pids(await self._figures.of(graph))), signal.SIGKILL)
        await self._figures.until(graph, lambda stats: victim not in pids(stats) and all(pids(stats)), 0.02)

    async def footprint(self) -> dict[str, float]:
        for actor, graph in {actor: graph for graph, actors in SCALED.items() for actor in actors}.items():
            body, headers, self._counts[actor] = {"replicas": 1}, {"x-api-key": _KEY}, 1
            (await self._session.put(f"/graphs/{graph}/actors/{actor}", json=body, headers=headers)).close()
        await asyncio.sleep(1.5)  # Unused shared memory goes back within a second.
        spared = psutil.Process((await self._figures.of("chain"))["actors"][SPARED]["pid"])
        footprint: dict[str, float] = {}
        for name, process in (
            ("controller", self._server),
            ("a front end", self.front_ends()[0]),
            ("a kept actor", spared),
        ):
            footprint |= {f"{name}, MB": process.memory_info().rss / 1e6, f"{name}, descriptors": process.num_fds()}
        return footprint


def _command_of(process: psutil.Process) -> list[str]:
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


async def _outcome(client: Client, graph: str, operator: _Operator, token: str) -> str:
    least, items = operator.version, []
    try:
        async with asyncio.timeout(HANG_SECONDS), contextlib.aclosing(client.stream(graph, tags=[token])) as stream:
            async for item in stream:
                items.append(item)
        outcome = "right"
    except TimeoutError:
        outcome = "hung"
    except (aiodag.ActorDiedError, ConnectionError):
        outcome = "lost"
    except Exception as error:
        is_cut = isinstance(error, aiodag.ClosedError) and "was cut short" in str(error)
        outcome = "lost" if is_cut else f"unexpected {error!r}"
    wholes = [expected(graph, token, str(version)) for version in range(least, operator.version + 2)]
    return outcome if any(items == (each if outcome == "right" else each[: len(items)]) for each in wholes) else "wrong"


async def _under_load(
    url: str, operator: _Operator, changes: list[str], outcomes: Counter[str], report: Report
) -> None:
    is_over = False

    async def keep_sending(client: Client, graph: str) -> None:
        while not is_over:
            outcomes[await _outcome(client, graph, operator, os.urandom(8).hex())] += 1
            await asyncio.sleep(0.01)

    async with Client(url) as client, asyncio.TaskGroup() as group:
        for graph in _GRAPHS * _CLIENTS_PER_GRAPH:
            group.create_task(keep_sending(client, graph))
        for change in changes:
            started = perf_counter()
            await getattr(operator, change.replace(" ", "_"))()
            report.seconds.setdefault(change, []).append(perf_counter() - started)
        is_over = True


async def _run(url: str, pid: int, version_file: Path, updates: int, rng: random.Random) -> Report:
    report, few = Report(), max(updates // 10, 1)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(force_close=True)) as session:
        operator = _Operator(session, pid, version_file, rng)
        for count in (few, updates):
            changes = ["scale", "scale", "update"] * count
            await _under_load(url, operator, rng.sample(changes, len(changes)), report.calm, report)
            report.footprints.append(await operator.footprint())
        changes = ["scale", "update", "kill a front end", "kill an actor"] * 2 * few
        await _under_load(url, operator, rng.sample(changes, len(changes)), report.deadly, report)
    return report


def run(launcher: str, cluster: Mapping[str, str], updates: int, seed: int) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        (version_file := Path(folder, "version")).write_text("1")
        arguments = ["aiodag_server.cli", "serve", "chaos.versioned:build", f"--set=version_file={version_file}"]
        arguments += [f"--launcher={launcher}", f"--workers={_FRONT_ENDS}", f"--admin-key={_KEY}"]
        with server(arguments, "/readyz", os.environ | cluster) as (url, pid):
            report = uvloop.run(_run(url, pid, version_file, updates, random.Random(seed)))
            family = psutil.Process(pid).children(recursive=True)
        report.strays = len(psutil.wait_procs(family, timeout=10)[1])
    return report
