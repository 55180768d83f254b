"""Runs aiodag and its peers in turns, each in processes of its own, and writes tables and a chart."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from aiodag import native
from benchmarks import report
from benchmarks.rows import ROWS
from benchmarks.work import Figures

_CHARTED = ("process", "http", "hosts")
_MOST_STOLEN = 0.05
_TRIES = 3


def _turns(part: str, peers: str) -> dict[str, list[str]]:
    """Gives the command for each turn of one round."""
    ours = sys.executable
    if part == "http":
        from benchmarks import over_http  # The other parts run where there is no HTTP client.

        pythons = {name: ours if name == "aiodag" else peers for name in over_http.CONTENDERS}
        return {name: [ours, "-m", "benchmarks.over_http", name, python] for name, python in pythons.items()}
    if part in ("process", "hosts"):
        module = "benchmarks.in_process" if part == "process" else "benchmarks.hosts"
        turns = {"aiodag": [ours, "-m", module, "aiodag"], "graphs": [peers, "-m", module, "graphs"]}
        return turns | ({"own": [ours, "-m", "benchmarks.copies"]} if part == "process" else {})
    if part == "models":
        return {
            "language": [ours, "-m", "benchmarks.language"],
            "retrieval": [ours, "-m", "benchmarks.retrieval", peers],
            "own": [ours, "-m", "benchmarks.embeddings"],
        }
    return {"own": [ours, "-m", f"benchmarks.{part}"]}


def _figures(command: Sequence[str]) -> Figures:
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return dict(json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{"))))


def _stolen_seconds() -> float:
    """Gives how long the host of this virtual machine has withheld a core that had work, for each core."""
    return getattr(psutil.cpu_times(), "steal", 0.0) / (os.cpu_count() or 1)


def _undisturbed_figures(command: Sequence[str]) -> Figures:
    """A turn that the host disturbed is taken again, whoever's it is and whatever it measured."""
    tries = []
    for _ in range(_TRIES):
        stolen, started = _stolen_seconds(), time.monotonic()
        figures = _figures(command)
        tries.append((share := (_stolen_seconds() - stolen) / (time.monotonic() - started), figures))
        if share <= _MOST_STOLEN:
            break
        print(f"  the host withheld {share:.0%} of the cores", file=sys.stderr)
    return min(tries, key=lambda each: each[0])[1]


def _rounds(part: str, count: int, peers: str) -> list[Figures]:
    rounds: list[Figures] = []
    for number in range(count):
        rounds.append({})
        for name, command in _turns(part, peers).items():
            print(f"{part}, round {number + 1} of {count}: {name}", file=sys.stderr)
            rounds[-1] |= {f"{name}.{key}": value for key, value in _undisturbed_figures(command).items()}
    return rounds


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=[part for part in ROWS if part != "gpu"])
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for tables.md and chart.svg")
    options = parser.parse_args()
    if {"http", "parts", "metrics"} & set(options.only) and shutil.which("wrk") is None:
        parser.error("the HTTP rows need wrk (on Debian, apt-get install wrk)")
    print(f"aiodag is {native.describe()}", file=sys.stderr)
    options.out.mkdir(parents=True, exist_ok=True)
    sections, charted, all_met = [], [], True
    for part in options.only:
        rounds = _rounds(part, options.rounds, options.peers)
        rows = report.with_installed_peers(ROWS[part], rounds[0])
        results = [report.result_of(row, rounds) for row in rows]
        peers = report.every_baseline(rows, rounds) if part in ("http", "models") else ""
        sections.append(f"## {part}\n\n{report.table(results)}\n\n{peers}".strip())
        print(sections[-1], end="\n\n", flush=True)
        all_met &= all(each.is_met for each in results)
        charted += [each for each in results if part in _CHARTED and each.baseline and (each.row.least or 0) >= 1]
        (options.out / "tables.md").write_text("\n\n".join(sections) + "\n", "utf-8")
        (options.out / "chart.svg").write_text(report.chart(charted), "utf-8")
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
