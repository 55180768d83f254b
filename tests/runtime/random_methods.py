"""The methods that random graphs call. Any wrong, missing, misplaced or changed argument changes a result."""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy

import aiodag
from aiodag import SKIP
from aiodag.transport import handover
from aiodag.worker.engine.graphs import LoadedGraph
from tests.runtime import keeping

LARGE = 70_000

_argument_slabs = []
"""The arrays of the latest call in this process came in these."""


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


def value_of(n, is_large=False, cargo=None):
    """Arrays travel beside the pickle and bytes inside it, so either may be the large part.

    The cargo is an array that calls pass on and never write to.
    """
    return {
        "n": n,
        "odd": n if n % 2 else SKIP,
        "array": numpy.full(LARGE if is_large or n % 23 == 0 else 2, n % 251, "u1"),
        "bytes": bytes([n % 241]) * (LARGE if n % 29 == 0 else 2),
        "cargo": cargo,
        "cargo_was_at": (os.getpid(), slab_of(cargo)),
        "arguments_were_at": (os.getpid(), _argument_slabs.copy()),
    }


def slab_of(array):
    """Gives None unless the array has come through shared memory."""
    while isinstance(array, numpy.ndarray):
        array = array.base
    slab = getattr(getattr(array, "obj", None), "owner", None)
    return (slab.segment.id, slab.start) if hasattr(slab, "segment") else None


def cargo_of(values):
    return next((each["cargo"] for each in values if type(each) is dict), None)


def summary(value):
    if type(value) is list:
        return [summary(each) for each in value]
    if type(value) is dict:
        parts = [value[name] for name in ("array", "bytes", "cargo") if value[name] is not None]
        return value["n"], value["odd"], *map(zlib.crc32, parts)
    return value


def change(value):
    value["n"] += 1
    value["array"] += 1


def digest(call, values):
    _argument_slabs[:] = filter(None, (slab_of(each["array"]) for each in values if type(each) is dict))
    found = zlib.crc32(repr([call.number, *map(summary, values)]).encode())
    for position in call.changes:
        change(values[position])
    return found


def result(call, fate, n, cargo):
    if call.number == fate.dying:
        with contextlib.suppress(FileExistsError):
            fate.died.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
    if call.number == fate.failing:
        raise Planned(call.number)
    return SKIP if call.skips and n % 3 == 0 else value_of(n, cargo=cargo)


def mix(call, fate, values):
    return result(call, fate, digest(call, values), cargo_of(values))


def items(call, fate, values):
    n = digest(call, values)
    for index in range(count := n % call.most):
        cargo = cargo_of(values) if index < 3 else None
        yield result(call, fate if index == count // 2 else Fate(), zlib.crc32(bytes([index]), n), cargo)


@aiodag.actor
class Random:
    def __init__(self, may_fork):
        handover.REUSED_ABOVE = 0  # Values of the real size would make the test slow.
        self._seen = set()
        self._ways = [way for way in keeping.WAYS if may_fork or "fork" not in way]
        self._kept = []
        self._turns = itertools.count()

    def _keep_sometimes(self, values):
        for each in (each for each in values if type(each) is dict):
            pid, slabs = each["arguments_were_at"]
            if pid != os.getpid() and slab_of(each["array"]) in slabs:
                self._seen.add("a new buffer in an argument's slab")
        if (cargo := cargo_of(values)) is None:
            return
        pid, slab = next(each["cargo_was_at"] for each in values if type(each) is dict)
        if pid != os.getpid() and slab and slab == slab_of(cargo):
            self._seen.add("a buffer that was handed on")
        if (turn := next(self._turns)) % 3 == 0 and len(self._kept) < 4:
            way = self._ways[turn // 3 % len(self._ways)]
            self._kept.append((way, keeping.checksum(cargo), keeping.WAYS[way](cargo)))

    def plain(self, call, fate, state, *values):
        state[call.number] = True
        self._keep_sometimes(values)
        return mix(call, fate, values)

    async def coroutine(self, call, fate, *values):
        n = digest(call, values)
        self._keep_sometimes(values)
        await asyncio.sleep(0.001 if n % 32 == 0 else 0)
        return result(call, fate, n, cargo_of(values))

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
        return self._results("batch", calls, fates, list(map(digest, calls, zip(*columns, strict=True))), columns)

    @aiodag.batch(max_size=5)
    async def async_batch(self, calls, fates, *columns):
        digests = list(map(digest, calls, zip(*columns, strict=True)))
        await asyncio.sleep(0.001 if digests[0] % 8 == 0 else 0)
        return self._results("async_batch", calls, fates, digests, columns)

    def _results(self, method, calls, fates, digests, columns):
        """A batch fails in each way that it can: as a whole, through one of its calls, and in one entry."""
        if len(calls) > 1 and digests[0] % 4 == 0:
            if any(call.changes for call in calls):
                self._seen.add(f"{method} that changes its arguments and is tried one by one")
            raise MemoryError("too many at once")
        results = []
        for call, fate, n, *values in zip(calls, fates, digests, *columns, strict=True):
            self._keep_sometimes(values)
            try:
                results.append(result(call, fate, n, cargo_of(values)))
            except Planned as error:
                if n % 2:
                    raise
                results.append(error)
        if len(calls) > 1:
            self._seen.add(f"{method} of several calls")
        return results

    def seen(self):
        """It also checks what has been kept. The driver has overwritten every cargo that reached it."""
        while self._kept:
            way, expected, tell = self._kept.pop()
            assert tell() == expected, f"a buffer that was kept {way} has changed"
            self._seen.add(f"a buffer kept {way}")
        return self._seen

    def remembered(self):
        graphs = [each for each in gc.get_objects() if type(each) is LoadedGraph]
        others = [graph for graph in graphs if graph.program.calls[0].method != "remembered"]
        return sum(len(graph.table.requests) + len(graph.states) for graph in others)
