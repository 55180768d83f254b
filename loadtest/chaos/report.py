"""Says what one run of the soak saw, and which of that is a fault."""

import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from chaos.changes import SPOILT
from chaos.graphs import RETRIED
from chaos.traffic import GRAPHS

_MOST_GROWTH = 1.05
"""Memory may grow by this factor over the second half of the kills. The first half fills caches."""
_SPARE_DESCRIPTORS = 4
"""A few are open or not, depending on the latest requests. A leak would leave one for each kill or change."""


@dataclass
class Report:
    calm: Counter[tuple[str, str]] = field(default_factory=Counter)
    """These are the outcomes while nothing was killed."""
    deadly: Counter[tuple[str, str]] = field(default_factory=Counter)
    seconds: dict[str, list[float]] = field(default_factory=dict)
    footprints: list[dict[str, float]] = field(default_factory=list)
    """They are taken before the kills, halfway through them, and at the end."""
    strays: int = 0

    def faults(self) -> list[str]:
        """Lists what breaks a promise on any machine. Times depend on the machine, and are only reported."""
        sound = {"right", "disconnected"}
        found = [f"{graph}: {n} {kind} with no kill" for (graph, kind), n in self.calm.items() if kind not in sound]
        sound |= {"connection lost"} if self.seconds.get("kill a front end") else set()
        for (graph, kind), count in self.deadly.items():
            if kind not in sound and (kind != "actor died" or graph in RETRIED):
                found.append(f"{graph}: {count} {kind}")
        found += [f"{each}: no right answer" for each in (*GRAPHS, "quick") if not self.deadly[each, "right"]]
        first, middle, last = self.footprints
        for name, figure in last.items():
            if figure > (middle[name] * _MOST_GROWTH if name.endswith("MB") else first[name] + _SPARE_DESCRIPTORS):
                found.append(f"{name}: it grew from {first[name]:.0f} to {middle[name]:.0f} and {figure:.0f}")
        return found + [f"{self.strays} processes outlived the server"] * bool(self.strays)

    def rows(self) -> dict[str, str]:
        both = self.calm + self.deadly

        def count(outcomes: Counter[tuple[str, str]], *kinds: str, graphs: tuple[str, ...] = ()) -> str:
            return f"{sum(n for (g, kind), n in outcomes.items() if kind in kinds and (g in graphs or not graphs)):,}"

        failures = {kind for _, kind in both} - {"right", "disconnected"}
        return {
            "right answers": count(both, "right"),
            "of those, streams": count(both, "right", graphs=("streamed", "spread", "sequence")),
            "of those, over WebSockets": count(both, "right", graphs=("live",)),
            "wrong answers": count(both, "wrong"),
            "hangs": count(both, "hung"),
            "clients that hung up": count(both, "disconnected"),
            "failures while it only scaled and updated": count(self.calm, *failures),
            "requests lost to an actor's death": count(both, "actor died"),
            "of those, with retries": count(both, "actor died", graphs=RETRIED),
            "connections lost to a front end's death": count(both, "connection lost"),
            **{
                f"{kind}: count, median time": f"{len(each)}, {statistics.median(each) * 1e3:,.0f} ms"
                for kind, each in sorted(self.seconds.items())
                if kind != SPOILT
            },
            SPOILT: str(len(self.seconds.get(SPOILT, ()))),
            **{name: ", ".join(f"{each[name]:.0f}" for each in self.footprints) for name in self.footprints[0]},
        }


def table(reports: Mapping[str, Report]) -> str:
    columns = [report.rows() for report in reports.values()]
    lines = [f"| | {' | '.join(reports)} |", f"|---|{'--:|' * len(reports)}"]
    for row in dict.fromkeys(row for column in sorted(columns, key=len, reverse=True) for row in column):
        lines.append(f"| {row} | {' | '.join(column.get(row, '') for column in columns)} |")
    return "\n".join(lines)
