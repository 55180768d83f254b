"""Actors that say which version and process answered, and callers that check every answer."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import aiodag


@aiodag.actor
class Model:
    """It refuses to start, or fails its health check, while a file of that name is in `folder`."""

    def __init__(self, version="v1", folder=None, journal=None):
        self.version, self.folder, self.journal = version, folder and Path(folder), journal
        self.calls = 0
        if self.has(f"no start {version}"):
            raise ValueError(f"{version} cannot start")
        while self.has(f"slow start {version}"):
            time.sleep(0.005)

    def has(self, name):
        return self.folder is not None and (self.folder / name).exists()

    async def __aenter__(self):
        if self.journal:
            self.journal.write(f"start {self.version}")

    async def __aexit__(self, *_):
        if self.journal:
            self.journal.write(f"stop {self.version}")

    def who(self, *_):
        return os.getpid(), id(self)

    def tag(self, seen, seconds=0):
        time.sleep(seconds)
        self.calls += 1
        return [*seen, self.version]

    def gated(self, value):
        while self.has("gate"):
            time.sleep(0.002)
        return value, self.version, self.who()

    async def wait(self, value):
        while self.has("gate"):
            await asyncio.sleep(0.002)
        return value, self.version, self.who()

    @aiodag.batch(max_size=4)
    def tag_all(self, many):
        return [[*seen, self.version] for seen in many]

    def count(self, stop):
        for number in range(stop):
            yield number, self.version

    def remember(self, seen, value):
        seen.append(value)
        return list(seen), self.version, self.who()

    def number_of_calls(self):
        return self.calls


@aiodag.actor
class Holder:
    def __init__(self, graph, others=(), journal=None):
        self.graph, self.others, self.journal = graph, others, journal

    async def __aenter__(self):
        assert not isinstance(self.graph, aiodag.Dag) or self.graph.is_open

    async def __aexit__(self, *_):
        if self.journal:
            self.journal.write(f"last word {(await self.graph.execute(0))[0]}")

    async def once(self, value):
        return await self.graph.execute(value)

    async def items(self, value):
        async for item in self.others[0].stream(value):
            yield item

    async def steps(self, count):
        async with self.graph.sequence() as sequence:
            for number in range(count):
                yield (await sequence.execute(number))[0]

    async def leave_running(self, value):
        self.future = self.graph.execute(value)
        await asyncio.Event().wait()

    async def attempt(self, method):
        await getattr(self.graph, method)(*{"scale": ("Model", 2), "update": (None,)}[method])

    def misuse(self, _):
        return self.graph.who()


def one_stage(actor, method="gated"):
    with aiodag.InputNode() as inp:
        return getattr(actor, method).bind(inp)


def with_state(actor):
    with aiodag.InputNode() as inp:
        return actor.remember.bind(aiodag.State(list), inp)


def pipeline(version, folder=None, **options):
    first, last = (Model.options(name=name, **options).bind(version, folder) for name in ("first", "last"))
    with aiodag.InputNode() as inp:
        return last.tag_all.bind(first.tag.bind(inp))


@contextlib.contextmanager
def flag(path):
    path.touch()
    try:
        yield
    finally:
        path.unlink()


@contextlib.asynccontextmanager
async def traffic(dag, callers=6, tolerated=()):
    """Keeps callers on a `pipeline`, and gives the list of the versions that have answered."""
    versions, is_over = [], False

    async def call(caller):
        number = 0
        while not is_over:
            number += 1
            try:
                sent, first, last = await dag.execute([(caller, number)])
            except tolerated:
                await asyncio.sleep(0.001)
                continue
            assert (sent, first) == ((caller, number), last)
            versions.append(first)
            await asyncio.sleep(0.001)

    async with asyncio.TaskGroup() as group:
        for caller in range(callers):
            group.create_task(call(caller))
        try:
            yield versions
        finally:
            is_over = True
