"""Serves graphs of every kind under checked load. It scales and updates them, and then also kills their processes."""

import argparse
import asyncio
import contextlib
import math
import os
import random
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.private_ray import private_ray
from benchmarks.servers import server
from chaos.changes import ADMIN_KEY, Operator
from chaos.report import Report, table
from chaos.traffic import Traffic

_SHARES = {"local": 7, "ray": 1}
"""Ray takes seconds to start an actor, so it gets a smaller share of the work."""
_KILLS_FOR_AN_UPDATE = 20
"""Each update comes with two changes of scale."""


@contextlib.asynccontextmanager
async def _under_load(traffic: Traffic, rng: random.Random) -> AsyncIterator[asyncio.TaskGroup]:
    traffic.is_over = False
    async with asyncio.TaskGroup() as clients:
        clients.create_task(traffic.send(rng))
        async with asyncio.TaskGroup() as changes:
            yield changes
        traffic.is_over = True


async def _change(operator: Operator, rounds: int, rng: random.Random) -> None:
    for _ in range(rounds):
        for change in rng.sample([operator.scale, operator.scale, operator.update], 3):
            await change()


async def _kill(operator: Operator, traffic: Traffic, kills: float, answers: float, rng: random.Random) -> None:
    """Goes on until there have been this many kills and this many right answers. It changes the service meanwhile."""

    def answered() -> int:
        return sum(count for (_, outcome), count in traffic.outcomes.items() if outcome == "right")

    async with _under_load(traffic, rng) as changes:
        changing, next_change = None, operator.kills
        while (operator.kills < kills or answered() < answers) and not traffic.has_failed:
            if operator.kills >= next_change and (changing is None or changing.done()):
                changing, next_change = (
                    changes.create_task(_change(operator, 1, rng)),
                    next_change + _KILLS_FOR_AN_UPDATE,
                )
            if operator.kills / kills <= answered() / answers or answered() >= answers:
                await operator.kill()
            await asyncio.sleep(rng.uniform(0, 0.1))


async def _soak(
    url: str, pid: int, folder: Path, report: Report, kills: float, answers: float, seed: int
) -> list[psutil.Process]:
    """Gives the processes that the service has at the end."""
    rng, traffic = random.Random(seed), Traffic(url, report.calm)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(force_close=True)) as http:
        operator = Operator(http, traffic, pid, folder, rng)
        report.seconds = operator.seconds
        async with _under_load(traffic, rng):
            await _change(operator, math.ceil(kills / _KILLS_FOR_AN_UPDATE / 2), rng)
        report.footprints.append(await operator.footprint())
        traffic.outcomes = report.deadly
        for share in (0.5, 1):
            await _kill(operator, traffic, kills * share, answers * share, rng)
            report.footprints.append(await operator.footprint())
        return await operator.processes()


def run(launcher: str, cluster: Mapping[str, str], front_ends: int, kills: float, answers: float, seed: int) -> Report:
    report = Report()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "version").write_text("1")
        arguments = ["aiodag_server.cli", "serve", "chaos.graphs:build", f"--set=version_file={folder / 'version'}"]
        arguments += [f"--launcher={launcher}", f"--workers={front_ends}", f"--admin-key={ADMIN_KEY}"]
        with server(arguments, "/readyz", os.environ | cluster, log_path=folder / "log", must_exit_cleanly=True) as (
            url,
            pid,
        ):
            family = uvloop.run(_soak(url, pid, folder, report, kills, answers, seed))
        report.strays = len(psutil.wait_procs(family, timeout=10)[1])
    return report


def main() -> int:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="the least number, over all runs")
    parser.add_argument("--requests", type=int, default=5_000_000, help="the least number of right answers beside them")
    parser.add_argument("--launchers", nargs="+", choices=_SHARES, default=list(_SHARES))
    parser.add_argument("--workers", nargs="+", type=int, choices=[1, 2], default=[1, 2], help="counts of front ends")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # By default Ray's workers yield to every other process, and would starve beside the clients.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (Ray's spelling)
    runs = [(launcher, front_ends) for launcher in options.launchers for front_ends in options.workers]
    reports: dict[str, Report] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print(table(reports)))  # An error in one run must not lose the others' figures.
        cluster: dict[str, str] = {}
        for launcher, front_ends in runs:
            if launcher == "ray" and not cluster:  # A process can start only one, because Ray keeps its first token.
                cluster = stack.enter_context(private_ray(log_to_driver=False))
            share = _SHARES[launcher] / sum(_SHARES[each] for each, _ in runs)
            name = f"{launcher}, `--workers {front_ends}`"
            reports[name] = run(
                launcher, cluster, front_ends, options.kills * share, options.requests * share, options.seed
            )
            print(f"{name} has ended.", *reports[name].faults(), sep="\n  ", file=sys.stderr)
    return int(any(each.faults() for each in reports.values()))


if __name__ == "__main__":
    sys.exit(main())
