"""Turns each round's figures into a Markdown table and a chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from statistics import median

from benchmarks.rows import Row
from benchmarks.work import Figures


@dataclass(frozen=True)
class Result:
    row: Row
    ours: float
    baseline: str | None
    theirs: float
    scores: list[float]
    """Each round has the ratio here or, with no baseline, our figure."""

    @property
    def is_met(self) -> bool:
        return (
            (self.row.least or -math.inf)
            <= median(self.scores)
            <= (math.inf if self.row.most is None else self.row.most)
        )


def with_installed_peers(rows: Sequence[Row], figures: Figures) -> list[Row]:
    """llama.cpp is measured only where it is installed. A row that has no other baseline is then left out."""
    kept = []
    for row in rows:
        baselines = {label: key for label, key in row.baselines.items() if key in figures or label != "llama.cpp"}
        if baselines or not row.baselines:
            kept.append(replace(row, baselines=baselines))
    return kept


def result_of(row: Row, rounds: Sequence[Figures]) -> Result:
    ours = [each[row.ours] for each in rounds]
    if not row.baselines:
        return Result(row, median(ours), None, math.nan, ours)
    figures = {label: [each[key] for each in rounds] for label, key in row.baselines.items()}
    best = (max if row.unit == "/s" else min)(figures, key=lambda label: median(figures[label]))
    is_direct = row.unit == "/s" or row.most is not None
    ratios = [a / b if is_direct else b / a for a, b in zip(ours, figures[best], strict=True)]
    return Result(row, median(ours), best, median(figures[best]), ratios)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(results: Sequence[Result]) -> str:
    lines = [
        "| work | aiodag | baseline | its figure | ratio | over the rounds | target |",
        "|---|--:|---|--:|--:|--:|--:|",
    ]
    for each in results:
        row = each.row
        target = f"≥ {row.least:g}" if row.least else f"≤ {row.most:g}" if row.most is not None else ""
        compared = [each.baseline, f"{_number(each.theirs)} {row.unit}", _number(median(each.scores))]
        cells = [row.work, f"{_number(each.ours)} {row.unit}", *(compared if each.baseline else ["", "", ""])]
        cells.append(f"{_number(min(each.scores))} to {_number(max(each.scores))}")
        cells.append(target + ", **missed**" * (not each.is_met))
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def every_baseline(rows: Sequence[Row], rounds: Sequence[Figures]) -> str:
    """Lists all the baselines of the rows that have a choice of them."""
    if not (rows := [row for row in rows if len(row.baselines) > 1]):
        return ""
    lines = [f"| peer | {' | '.join(row.work for row in rows)} |", f"|---|{'--:|' * len(rows)}"]
    for label in rows[0].baselines:
        cells = [f"{_number(median(each[row.baselines[label]] for each in rounds))} {row.unit}" for row in rows]
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results: Sequence[Result]) -> str:
    """Draws a bar for each median on a logarithmic scale, with a line over the rounds."""

    def x(ratio: float) -> float:
        return round(470 + 175 * math.log10(min(max(ratio, 0.6), 100)), 1)

    bottom = 44 + 26 * len(results)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 {bottom + 26}">',
        '<g font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-size="14">Times better than the peer: the median and the range of the rounds</text>',
    ]
    for ratio in (1, 2, 5, 10, 20, 50, 100):
        parts.append(f'<path d="M{x(ratio)} 36V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio}</text>')
    for index, each in enumerate(results):
        y, middle, peer = 54 + 26 * index, median(each.scores), escape(str(each.baseline))
        parts += [
            f'<text x="12" y="{y + 4}">{escape(each.row.work)} <tspan fill="#777">· {peer}</tspan></text>',
            f'<path d="M{x(1)} {y}H{x(middle)}" stroke="#7aa7d6" stroke-width="16"/>',
            f'<path d="M{x(min(each.scores))} {y}H{x(max(each.scores))}" stroke="#123" stroke-width="2"/>',
            f'<text x="{x(max(1, *each.scores)) + 8}" y="{y + 4}">{_number(middle)}</text>',
        ]
    return "\n".join([*parts, "</g></svg>\n"])
