"""Adds up what a Dag's nodes and edges have done, by name, over all its versions and all its clients."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass
class Totals:
    nodes: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Each has its calls, errors, seconds, seconds of waiting and batches, and the calls that are queued now."""
    edges: Counter[tuple[str, str]] = field(default_factory=Counter)
    """These are the bytes from each source to each receiver."""

    def add(self, other: Totals, prefix: str = "") -> None:
        for name, added in other.nodes.items():
            before = self.nodes.get(prefix + name, (0,) * len(added))
            self.nodes[prefix + name] = tuple(map(operator.add, before, added))
        self.edges.update({(prefix + source, receiver): size for (source, receiver), size in other.edges.items()})

    def without_queues(self) -> Totals:
        return Totals({name: (*each[:-1], 0) for name, each in self.nodes.items()}, self.edges)


class Counted(Protocol):
    def totals(self) -> Totals: ...


class Counters:
    def __init__(self) -> None:
        self.deployments: dict[Any, str] = {}
        """Each open deployment has the prefix of its nodes here."""
        self.past = Totals()

    def close(self, deployment: Counted) -> None:
        self.past.add(deployment.totals(), self.deployments.pop(deployment))

    def totals(self) -> Totals:
        totals = Totals()
        totals.add(self.past)
        for deployment, prefix in self.deployments.items():
            totals.add(deployment.totals(), prefix)
        return totals
