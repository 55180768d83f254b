"""Builds the report of a run, as it is written to JSON. The table and the page are drawn from it."""

import dataclasses
from typing import Any

from aiodag_loadtest.metrics import Durations
from aiodag_loadtest.runs import Run

FORMAT_VERSION = 1
PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}
MEASURES = {
    "latency": "latency",
    "ttft": "time to first item",
    "gap": "gap between items",
    "tpot": "time per item (TPOT)",
    "failed_latency": "time to failure",
    "lag": "load tester's lag",
}
_HARMLESS_LAG_MS = 10
_HARMLESS_LAG_SHARE = 0.1
_SATURATED_CPU = 0.9

Report = dict[str, Any]


def make_report(run: Run) -> Report:
    plan, total = run.plan, run.total
    sending = max(min(plan.load.duration, run.elapsed), 0) if run.interrupted else plan.load.duration
    # A backlog that is served after the last request was due must not pass for capacity. After a warm-up the server
    # first works off requests that are not counted, so the span starts at the first one that is.
    serving = max(sending, total.last_success - (total.first_success if plan.load.warmup else 0))
    judged = total.succeeded + total.failed
    attained = total.good / judged if judged else 0.0
    required = plan.objectives.attainment
    distributions = {f"{name}_ms": _distribution(total.durations[name]) for name in MEASURES}
    cpu = _per_second(total.cpu_seconds / plan.load.processes, run.elapsed)
    lag, latency = distributions["lag_ms"]["p99"] or 0, distributions["latency_ms"]["p99"] or 0
    lagged = lag > max(_HARMLESS_LAG_MS, _HARMLESS_LAG_SHARE * latency)
    return {
        "format_version": FORMAT_VERSION,
        "url": plan.target.public_url,
        "method": plan.target.method,
        "started_at": run.started_at.isoformat(timespec="seconds"),
        "load": dataclasses.asdict(plan.load),
        "interrupted": run.interrupted,
        "elapsed_s": round(max(run.elapsed, 0), 3),
        "requests": total.sent,
        "succeeded": total.succeeded,
        "good": total.good,
        "failed": total.failed,
        "disconnected": total.disconnected,
        "unfinished": total.unfinished,
        "items": total.items,
        "offered_per_s": _per_second(total.sent, sending),
        "throughput_per_s": _per_second(total.succeeded, serving),
        "goodput_per_s": _per_second(total.good, serving),
        "items_per_s": _per_second(total.items, serving),
        **distributions,
        "failures": dict(total.failures.most_common()),
        "failure_examples": total.examples,
        "objectives": {
            "limits_ms": {name: round(limit * 1e3, 6) for name, limit in plan.objectives.limits.items()},
            "over_limit": {name: total.over_limit[name] for name in plan.objectives.limits},
            "required": required,
            "attained": attained,
            "met": None if required is None else attained >= required,
        },
        "generator": {"cpu": cpu, "fell_behind": lagged or cpu > _SATURATED_CPU or "generator" in total.failures},
        "timeline": run.timeline,
    }


def _per_second(amount: float, seconds: float) -> float:
    return round(amount / seconds, 3) if seconds > 0 else 0.0


def _distribution(durations: Durations) -> dict[str, float | None]:
    values = durations.percentiles(list(PERCENTILES.values()))
    return {"count": len(durations), "mean": durations.mean(), **dict(zip(PERCENTILES, values, strict=True))}
