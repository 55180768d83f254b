import subprocess
import sys

import pytest

from tests.support import ROOT

ONE_ECHO = """
import asyncio

from benchmarks.peers.compiled_graphs import chain
from benchmarks.private_ray import private_ray

async def main():
    async with chain([{}], 1, 0) as call:
        print("answered", await call(7))

with private_ray():
    asyncio.run(main())
"""


def test_the_peer_of_the_quick_benchmark_answers():
    pytest.importorskip("ray")
    done = subprocess.run([sys.executable, "-c", ONE_ECHO], cwd=ROOT / "loadtest", capture_output=True, text=True)
    assert "answered 7" in done.stdout, done.stderr
