"""Where `--model` puts its actors."""

import itertools
import random
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch

import aiodag
from aiodag.launchers.gpus import share_out
from aiodag_server.models.catalog import load_models
from aiodag_server.models.spreading import gpu_shares
from tests.service.tiny import tiny_model
from tests.support import ROOT

A_CLUSTER_WITH_GPUS = """
import sys

from benchmarks.private_ray import private_ray

with private_ray(num_gpus=2) as environment:
    print("\\njoin with", *(f"{name}={value}" for name, value in environment.items()), flush=True)
    sys.stdin.read()
"""


def launched(models, gpus):
    """The sizes on each GPU that is used, once the models' graphs have opened in this order."""
    sizes = [size for model in models for size in model]
    shares, placed = gpu_shares(sizes, gpus), {}
    for start, stop in itertools.pairwise(itertools.accumulate(map(len, models), initial=0)):
        wanted = {at: shares[at] for at in range(start, stop)}
        placed |= share_out(list(map(str, range(gpus))), placed, wanted, dict.fromkeys(wanted, "an actor"))
    on_each = {}
    for at, (gpu,) in placed.items():
        on_each.setdefault(gpu, []).append(sizes[at])
    return sorted(sorted(each) for each in on_each.values())


@pytest.mark.parametrize(
    ("models", "gpus", "expected"),
    [
        ([[100] * 4, [1]], 1, [[1, 100, 100, 100, 100]]),
        ([[100] * 4, [1]], 2, [[1, 100, 100], [100, 100]]),
        ([[100] * 4, [1]], 4, [[1, 100], [100], [100], [100]]),
        ([[100] * 4, [1]], 8, [[1], [100], [100], [100], [100]]),
        ([[100] * 4, [1], [2]], 4, [[1, 2, 100], [100], [100], [100]]),
        ([[100] * 3, [60], [70]], 4, [[60, 70], [100], [100], [100]]),
        ([[100] * 16, [1]], 8, [[1, 100, 100], *[[100, 100]] * 7]),
    ],
)
def test_stages_are_spread_by_size_in_whichever_order_the_models_start(models, gpus, expected):
    assert all(launched(order, gpus) == expected for order in itertools.permutations(models))


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_any_models_fit_and_no_gpu_has_more_of_the_largest_stages_than_it_must(gpus):
    for seed in range(100):
        chance = random.Random(seed)
        models = [
            [chance.choice([1, 10, 100, 1000])] * chance.choice([1, 1, 2, 4, 7]) for _ in range(chance.randint(1, 4))
        ]
        sizes = Counter(size for model in models for size in model)
        most = -(-sizes.total() // gpus)
        assert all(each.count(max(sizes)) <= most for each in launched(models, gpus)), seed


def test_a_front_end_without_a_gpu_serves_on_those_of_its_ray_cluster(tmp_path, monkeypatch):
    def demands(launcher):
        flow = load_models([str(tmp_path)], 2, "auto", None, launcher)[0]["generate"]
        return re.findall(r"num_gpus=(\d+)", str(aiodag.plan(flow)))

    pytest.importorskip("ray")
    tiny_model(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delitem(sys.modules, "ray")  # Other tests may have connected this process to a cluster of theirs.
    command = [sys.executable, "-c", A_CLUSTER_WITH_GPUS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT / "loadtest", **pipes) as cluster:
        for setting in next(line for line in cluster.stdout if line.startswith("join with")).split()[2:]:
            monkeypatch.setenv(*setting.split("=", 1))
        try:
            assert (demands("auto"), demands("local")) == (["1", "1"], ["0", "0"])
        finally:
            cluster.communicate()
