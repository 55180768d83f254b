"""One contender's turn at the in-process work: `python -m benchmarks.in_process NAME` prints its figures."""

import asyncio
import json
import statistics
import sys
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import uvloop

from benchmarks.chains import CHAINS, SMALL

WARM_UP_SECONDS = 0.5
SECONDS = 2.0


async def measure(send: Callable[[], Awaitable[Any]], callers: int = 1) -> tuple[float, float]:
    """The median latency in microseconds, and requests a second."""

    async def caller(until: float) -> None:
        while (sent := perf_counter()) < until:
            await send()
            latencies.append(perf_counter() - sent)

    for seconds in (WARM_UP_SECONDS, SECONDS):
        latencies: list[float] = []
        started = perf_counter()
        await asyncio.gather(*(caller(started + seconds) for _ in range(callers)))
    return statistics.median(latencies) * 1e6, len(latencies) / (perf_counter() - started)


async def run(contender: str, stages: int, callers: int, value: Any) -> tuple[float, float]:
    async with CHAINS[contender](stages, callers, getattr(value, "nbytes", 0)) as call:

        async def check() -> None:
            result = await call(value)
            if not (result == value if isinstance(value, dict) else result.equal(value)):
                raise AssertionError(f"{contender} gave a wrong answer")

        await check()
        figures = await measure(lambda: call(value), callers)
        await check()
    return figures


async def main(contender: str) -> dict[str, float]:
    import torch

    torch.set_num_threads(1)
    return {
        "small_1": (await run(contender, 1, 1, SMALL))[0],
        "small_3": (await run(contender, 3, 1, SMALL))[0],
        "throughput": (await run(contender, 3, 32, SMALL))[1],
        "tensor_16kb": (await run(contender, 3, 1, torch.randn(4096)))[0],
        "tensor_4mb": (await run(contender, 3, 1, torch.randn(1 << 20)))[0],
    }


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main(sys.argv[1]))))
