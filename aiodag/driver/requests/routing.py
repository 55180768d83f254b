"""Chooses a replica of each actor for a request. It does no I/O."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence

from aiodag.driver.requests.outliers import Outliers
from aiodag.driver.requests.windows import Windows
from aiodag.protocol.frames import Route, route_through


class Router:
    def __init__(self, deployment: int, client: int, loads: dict[int, int], least_windows: Sequence[int]) -> None:
        """`loads` is by worker, and all of a client's graphs share it."""
        self.replicated: list[int] = []
        """These places have had several replicas. Only their workers' loads are counted one by one."""
        self.only_route: Route | None = None
        """If no actor has replicas, every request takes this route."""
        self.only_window = 0
        """That route has room for this many requests."""
        self.autoscaled: list[int] = []
        """These places keep their windows even if requests skip them."""
        self.full_place = 0
        """The latest request that got no route found no room at this place."""
        self.windows = Windows(least_windows)
        self.outliers = Outliers()
        self._deployment = deployment
        self._client = client
        self._loads = loads
        self._own_loads: dict[int, int] = {}
        self._workers: Sequence[Sequence[int]] = ()
        self._places: dict[int, int] = {}
        self._epoch = self._turn = 0
        self._routes = functools.lru_cache(1024)(route_through)

    def set_workers(self, workers: Sequence[Sequence[int]], epoch: int) -> None:
        """`workers` lists, for each place, the workers that take new requests."""
        self._workers, self._epoch = workers, epoch
        self._places = {worker: place for place, each in enumerate(workers) for worker in each}
        self.windows.keep_only(set(self._places))
        self.outliers.keep_only(set(self._places))
        is_fixed = all(workers) and not self.replicated
        self.only_route = self.through([each[0] for each in workers]) if is_fixed else None
        self._measure_only_window()

    def _measure_only_window(self) -> None:
        sizes = [self.windows.size(place, worker) for worker, place in self._places.items()]
        self.only_window = min(sizes) if sizes else sys.maxsize

    def replicas(self, place: int) -> int:
        return len(self._workers[place]) if self._workers else 0

    def capacity(self) -> int:
        """Gives how many requests the windows hold, at the actor where that is fewest."""
        sizes = [sum([self.windows.size(place, worker) for worker in each]) for place, each in enumerate(self._workers)]
        return min(sizes) if sizes else sys.maxsize

    def through(self, workers: Sequence[int]) -> Route:
        return self._routes(self._deployment, self._epoch, (*workers, self._client))

    def choose(self, running: int, within_windows: bool) -> Route | None:
        """Takes the least busy replicas, and each in turn if they tie. `running` is how many requests are out.

        Gives None if an actor has no replica, or no room in any window.
        """
        chosen: list[int] = []
        avoided: list[int] = []
        for place, workers in enumerate(self._workers):
            outliers = self.outliers.among(workers) if self.outliers.records and len(workers) > 1 else []
            avoided += outliers
            if (best := self._least_busy(place, outliers, running, within_windows)) is not None:
                chosen.append(best)
            else:
                self.full_place = place
        if len(chosen) < len(self._workers):
            return None
        self._turn += 1
        if avoided:
            self.outliers.on_choice(avoided, chosen)
        return self.through(chosen)

    def _least_busy(self, place: int, outliers: list[int], running: int, within_windows: bool) -> int | None:
        workers, best, least = self._workers[place], None, sys.maxsize
        for step in range(len(workers)):
            worker = workers[(self._turn + step) % len(workers)]
            if worker in outliers and not self.outliers.is_due_for_trial(worker):
                continue
            has_room = not within_windows or self._own_load(place, worker, running) < self.windows.size(place, worker)
            if has_room and (load := self._loads.get(worker, 0)) < least:
                best, least = worker, load
        if best is None:
            for worker in workers:
                if worker not in outliers:
                    self.windows.ask(worker, self._own_load(place, worker, running))
        return best

    def _own_load(self, place: int, worker: int, running: int) -> int:
        return self._own_loads.get(worker, 0) if place in self.replicated else running

    def on_skip(self, worker: int) -> None:
        """A request that would skip an actor must not be held back for it. An autoscaled one is meant to catch up."""
        if (place := self._places.get(worker)) is not None and place not in self.autoscaled:
            self.windows.remove(place)

    def on_pong(self, worker: int, backlog: int, running: int) -> None:
        if (place := self._places.get(worker)) is not None:
            self.windows.on_answer(place, worker, self._own_load(place, worker, running), backlog)
            self._measure_only_window()

    def end_rest(self, running: int) -> None:
        for worker in self.windows.end_rest():
            self.windows.ask(worker, self._own_load(self._places[worker], worker, running))

    def on_success(self, workers: Sequence[int]) -> None:
        for place in self.replicated:
            self.outliers.on_success(workers[place])

    def on_failure(self, worker: int) -> None:
        if self._places.get(worker) in self.replicated:
            self.outliers.on_failure(worker)

    def add_load(self, workers: Sequence[int], change: int, *, is_request: bool = True) -> None:
        """An open sequence counts as load, but takes no room in a window."""
        for loads in (self._loads, self._own_loads) if is_request else (self._loads,):
            for place in self.replicated:
                if load := loads.pop(workers[place], 0) + change:
                    loads[workers[place]] = load
