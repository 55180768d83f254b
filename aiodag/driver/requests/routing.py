"""Chooses a replica of each actor for a request. It does no I/O."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Final

from aiodag.protocol.frames import Route, route_through

WINDOW: Final = 16
"""One replica is given this many of a graph's requests at once, where that is safe. The rest wait in the client."""


class Router:
    def __init__(
        self, deployment: int, client: int, replicated: Sequence[int], loads: dict[int, int], window: int | None
    ) -> None:
        """`replicated` lists the places that have replicas. `loads` is by worker, and all graphs share it."""
        self.replicated = replicated
        self.only_route: Route | None = None
        """If no actor has replicas, every request takes this route."""
        self._deployment = deployment
        self._client = client
        self._loads = loads
        self._window = window
        self._own_loads: dict[int, int] = {}
        self._workers: Sequence[Sequence[int]] = ()
        self._epoch = self._turn = 0
        self._routes = functools.lru_cache(1024)(route_through)

    def set_workers(self, workers: Sequence[Sequence[int]], epoch: int) -> None:
        """`workers` lists, for each place, the workers that take new requests."""
        self._workers, self._epoch = workers, epoch
        is_fixed = all(workers) and not self.replicated
        self.only_route = self.through([each[0] for each in workers]) if is_fixed else None

    def through(self, workers: Sequence[int]) -> Route:
        return self._routes(self._deployment, self._epoch, (*workers, self._client))

    def choose(self, within_window: bool) -> Route | None:
        """Takes the least busy replicas, and each in turn if they tie. Gives None if all windows of one are full."""
        self._turn += 1
        window, chosen = self._window if within_window and self._window else sys.maxsize, []
        for workers in self._workers:
            first, best, least = self._turn % len(workers), None, sys.maxsize
            for worker in (*workers[first:], *workers[:first]):
                if (load := self._loads.get(worker, 0)) < least and self._own_loads.get(worker, 0) < window:
                    best, least = worker, load
            if best is None:
                return None
            chosen.append(best)
        return self.through(chosen)

    def add_load(self, workers: Sequence[int], change: int, *, is_request: bool = True) -> None:
        """An open sequence counts as load, but takes no room in a window."""
        for loads in (self._loads, self._own_loads) if is_request else (self._loads,):
            for place in self.replicated:
                if load := loads.pop(workers[place], 0) + change:
                    loads[workers[place]] = load
