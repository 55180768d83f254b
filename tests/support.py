"""Waiting on conditions, and a journal through which actors in any process tell a test what they did."""

import asyncio
import contextlib
import inspect
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
PATIENCE = 60


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (await value if inspect.isawaitable(value := condition()) else value):
            await asyncio.sleep(0.005)


def blocking_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


async def idle(dag):
    await until(lambda: dag.stats().inflight == dag.stats().queued == 0)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Journal:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def write(self, entry):
        with self.path.open("a") as file:
            file.write(f"{entry}\n")

    @property
    def entries(self):
        return self.path.read_text().splitlines()

    async def sees(self, entry):
        await until(lambda: entry in self.entries)

    def block_until(self, entry):
        blocking_until(lambda: entry in self.entries)
