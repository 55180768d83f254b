"""One contender's turn under wrk: a small JSON echo through three stages."""

import json
import subprocess
import tempfile
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from benchmarks.chains import SMALL
from benchmarks.servers import server

CONNECTIONS = 64

_SERVERS = {
    "aiodag": ["aiodag_server.cli", "serve", "benchmarks.chains:echo"],
    "ray": ["uvicorn", "benchmarks.ray_app:app", "--no-access-log", "--no-proxy-headers", "--no-server-header"],
}
_PROBES = {"aiodag": "/readyz", "ray": "/docs"}
_SCRIPT = f"""
wrk.method = "POST"
wrk.body = '{json.dumps(SMALL)}'
wrk.headers["Content-Type"] = "application/json"
done = function(summary, latency)
  local e = summary.errors
  local failures = e.connect + e.read + e.write + e.status + e.timeout
  print(latency:percentile(50), summary.requests / summary.duration * 1e6, failures)
end
"""


def run(contender: str, environment: Mapping[str, str]) -> dict[str, float]:
    with server(_SERVERS[contender], _PROBES[contender], environment) as (root, _):
        _check(url := f"{root}/graphs/echo")
        _wrk(url, CONNECTIONS, 1)
        figures = {"http_p50": _wrk(url, 1, 3)[0], "http_throughput": _wrk(url, CONNECTIONS, 3)[1]}
        _check(url)
    return figures


def _check(url: str) -> None:
    with urllib.request.urlopen(url, json.dumps(SMALL).encode(), timeout=30) as response:
        if json.load(response) != SMALL:
            raise AssertionError(f"{url} gave a wrong answer")


def _wrk(url: str, connections: int, seconds: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "post.lua")
        script.write_text(_SCRIPT)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", str(script), url]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    p50, rate, failures = map(float, output.splitlines()[-1].split())
    if failures:
        raise AssertionError(f"{failures:.0f} requests to {url} failed")
    return p50, rate
