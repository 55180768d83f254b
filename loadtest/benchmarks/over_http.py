"""Measures one server on a small JSON echo through three stages under wrk, and on streams through three stages."""

import asyncio
import json
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.servers import server
from benchmarks.work import CONNECTIONS, SMALL, Figures

_STREAMS = 32
_SECONDS = 3


@dataclass(frozen=True)
class Contender:
    arguments: list[str]
    probe: str
    echo: str
    stream: str | None = None


OURS = ["aiodag_server.cli", "serve", "benchmarks.chains:served"]
# A shared machine drifts, so the closest peers have their turns next to ours.
CONTENDERS = {
    "mosec": Contender(["benchmarks.peers.with_mosec", "1"], "/", "/inference"),
    "aiodag": Contender(OURS, "/readyz", "/graphs/echo", "/graphs/stream"),
    "mosec_batched": Contender(["benchmarks.peers.with_mosec", "32"], "/", "/inference"),
    "litserve": Contender(["benchmarks.peers.with_litserve"], "/health", "/predict"),
    "fastapi": Contender(["benchmarks.peers.with_fastapi"], "/docs", "/echo"),
    "serve": Contender(["benchmarks.peers.with_serve"], "/", "/echo", "/stream"),
}
_SCRIPT = f"""
wrk.method = "POST"
wrk.body = '{json.dumps(SMALL)}'
wrk.headers["Content-Type"] = "application/json"
done = function(summary, latency)
  local e = summary.errors
  local failures = e.connect + e.read + e.write + e.status + e.timeout
  print(latency:percentile(50), latency:percentile(99), summary.requests / summary.duration * 1e6, failures)
end
"""


def run(name: str, python: str) -> Figures:
    contender = CONTENDERS[name]
    with server(contender.arguments, contender.probe, python=python) as (root, _):
        _check(url := root + contender.echo)
        wrk(url, CONNECTIONS, 1)
        (p50, p99, _), rate = wrk(url, 1, _SECONDS), wrk(url, CONNECTIONS, _SECONDS)[2]
        _check(url)
        streamed = {"items": uvloop.run(_items_a_second(root + contender.stream))} if contender.stream else {}
    return {"http_p50": p50, "http_p99": p99, "http_rate": rate, **streamed}


def _check(url: str) -> None:
    request = urllib.request.Request(url, json.dumps(SMALL).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as response:
        if json.load(response) != SMALL:
            raise AssertionError(f"{url} gave a wrong answer")


def wrk(url: str, connections: int, seconds: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "post.lua")
        script.write_text(_SCRIPT)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", str(script), url]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    *figures, failures = map(float, output.splitlines()[-1].split())
    if failures:
        raise AssertionError(f"{failures:.0f} requests to {url} failed")
    return figures


async def _items_a_second(url: str) -> float:
    """Clients read streams of 200 items, one after another. What they got is checked afterwards."""
    count, loop = 200, asyncio.get_running_loop()
    replies: list[bytes] = []

    async def read(until: float) -> None:
        while loop.time() < until:
            async with session.post(url, json={"count": count}) as response:
                replies.append(await response.read())

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await read(loop.time() + 0.3)
        replies.clear()
        started = loop.time()
        await asyncio.gather(*(read(started + _SECONDS) for _ in range(_STREAMS)))
        seconds = loop.time() - started
    for reply in set(replies):
        items = [json.loads(event[6:]) for event in reply.split(b"\n\n") if event.startswith(b"data: ")]
        if items != [SMALL | {"id": number} for number in range(count)]:
            raise AssertionError(f"{url} gave a wrong stream")
    return len(replies) * count / seconds


if __name__ == "__main__":
    print(json.dumps(run(*sys.argv[1:])))
