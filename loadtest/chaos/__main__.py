"""Serves graphs of every kind, loads them, kills their actors at random, and reports what the clients saw.

Then it scales and updates another service under load, and kills its front ends.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
import psutil
import uvloop

from aiodag.client import Client
from benchmarks.private_ray import private_ray
from benchmarks.servers import server
from chaos import changes
from chaos.graphs import SPARED, served
from chaos.kills import Figures, Kill, keep_killing
from chaos.traffic import Outcomes, keep_sending

_CLIENTS_PER_GRAPH = 4
_WARM_UP_SHARE = 0.2
_RAY_SLOWNESS = 5
"""Ray takes seconds to start an actor, so it gets this many times fewer changes."""
_SOUND = ("right", "disconnected", "actor died")


@dataclass
class Report:
    outcomes: Outcomes
    kills: list[Kill]
    footprints: list[dict[str, float]]
    """One is taken after the warm-up, and one at the end."""

    def faults(self) -> list[str]:
        """Lists what breaks the promise on any machine. Times depend on the machine, and are only reported."""
        found = [f"{graph}: {count} {kind}" for (graph, kind), count in self.outcomes.items() if kind not in _SOUND]
        found += [f"{graph}: no right answer" for graph in served if not self.outcomes[graph, "right"]]
        if failed := self.outcomes["plain", "actor died"]:
            found.append(f"plain: {failed} failed in spite of replicas and retries")
        return found

    def rows(self) -> dict[str, str]:
        outcomes: Counter[str] = Counter()
        for (_, outcome), count in self.outcomes.items():
            outcomes[outcome] += count
        times = {
            "death noticed": [kill.noticed for kill in self.kills],
            "back in service": [kill.recovered for kill in self.kills],
            "of that, beyond the actor's start-up": [kill.recovered - kill.start_up for kill in self.kills],
        }
        before, after = self.footprints
        return {
            "requests": f"{outcomes.total():,}",
            "kills": f"{len(self.kills)}",
            "wrong answers": f"{outcomes['wrong']}",
            "hangs": f"{outcomes['hung']}",
            "disconnects": f"{outcomes['disconnected']:,}",
            "failed with `ActorDiedError`": f"{outcomes['actor died']:,}",
            "of those, with two replicas and retries": f"{self.outcomes['plain', 'actor died']}",
            **{
                f"{name}: median, longest": f"{statistics.median(each) * 1e3:,.0f}, {max(each) * 1e3:,.0f} ms"
                for name, each in times.items()
            },
            **{f"{name}: after warm-up, at the end": f"{before[name]:.0f}, {after[name]:.0f}" for name in before},
        }


async def _footprint(figures: Figures, server_pid: int) -> dict[str, float]:
    for graph in served:
        await figures.until(graph, lambda stats: stats["ready"] and not stats["inflight"] + stats["queued"], 0.02)
    await asyncio.sleep(1.5)  # Unused shared memory goes back within a second.
    footprint: dict[str, float] = {}
    for name, pid in (("server", server_pid), ("a spared actor", (await figures.of("plain"))["actors"][SPARED]["pid"])):
        process = psutil.Process(pid)
        footprint |= {f"{name}, MB": process.memory_info().rss / 1e6, f"{name}, descriptors": process.num_fds()}
    return footprint


async def _run(url: str, server_pid: int, seconds: float, rng: random.Random) -> Report:
    report = Report(Counter(), [], [])
    async with aiohttp.ClientSession(url) as session:
        figures = Figures(session)
        for share in (_WARM_UP_SHARE, 1 - _WARM_UP_SHARE):
            async with Client(url) as client, asyncio.TaskGroup() as group:
                stop = asyncio.Event()
                for graph in [*served] * _CLIENTS_PER_GRAPH:
                    group.create_task(keep_sending(client, graph, random.Random(rng.random()), report.outcomes, stop))
                report.kills += await keep_killing(figures, list(served), rng, seconds * share)
                stop.set()
            report.footprints.append(await _footprint(figures, server_pid))
    return report


def run(launcher: str, seconds: float, updates: int, seed: int) -> tuple[Report | None, changes.Report | None]:
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(private_ray(log_to_driver=False)) if launcher == "ray" else {}
        arguments = ["aiodag_server.cli", "serve", "chaos.graphs:served", f"--launcher={launcher}"]
        deaths = None
        if seconds:
            with server(arguments, "/readyz", os.environ | cluster) as (url, pid):
                deaths = uvloop.run(_run(url, pid, seconds, random.Random(seed)))
        updates //= _RAY_SLOWNESS if launcher == "ray" else 1
        return deaths, changes.run(launcher, cluster, updates, seed) if updates else None


def _print_table(reports: Mapping[str, Report | changes.Report]) -> None:
    columns = [report.rows() for report in reports.values()]
    print(f"| | {' | '.join(reports)} |\n|---|{'--:|' * len(reports)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")
    print()


def main() -> int:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="shared among the launchers")
    parser.add_argument("--launchers", nargs="+", choices=["local", "ray"], default=["local", "ray"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=100, help="with twice as many changes of scale; a fifth on Ray")
    options = parser.parse_args()
    seconds = options.seconds / len(options.launchers)
    runs = {name: run(name, seconds, options.updates, options.seed) for name in options.launchers}
    faults = []
    for part in range(2):
        if reports := {name: report for name, each in runs.items() if (report := each[part])}:
            _print_table(reports)
            faults += [f"{name}: {fault}" for name, report in reports.items() for fault in report.faults()]
    print(*faults, sep="\n", file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
