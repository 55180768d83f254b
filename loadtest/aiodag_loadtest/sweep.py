"""Searches for the highest rate that meets the objectives."""

import math
from collections.abc import Callable

from aiodag_loadtest.reports import Report

_PRECISION = 1.05
_KEPT = ("throughput_per_s", "goodput_per_s", "latency_ms", "ttft_ms", "failures", "objectives", "generator")


def sweep(run_at: Callable[[float], Report], rate: float, most_steps: int, ceiling: float) -> Report:
    """Gives the best run's report, or the last one's if none met the objectives. Every step is under `sweep`."""
    met, missed = 0.0, math.inf
    best, steps = None, []
    for _ in range(most_steps):
        report = run_at(rate)
        if report["interrupted"]:
            break
        steps.append({"rate": rate} | {name: report[name] for name in _KEPT})
        if report["objectives"]["met"]:
            met, best = rate, report
        else:
            missed = rate
        if met >= ceiling or missed <= met * _PRECISION:
            break
        if missed == math.inf:
            rate = min(rate * 2, ceiling)
        elif met:
            rate = float(f"{math.sqrt(met * missed):.3g}")
        elif (rate := rate / 2) * report["load"]["duration"] < 1:
            break  # No run can send less than one request.
    found = {"best_rate": met or None, "lowest_missed_rate": None if missed == math.inf else missed, "steps": steps}
    return (best or report) | {"interrupted": report["interrupted"], "sweep": found}
