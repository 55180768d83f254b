"""The methods that random graphs call. Any wrong, missing, misplaced or changed argument changes a result."""

import asyncio
import contextlib
import gc
import os
import signal
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy

import aiodag
from aiodag import SKIP
from aiodag.worker.engine.graphs import LoadedGraph

LARGE = 70_000


class Planned(Exception):
    pass


@dataclass(frozen=True)
class Call:
    number: int
    most: int
    """The limit on the items that a generator makes, or that a fold takes."""
    skips: bool
    changes: tuple[int, ...] = ()
    """The positions of the values that it writes to."""


@dataclass(frozen=True)
class Fate:
    """The numbers of the calls at which a request raises, and kills its actor."""

    failing: int | None = None
    dying: int | None = None
    died: Path | None = None
    """The file that says so, which keeps the request from killing twice."""


def value_of(n, is_large=False):
    """Arrays travel beside the pickle and bytes inside it, so either may be the large part."""
    return {
        "n": n,
        "odd": n if n % 2 else SKIP,
        "array": numpy.full(LARGE if is_large or n % 23 == 0 else 2, n % 251, "u1"),
        "bytes": bytes([n % 241]) * (LARGE if n % 29 == 0 else 2),
    }


def summary(value):
    if type(value) is list:
        return [summary(each) for each in value]
    if type(value) is dict:
        return value["n"], value["odd"], zlib.crc32(value["array"]), zlib.crc32(value["bytes"])
    return value


def change(value):
    value["n"] += 1
    value["array"] += 1


def digest(call, values):
    found = zlib.crc32(repr([call.number, *map(summary, values)]).encode())
    for position in call.changes:
        change(values[position])
    return found


def result(call, fate, n):
    if call.number == fate.dying:
        with contextlib.suppress(FileExistsError):
            fate.died.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
    if call.number == fate.failing:
        raise Planned(call.number)
    return SKIP if call.skips and n % 3 == 0 else value_of(n)


def mix(call, fate, values):
    return result(call, fate, digest(call, values))


def items(call, fate, values):
    n = digest(call, values)
    for index in range(count := n % call.most):
        yield result(call, fate if index == count // 2 else Fate(), zlib.crc32(bytes([index]), n))


@aiodag.actor
class Random:
    def __init__(self):
        self._seen = set()

    def plain(self, call, fate, state, *values):
        state[call.number] = True
        return mix(call, fate, values)

    async def coroutine(self, call, fate, *values):
        n = digest(call, values)
        await asyncio.sleep(0.001 if n % 32 == 0 else 0)
        return result(call, fate, n)

    def generator(self, call, fate, *values):
        yield from items(call, fate, values)

    async def async_generator(self, call, fate, *values):
        for item in items(call, fate, values):
            await asyncio.sleep(0)
            yield item

    async def fold(self, call, fate, stream):
        taken = []
        while len(taken) < call.most and (item := await anext(stream, None)) is not None:
            taken.append(item)
        return mix(call, fate, taken)

    @aiodag.batch(max_size=4, max_wait=0.001)
    def batch(self, calls, fates, *columns):
        return self._results("batch", calls, fates, list(map(digest, calls, zip(*columns, strict=True))))

    @aiodag.batch(max_size=5)
    async def async_batch(self, calls, fates, *columns):
        digests = list(map(digest, calls, zip(*columns, strict=True)))
        await asyncio.sleep(0.001 if digests[0] % 8 == 0 else 0)
        return self._results("async_batch", calls, fates, digests)

    def _results(self, method, calls, fates, digests):
        """A batch fails in each way that it can: as a whole, through one of its calls, and in one entry."""
        if len(calls) > 1 and digests[0] % 4 == 0:
            if any(call.changes for call in calls):
                self._seen.add(f"{method} that changes its arguments and is tried one by one")
            raise MemoryError("too many at once")
        results = []
        for call, fate, n in zip(calls, fates, digests, strict=True):
            try:
                results.append(result(call, fate, n))
            except Planned as error:
                if n % 2:
                    raise
                results.append(error)
        if len(calls) > 1:
            self._seen.add(f"{method} of several calls")
        return results

    def seen(self):
        return self._seen

    def remembered(self):
        graphs = [each for each in gc.get_objects() if type(each) is LoadedGraph]
        others = [graph for graph in graphs if graph.program.calls[0].method != "remembered"]
        return sum(len(graph.table.requests) + len(graph.states) for graph in others)
