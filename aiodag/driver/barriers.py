"""Counts the arrivals at barriers. A barrier exists only while somebody waits at it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from aiodag.driver.replicas import Replica


@dataclass(eq=False)
class Arrival:
    scope: Hashable
    """Only arrivals of one scope pair up."""
    party: frozenset[Replica]
    who: Replica
    answer: Callable[[bool | str], None]
    """Called once, unless it withdraws: with whether nobody skipped, or with why it failed."""
    skips: bool
    timer: asyncio.TimerHandle | None = None


class Barriers:
    def __init__(self) -> None:
        self._waiting: dict[tuple[Hashable, frozenset[Replica]], dict[Replica, deque[Arrival]]] = {}

    def arrive(self, arrival: Arrival, timeout: float | None) -> None:
        lines = self._waiting.setdefault((arrival.scope, arrival.party), {})
        lines.setdefault(arrival.who, deque()).append(arrival)
        if len(lines) == len(arrival.party):
            firsts = [line[0] for line in lines.values()]
            for each in firsts:
                self.end(each, not any(first.skips for first in firsts))
        elif timeout is not None:
            arrival.timer = asyncio.get_running_loop().call_later(timeout, self._time_out, arrival, timeout)

    def end(self, arrival: Arrival, outcome: bool | str) -> None:
        self.withdraw(arrival)
        arrival.answer(outcome)

    def withdraw(self, arrival: Arrival) -> None:
        if arrival.timer is not None:
            arrival.timer.cancel()
        lines = self._waiting[key := (arrival.scope, arrival.party)]
        lines[arrival.who].remove(arrival)
        if not lines[arrival.who]:
            del lines[arrival.who]
            if not lines:
                del self._waiting[key]

    def on_change(self) -> None:
        """Fail those who wait for an actor that has died."""
        for (_, party), lines in list(self._waiting.items()):
            if dead := [each for each in party if each.leader is None]:
                for arrival in [each for line in lines.values() for each in line]:
                    self.end(arrival, f"the barrier of {_names(party)} failed: {_names(dead)} died")

    def _time_out(self, arrival: Arrival, timeout: float) -> None:
        came = self._waiting[arrival.scope, arrival.party].keys()
        missing = arrival.party - came
        facts = [f"{_names(came)} came", f"{_names(missing)} did not"]
        for (scope, party), lines in self._waiting.items():
            if scope == arrival.scope and (elsewhere := missing & lines.keys()):
                facts.append(f"{_names(elsewhere)} waited at the barrier of {_names(party)}")
        self.end(arrival, f"the barrier of {_names(arrival.party)} timed out after {timeout:g} s: {'; '.join(facts)}")


def _names(replicas: Iterable[Replica]) -> str:
    return ", ".join(sorted(each.name for each in replicas))
