"""`python -m benchmarks.overload` measures a server that is offered five times its capacity."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.servers import server
from benchmarks.work import SMALL, Figures


def _load(url: str, *flags: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "aiodag_loadtest", url, f"--body={json.dumps(SMALL)}", f"--json={report}"]
        subprocess.run([*command, "--quiet", *flags], check=True, stdout=subprocess.DEVNULL)
        return json.loads(report.read_text())


def main() -> Figures:
    with server(["aiodag_server.cli", "serve", "benchmarks.chains:slow"], "/readyz") as (root, _):
        url = f"{root}/graphs/slow"
        peak = _load(url, "--concurrency=16", "--warmup=1", "--duration=4")["throughput_per_s"]
        flooded = _load(url, f"--rate={5 * peak}", "--warmup=4", "--duration=20")
    if set(flooded["failures"]) != {"http_429"}:
        raise AssertionError(f"only refusals were expected, not {flooded['failures']}")
    admitted = 256 + 1024
    return {
        "peak": peak,
        "goodput": flooded["throughput_per_s"],
        "longest": flooded["latency_ms"]["max"],
        "queue": admitted / peak * 1e3,
    }


if __name__ == "__main__":
    print(json.dumps(main()))
