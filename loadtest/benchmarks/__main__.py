"""Runs the contenders in turns, each in processes of its own, and prints Markdown tables."""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Mapping

from benchmarks import over_http
from benchmarks.private_ray import private_ray

Figures = dict[str, float]

# Compiled Graphs' asyncio path waits this limit out on every teardown.
_QUICK_TEARDOWN = {"RAY_CGRAPH_teardown_timeout": "1"}

# The key, the work, the unit, and how many times better than Ray aiodag has to be.
_COMPARED = [
    ("small_1", "p50, small dict, 1 stage", "µs", 4),
    ("small_3", "p50, small dict, 3 stages", "µs", 4),
    ("throughput", "small dict, 3 stages, 32 callers", "/s", 6),
    ("tensor_16kb", "p50, 16 KB tensor, 3 stages", "µs", 6),
    ("tensor_4mb", "p50, 4 MB tensor, 3 stages", "µs", 8),
    ("http_p50", "HTTP p50, 3 stages, 1 connection", "µs", 2),
    ("http_throughput", "HTTP, 3 stages, 64 connections", "/s", 3),
]
# The key, the cost, and its upper limit.
_COSTS = [
    ("one_argument", "p50 with one `bytes` argument, µs", None),
    ("several_arguments", "p50 with two positional and two keyword arguments, µs", None),
    ("arguments_ratio", "the second over the first", 1.3),
    ("idle_percent", "eight idle actors and their caller, % of a core", 1),
    ("hop_cpu", "CPU for a hop at 100 requests a second, µs", 500),
    ("start_seconds", "from `compile` to a local actor's first answer, s", 1),
    ("actor_megabytes", "that actor's memory, MB", 60),
    ("growth_megabytes", "growth of the caller and three actors over a million requests, MB", 5),
]
# The key, the work, its baseline and that one's key, and the bounds of their ratio.
_BESIDE: dict[str, list[tuple[str, str, str, str, tuple[float, float]]]] = {
    "tensors": [
        ("transfer", "4 MB transfer, one at a time, µs", "torch.distributed", "transfer", (0, 1.25)),
        ("overlapped", "4 MB transfer, four requests in flight, µs", "torch.distributed", "transfer", (0, 1.25)),
        ("allreduce", "4 MB allreduce, 2 ranks, µs", "torch.distributed", "allreduce", (0, 1.25)),
        ("barrier", "a request through a barrier of 3 actors, µs", "the 3-stage echo", "barrier", (0, 3)),
        ("cuda_ipc", "64 MB by CUDA IPC, µs", "through the host", "cuda_ipc", (0, 0.1)),
    ],
    "models": [
        ("loaded", "tokens a second, 16 clients, 2 stages", "`transformers serve`", "loaded", (1.2, math.inf)),
        ("alone", "tokens a second, 1 client, 2 stages", "`generate()`", "alone", (0.9, math.inf)),
        ("embeddings", "embeddings a second, 32 clients", "unbatched", "embeddings", (1.5, math.inf)),
    ],
}


def _figures(environment: Mapping[str, str], module: str, *arguments: str) -> Figures:
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stderr}")
    return dict(json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{"))))


def _compare(rounds: int, with_http: bool, own: Mapping[str, str]) -> bool:
    results: dict[str, list[Figures]] = {"aiodag": [], "ray": []}
    with private_ray() as cluster:
        for number in range(rounds):
            for contender, environment in (("aiodag", own), ("ray", {**own, **cluster, **_QUICK_TEARDOWN})):
                print(f"round {number + 1} of {rounds}: {contender}", file=sys.stderr)
                figures = _figures(environment, "in_process", contender)
                results[contender].append(figures | (over_http.run(contender, environment) if with_http else {}))
    print("| work | aiodag | Compiled Graphs | times better | in each round | target |\n|---|--:|--:|--:|--:|--:|")
    all_met = True
    for key, work, unit, target in _COMPARED:
        if key in results["aiodag"][0]:
            ours, theirs = ([each[key] for each in results[name]] for name in ("aiodag", "ray"))
            ratios = [a / b if unit == "/s" else b / a for a, b in zip(ours, theirs, strict=True)]
            met = statistics.median(ratios) >= target
            all_met &= met
            print(
                f"| {work} | {statistics.median(ours):,.0f} {unit} | {statistics.median(theirs):,.0f} {unit} "
                f"| {statistics.median(ratios):.1f} | {min(ratios):.1f} to {max(ratios):.1f} "
                f"| {target}{'' if met else ', missed'} |"
            )
    return all_met


def _report_costs(own: Mapping[str, str]) -> bool:
    figures = _figures(own, "costs")
    missed = {key for key, _, limit in _COSTS if limit is not None and figures[key] > limit}
    print("\n| cost | aiodag | limit |\n|---|--:|--:|")
    for key, cost, limit in _COSTS:
        print(f"| {cost} | {figures[key]:.3g} | {limit or ''}{', missed' if key in missed else ''} |")
    return not missed


def _report_beside(module: str, rounds: int, own: Mapping[str, str]) -> bool:
    results = [_figures(own, module) for _ in range(rounds)]
    print("\n| work | aiodag | baseline | its figure | ratio | in each round | target |\n|---|--:|---|--:|--:|--:|--:|")
    all_met = True
    for key, work, baseline, baseline_key, (least, most) in _BESIDE[module]:
        if key in results[0]:
            ours, theirs = ([each[name] for each in results] for name in (key, f"{baseline_key}_baseline"))
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            all_met &= (met := least <= statistics.median(ratios) <= most)
            target = f"at least {least}" if least else f"at most {most}"
            print(
                f"| {work} | {statistics.median(ours):,.0f} | {baseline} | {statistics.median(theirs):,.0f} "
                f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} "
                f"| {target}{'' if met else ', missed'} |"
            )
    return all_met


def main() -> int:
    own = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    options = argparse.Namespace()
    parts = {
        "ray": lambda: _compare(options.rounds, True, own),
        "costs": lambda: _report_costs(own),
        "tensors": lambda: _report_beside("tensors", options.rounds, own),
        "models": lambda: _report_beside("models", options.rounds, own),
    }
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--quick", action="store_true", help="one round of the in-process work beside Ray")
    parser.parse_args(namespace=options)
    if options.quick:
        return int(not _compare(1, False, own))
    if "ray" in options.only and shutil.which("wrk") is None:
        parser.error("the HTTP rows need wrk (on Debian, apt-get install wrk); --quick does not")
    return int(False in [parts[name]() for name in options.only])


if __name__ == "__main__":
    sys.exit(main())
