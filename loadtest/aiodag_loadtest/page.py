"""Draws the report as one HTML file, with no script and nothing to fetch."""

from html import escape

from aiodag_loadtest import summary
from aiodag_loadtest.plots import line_plot
from aiodag_loadtest.reports import MEASURES, PERCENTILES, Report

_STYLE = """
:root { color-scheme: light dark; --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.3em; margin-bottom: 0; overflow-wrap: anywhere }
.passed, .missed, .warning { padding: .6em 1em; border-left: 4px solid #2a9d6f; background: #8881 }
.missed { border-color: #d5482f; background: #d5482f22 } .warning { border-color: #e0a010; background: #e0a01022 }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 2em 3em;
  align-items: start; margin: 2em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .5em; border-bottom: 1px solid var(--rule); text-align: right }
tr > :first-child, .text tr > :last-child { text-align: left }
.text td:last-child { overflow-wrap: anywhere }
figure { margin: 0 } figcaption span { margin-left: 1em; display: inline-block }
figcaption span::before { content: ""; display: inline-block; width: 1em; margin: 0 .3em .25em 0;
  border-top: 3px solid var(--ink) }
svg text { fill: currentColor; opacity: .7; font-size: 12px } svg line { stroke: var(--rule) }
polyline { fill: none; stroke: var(--ink); stroke-width: 1.8; stroke-linejoin: round } circle { fill: var(--ink) }
.series0 { --ink: #3b82d6 } .series1 { --ink: #2a9d6f } .series2 { --ink: #d5482f } .series3 { --ink: #a66bd4 }
"""

_OVER_TIME = {
    "Requests a second": {"sent": "sent_per_s", "succeeded": "succeeded_per_s", "failed": "failed_per_s"},
    "Latency, ms": {"p50": "latency_p50_ms", "p99": "latency_p99_ms", "first item p99": "ttft_p99_ms"},
    "Requests in flight": {"open": "in_flight"},
    "Load tester's lag, ms": {"p99": "lag_p99_ms"},
}


def render(report: Report) -> str:
    title = escape(f"{report['method']} {report['url']}")
    warnings = "".join(f'<p class="warning">{escape(each)}</p>' for each in summary.warnings(report))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Load test: {title}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{title}</h1>
<p>{escape(summary.describe_load(report))}. Started {escape(report["started_at"])}.</p>
<p class="{summary.grade(report)}">{escape(summary.verdict(report))}</p>
{warnings}
<section>{"".join(map(_table, summary.tables(report)))}</section>
<section>{"".join([*_sweep_plots(report), *_time_plots(report), *_percentile_plots(report)])}</section>
</body>
</html>
"""


def _table(table: summary.Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = row("th", table.columns) + "".join(row("td", cells) for cells in table.rows)
    return f'<table class="{"text" if table.ends_in_text else "figures"}">{rows}</table>'


def _time_plots(report: Report) -> list[str]:
    points = report["timeline"]
    times = [point["t_s"] for point in points]
    return [
        line_plot(title, "seconds", times, {name: [point[key] for point in points] for name, key in keys.items()})
        for title, keys in _OVER_TIME.items()
    ]


def _percentile_plots(report: Report) -> list[str]:
    groups = {"Requests, ms": ("latency", "ttft"), "Items, ms": ("gap", "tpot")}
    return [
        line_plot(
            title,
            "percentile",
            range(len(PERCENTILES)),
            {MEASURES[name]: [report[f"{name}_ms"][level] for level in PERCENTILES] for name in names},
            x_names=list(PERCENTILES),
        )
        for title, names in groups.items()
    ]


def _sweep_plots(report: Report) -> list[str]:
    steps = summary.sweep_steps(report)
    rates, x_label = [step["rate"] for step in steps], "requests offered a second"
    served = {name: [step[f"{name}_per_s"] for step in steps] for name in ("throughput", "goodput")}
    latency = {level: [step["latency_ms"][level] for step in steps] for level in ("p50", "p99")}
    return [
        line_plot("Successes a second by rate", x_label, rates, {**served}),
        line_plot("Latency by rate, ms", x_label, rates, {**latency}),
    ]
