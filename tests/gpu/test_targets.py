"""`make test-gpu` and `make bench-gpu` are rarely run, so what can be checked of them without a GPU is."""

import subprocess
import sys

from benchmarks import tensors
from benchmarks.rows import ROWS
from tests.support import ROOT

WITHOUT_RAY_OR_FASTAPI = """
import sys

sys.modules.update(dict.fromkeys(["ray", "fastapi", "starlette", "uvicorn", "aiohttp", "prometheus_client"]))
sys.modules.update(dict.fromkeys(["opentelemetry", "typer"]))
import pytest

status = pytest.main(["--collect-only", "-q", "-m", "gpu", "tests/gpu"])
import benchmarks.__main__
sys.exit(status)
"""


def test_they_need_neither_ray_nor_the_web_server():
    done = subprocess.run([sys.executable, "-c", WITHOUT_RAY_OR_FASTAPI], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_the_benchmark_of_transports_gives_a_figure_for_each_of_its_rows(one_gpu, monkeypatch):
    monkeypatch.setattr(tensors, "STEPS", 2)
    figures = await tensors.cuda_ipc(1, turns=1) | await tensors.beside_bare("cuda", 1, turns=1)
    rows = [row for row in ROWS["gpu"] if row.unit == "µs"]
    assert all(figures[key.removeprefix("own.")] > 0 for row in rows for key in (row.ours, *row.baselines.values()))
