"""Draws line plots as inline SVG. Colours come from the page's style sheet."""

import itertools
import math
from collections.abc import Sequence
from html import escape

_WIDTH, _HEIGHT = 520, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 500, 10, 208
_MOST_MARKERS = 40


def line_plot(
    title: str,
    x_label: str,
    xs: Sequence[float],
    lines: dict[str, Sequence[float | None]],
    x_names: Sequence[str] | None = None,
) -> str:
    """Gives a figure, or nothing if there are no values. A None leaves a gap in its line."""
    lines = {name: ys for name, ys in lines.items() if any(y is not None for y in ys)}
    if not lines:
        return ""
    y_ticks = _ticks(max(y for ys in lines.values() for y in ys if y is not None))
    x_ticks = _ticks(max(xs)) if x_names is None else xs

    def across(x: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1]:.1f}"

    def down(y: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * y / y_ticks[-1]:.1f}"

    parts = []
    for y in y_ticks:
        parts.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{down(y)}" y2="{down(y)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{down(y)}" dy="4" text-anchor="end">{y:,g}</text>')
    for x, name in zip(x_ticks, x_names or [f"{x:,g}" for x in x_ticks], strict=True):
        parts.append(f'<text x="{across(x)}" y="{_BOTTOM + 18}" text-anchor="middle">{escape(name)}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 5}" text-anchor="middle">{escape(x_label)}</text>')

    for index, (name, ys) in enumerate(lines.items()):
        parts.append(f'<g class="series{index}">')
        for _, stretch in itertools.groupby(zip(xs, ys, strict=True), key=lambda point: point[1] is None):
            points = [(x, y) for x, y in stretch if y is not None]
            if len(points) > 1:
                parts.append(f'<polyline points="{" ".join(f"{across(x)},{down(y)}" for x, y in points)}"/>')
            if len(xs) <= _MOST_MARKERS or len(points) == 1:
                parts += [
                    f'<circle cx="{across(x)}" cy="{down(y)}" r="2.5"><title>{escape(name)}: {y:,g}</title></circle>'
                    for x, y in points
                ]
        parts.append("</g>")

    legend = "".join(f'<span class="series{index}">{escape(name)}</span>' for index, name in enumerate(lines))
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _ticks(highest: float) -> list[float]:
    """Gives round values from zero to at least `highest`."""
    highest = highest or 1
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * each for each in (1, 2, 5, 10, 20) if unit * each * 6 >= highest)
    return [index * step for index in range(math.ceil(highest / step) + 1)]
