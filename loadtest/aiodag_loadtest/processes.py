"""Runs the generators, each in a process of its own, where drawing progress cannot delay a request."""

import asyncio
import contextlib
import gc
import itertools
import math
import multiprocessing
import resource
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Self

import uvloop

from aiodag_loadtest.generator import Generator
from aiodag_loadtest.metrics import Metrics
from aiodag_loadtest.plan import Plan

TICK = 0.5
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_READY_MARGIN = 0.01


class GeneratorDied(Exception):
    pass


class Generators:
    """Every process sends its metrics once per tick of a shared clock, so the parent can read them in step."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pipes: list[Connection] = []
        self._children: list[multiprocessing.process.BaseProcess] = []
        self.start = math.inf

    def __enter__(self) -> Self:
        # Forked, to share a large file of inputs and the imports. The parent has no thread and no loop.
        context = multiprocessing.get_context("fork")
        for process in range(self._plan.load.processes):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            child = context.Process(target=_child, args=(self._plan, process, theirs, self._pipes), daemon=True)
            child.start()
            self._children.append(child)
            theirs.close()
        return self

    def __exit__(self, *_: object) -> None:
        for child, pipe in zip(self._children, self._pipes, strict=True):
            child.kill()
            child.join()
            pipe.close()

    def ticks(self) -> Iterator[tuple[int, Metrics]]:
        """Starts the load, and gives each tick's number (negative in the warm-up) and metrics."""
        try:
            for pipe in self._pipes:
                pipe.recv()
            self.start = time.monotonic() + _READY_MARGIN + self._plan.load.warmup
            for pipe in self._pipes:
                pipe.send(self.start)
            running = list(self._pipes)
            for tick in _tick_numbers(self._plan):
                merged = Metrics()
                for pipe in list(running):
                    metrics, finished = pipe.recv()
                    merged.add(metrics)
                    if finished:
                        running.remove(pipe)
                yield tick, merged
                if not running:
                    return
        except (EOFError, ConnectionError):
            raise GeneratorDied from None

    def stop(self) -> None:
        """Abandons the requests in flight. `ticks` goes on until it has every process's last metrics."""
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):
                pipe.send(None)


def _tick_numbers(plan: Plan) -> Iterator[int]:
    return itertools.count(-math.ceil(plan.load.warmup / TICK))


def _child(plan: Plan, process: int, parent: Connection, inherited: list[Connection]) -> None:
    for pipe in inherited:
        pipe.close()  # Or the parent's death would go unnoticed.
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # The parent decides, also when the whole group is signalled.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Scanning the imported modules would pause the schedule for tens of milliseconds.
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        uvloop.run(_generate(plan, process, parent))


async def _generate(plan: Plan, process: int, parent: Connection) -> None:
    parent.send("ready")
    start: float = parent.recv()
    generator = Generator(plan, process, start)
    loop = asyncio.get_running_loop()
    running = loop.create_task(generator.run())

    def stop() -> None:
        loop.remove_reader(parent.fileno())
        running.cancel()

    loop.add_reader(parent.fileno(), stop)
    cpu_before = time.process_time()
    for tick in _tick_numbers(plan):
        await asyncio.wait([running], timeout=max(start + (tick + 1) * TICK - time.monotonic(), 0))
        if running.done() and not running.cancelled():
            running.result()
        metrics, cpu = generator.take_metrics(), time.process_time()
        metrics.cpu_seconds, cpu_before = cpu - cpu_before, cpu
        parent.send((metrics, running.done()))
        if running.done():
            return
