"""The clusters in docker/ rely on Ray's token, which a Ray that is too old ignores without a word."""

import os
import subprocess
import sys

from tests.support import ROOT

PROGRAM = """
import asyncio, os, subprocess, sys

import aiodag
from benchmarks.private_ray import private_ray
from tests.kit import Kit

async def main():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().add.bind(inp)
    async with aiodag.compile(graph, launcher="ray") as dag:
        print("answered", await dag.execute(1))

with private_ray() as cluster:
    asyncio.run(main())
    stranger = os.environ | cluster | {"RAY_AUTH_TOKEN": "wrong"}
    subprocess.run([sys.executable, "-c", "import ray; ray.init(); print('let in')"], env=stranger)
"""


def test_graphs_run_on_a_cluster_that_refuses_a_wrong_token():
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "loadtest")])
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "right", "PYTHONPATH": path}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | token, capture_output=True, text=True)
    assert "answered 2" in done.stdout, done.stderr
    assert "let in" not in done.stdout
    assert "authentication" in done.stderr.lower()
