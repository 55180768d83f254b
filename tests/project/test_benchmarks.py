import os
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
# The agent's input ends when its node does.
STALLED_AGENT = """
import os
import sys

if any(each.endswith("dashboard/agent.py") for each in sys.orig_argv):
    sys.stdin.read()
    os._exit(0)
"""


def test_the_peer_of_the_quick_benchmark_answers_however_late_rays_agent_starts(tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "sitecustomize.py").write_text(STALLED_AGENT)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", ONE_ECHO]
    done = subprocess.run(command, cwd=ROOT / "loadtest", env=environment, capture_output=True, text=True)
    assert "answered 7" in done.stdout, done.stderr
