"""Puts a report into words and tables, which the terminal and the page share."""

import math
from dataclasses import dataclass
from typing import Literal

from aiodag_loadtest.reports import MEASURES, PERCENTILES, Report


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]
    ends_in_text: bool = False


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe_load(report: Report) -> str:
    load = report["load"]
    if load["rate"] is None:
        parts = [f"{load['concurrency']} at a time"]
    else:
        parts = [f"{load['rate']:g} a second", f"{load['arrivals']} arrivals"]
    if len(load["shape"]) > 1:
        parts.append("shape " + ",".join(f"{each:g}" for each in load["shape"]))
    parts.append(f"{load['duration']:g} s" + (f" after {load['warmup']:g} s of warm-up" if load["warmup"] else ""))
    if load["processes"] > 1:
        parts.append(f"{load['processes']} processes")
    return ", ".join(parts)


def sweep_steps(report: Report) -> list[Report]:
    """Gives the steps by their rate. A single run has none."""
    return sorted(report.get("sweep", {}).get("steps", []), key=lambda step: step["rate"])


def passed(report: Report) -> bool:
    if "sweep" in report:
        return report["sweep"]["best_rate"] is not None
    return report["objectives"]["met"] is not False and (report["succeeded"] > 0 or not report["failed"])


def grade(report: Report) -> Literal["passed", "warning", "missed"]:
    """The grade gives the verdict its colour.

    A run with no objective passes despite failures, but must not look clean.
    """
    if not passed(report):
        return "missed"
    is_doubtful = report["interrupted"] or not report["succeeded"] or _has_unjudged_failures(report)
    return "warning" if is_doubtful else "passed"


def _has_unjudged_failures(report: Report) -> bool:
    return report["failed"] > 0 and report["objectives"]["met"] is None


def _percent(share: float) -> str:
    """It rounds down, so that a near miss does not read as the share that it missed."""
    return f"{math.floor(round(share * 10_000, 6)) / 100:.2f}%"


def verdict(report: Report) -> str:
    objectives = report["objectives"]
    if sweep := report.get("sweep"):
        if sweep["best_rate"] is None:
            return "No rate that was tried met the objectives."
        missed = sweep["lowest_missed_rate"]
        above = "No rate missed them, so the limit is higher." if missed is None else f"{missed:g} missed them."
        return f"Highest rate that met the objectives: {sweep['best_rate']:g} a second. {above}"
    if objectives["met"] is None:
        left = f" {report['disconnected']:,} hung up, as --disconnect asks." if report["disconnected"] else ""
        return f"{report['succeeded']:,} of {report['requests']:,} requests succeeded.{left}"
    return (
        f"Objectives {'met' if objectives['met'] else 'MISSED'}: {_percent(objectives['attained'])} of requests "
        f"succeeded within every limit, and {objectives['required']:.2%} must."
    )


def warnings(report: Report) -> list[str]:
    found = []
    if _has_unjudged_failures(report) and report["succeeded"]:
        kind, count = max(report["failures"].items(), key=lambda each: each[1])
        found.append(
            f"Warning: {report['failed']:,} of {report['requests']:,} requests failed, {count:,} as {kind}. "
            "The latency is that of the others. Give --attainment to make failures fail the run."
        )
    if report["interrupted"]:
        found.append("Interrupted: this report is partial.")
    if report["generator"]["fell_behind"]:
        found.append(
            f"The load tester fell behind (lag p99 {number(report['lag_ms']['p99'])} ms, "
            f"{report['generator']['cpu']:.0%} of a core per process), so the server may be faster than it looks. "
            "Give it free cores, and more --processes."
        )
    steps = sweep_steps(report)
    if rates := [step["rate"] for step in steps if step["generator"]["fell_behind"] and not step["objectives"]["met"]]:
        found.append(f"The load tester fell behind at {min(rates):g} a second, so that miss may be its own.")
    return found


def tables(report: Report) -> list[Table]:
    every = [_steps(report), _counts(report), _times(report), _limits(report), _failures(report)]
    return [table for table in every if table.rows]


def _counts(report: Report) -> Table:
    objectives = report["objectives"]
    rows = [
        ["sent", f"{report['requests']:,}", number(report["offered_per_s"])],
        ["succeeded", f"{report['succeeded']:,}", number(report["throughput_per_s"])],
    ]
    if objectives["limits_ms"]:
        rows.append(["within limits (goodput)", f"{report['good']:,}", number(report["goodput_per_s"])])
    rows.append(["failed", f"{report['failed']:,}", ""])
    rows += [[name, f"{report[name]:,}", ""] for name in ("disconnected", "unfinished") if report[name]]
    if report["items"]:
        rows.append(["stream items", f"{report['items']:,}", number(report["items_per_s"])])
    return Table(["requests", "count", "per second"], rows)


def _times(report: Report) -> Table:
    columns = ["mean", *PERCENTILES]
    rows = [
        [label, *(number(report[f"{name}_ms"][column]) for column in columns)]
        for name, label in MEASURES.items()
        if report[f"{name}_ms"]["count"]
    ]
    return Table(["milliseconds", *columns], rows)


def _limits(report: Report) -> Table:
    objectives = report["objectives"]
    rows = [
        [MEASURES[name], f"{limit:g}", f"{objectives['over_limit'][name]:,}"]
        for name, limit in objectives["limits_ms"].items()
    ]
    return Table(["objective", "limit, ms", "requests over it"], rows)


def _failures(report: Report) -> Table:
    rows = [[kind, f"{count:,}", report["failure_examples"][kind]] for kind, count in report["failures"].items()]
    return Table(["failure", "count", "example"], rows, ends_in_text=True)


def _steps(report: Report) -> Table:
    rows = [
        [
            f"{step['rate']:g}",
            number(step["goodput_per_s"]),
            number(step["latency_ms"]["p50"]),
            number(step["latency_ms"]["p99"]),
            f"{sum(step['failures'].values()):,}",
            _percent(step["objectives"]["attained"]),
            "met" if step["objectives"]["met"] else "missed",
        ]
        for step in sweep_steps(report)
    ]
    return Table(["rate", "goodput", "p50, ms", "p99, ms", "failed", "attained", "objectives"], rows, ends_in_text=True)
