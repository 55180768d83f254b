"""Every contender is given this work, and is timed in this way. The peers' environment imports this too."""

import asyncio
import contextlib
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

Figures = dict[str, float]
Call = Callable[[Any], Awaitable[Any]]

SMALL = {"id": 1, "text": "hello"}
CONNECTIONS = 64
SECONDS = 2.0
_BUSY = "import signal\nsignal.alarm(60)\nwhile True: pass"


@dataclass(frozen=True)
class Timing:
    p50: float
    p99: float
    """Both percentiles are in microseconds."""
    rate: float
    cpu: float
    """Microseconds for each request, of this process and all that descend from it."""


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """It reads the scheduler's own counters, which are finer than clock ticks."""
    total = 0
    for file in [file for each in processes for file in Path(f"/proc/{each.pid}/task").glob("*/schedstat")]:
        with contextlib.suppress(OSError):
            total += int(file.read_text().split()[0])
    return total / 1e9


async def idle_percent() -> float:
    await asyncio.sleep(1)
    before = cpu_seconds(processes := family())
    await asyncio.sleep(SECONDS)
    return (cpu_seconds(processes) - before) / SECONDS * 100


async def measure(send: Callable[[], Awaitable[Any]], callers: int = 1, seconds: float = SECONDS) -> Timing:
    """A quarter of the time warms up first."""

    async def caller(until: float) -> None:
        while (sent := perf_counter()) < until:
            await send()
            latencies.append(perf_counter() - sent)

    for length in (seconds / 4, seconds):
        latencies: list[float] = []
        before, started = cpu_seconds(processes := family()), perf_counter()
        await asyncio.gather(*(caller(started + length) for _ in range(callers)))
    rate = len(latencies) / (perf_counter() - started)
    cpu = (cpu_seconds(processes) - before) / len(latencies)
    p99 = sorted(latencies)[len(latencies) * 99 // 100]
    return Timing(statistics.median(latencies) * 1e6, p99 * 1e6, rate, cpu * 1e6)


async def median_at_100_a_second(send: Callable[[], Awaitable[Any]]) -> float:
    """The processes have time to fall asleep between requests."""
    latencies, started = [], perf_counter()
    for number in range(int(100 * SECONDS)):
        await asyncio.sleep(started + number / 100 - perf_counter())
        sent = perf_counter()
        await send()
        latencies.append(perf_counter() - sent)
    return statistics.median(latencies) * 1e6


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """Each core that this process may use gets a process that only computes."""
    with contextlib.ExitStack() as stack:
        for _ in range(len(psutil.Process().cpu_affinity() or ())):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", _BUSY]))
            stack.callback(process.kill)
        yield


async def measure_echo(call: Call, value: Any, callers: int = 1) -> Timing:
    """Answers are checked before and after, so that comparing them is not timed."""

    async def check() -> None:
        for result in await asyncio.gather(*(call(value) for _ in range(callers))):
            if not (result.equal(value) if hasattr(value, "equal") else result == value):
                raise AssertionError("an echo gave a wrong answer")

    await check()
    timing = await measure(lambda: call(value), callers)
    await check()
    return timing
