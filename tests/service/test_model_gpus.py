"""Where `--model` puts its actors."""

import itertools
import random
import re
import subprocess
import sys

import pytest
import torch

import aiodag
from aiodag.launchers.gpus import share_out
from aiodag_server.models.catalog import load_models
from aiodag_server.models.spreading import Demand, shares_in_any_order, shares_in_order
from tests.service.tiny import tiny_model
from tests.support import ROOT

A_CLUSTER_WITH_GPUS = """
import sys

from benchmarks.private_ray import private_ray

with private_ray(num_gpus=2) as environment:
    print("\\njoin with", *(f"{name}={value}" for name, value in environment.items()), flush=True)
    sys.stdin.read()
"""


def demands_of(models):
    """A model of several actors is a language model."""
    return [Demand(size, len(model) > 1) for model in models for size in model]


def launched(spread, models, gpus):
    """The sizes on each GPU that is used, once the models' graphs have opened in this order."""
    demands, placed = demands_of(models), {}
    shares = spread(demands, gpus)
    for start, stop in itertools.pairwise(itertools.accumulate(map(len, models), initial=0)):
        wanted = {at: shares[at].num_gpus for at in range(start, stop)}
        placed |= share_out(list(map(str, range(gpus))), placed, wanted, dict.fromkeys(wanted, "an actor"))
    on_each = [[at for at in placed if gpu in placed[at]] for gpu in set().union(*placed.values())]
    assert all(sum(shares[at].cache for at in each if demands[at].has_cache) < 1.001 for each in on_each)
    return sorted(sorted(demands[at].size for at in each) for each in on_each)


@pytest.mark.parametrize("spread", [shares_in_order, shares_in_any_order])
@pytest.mark.parametrize(
    ("models", "gpus", "expected"),
    [
        ([[100] * 4, [1]], 1, [[1, 100, 100, 100, 100]]),
        ([[100] * 4, [1]], 2, [[1, 100, 100], [100, 100]]),
        ([[100] * 4, [1]], 4, [[1, 100], [100], [100], [100]]),
        ([[100] * 4, [1]], 8, [[1], [100], [100], [100], [100]]),
        ([[100] * 3, [60], [70]], 4, [[60, 70], [100], [100], [100]]),
        ([[100] * 16, [1]], 8, [[1, 100, 100], *[[100, 100]] * 7]),
        ([[10] * 8, [6]], 4, [[6, 10, 10], *[[10, 10]] * 3]),
    ],
)
def test_stages_are_spread_by_size_in_whichever_order_the_models_are_named(spread, models, gpus, expected):
    assert launched(spread, models, gpus) == launched(spread, models[::-1], gpus) == expected


@pytest.mark.parametrize(
    ("models", "gpus", "expected"),
    [
        ([[32, 32], [14, 14]], 2, [[14, 32], [14, 32]]),
        ([[135, 135], [90], [90]], 2, [[90, 135], [90, 135]]),
        ([[100] * 4, [30], [30]], 4, [[30, 100], [30, 100], [100], [100]]),
    ],
)
def test_local_models_that_are_named_from_the_largest_are_balanced(models, gpus, expected):
    assert launched(shares_in_order, models, gpus) == expected


def test_a_small_language_model_beside_a_large_one_gets_half_the_cache():
    assert [each.cache for each in shares_in_order(demands_of([[100, 100], [1, 1]]), 2)] == [0.5] * 4


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_any_models_fit_in_any_order_and_local_ones_are_spread_as_well_as_by_hand(gpus):
    for seed in range(100):
        chance = random.Random(seed)
        counts = [chance.choice([1, 1, 2, 4, 7]) for _ in range(chance.randint(1, 4))]
        models = [[chance.choice([1, 10, 30, 100, 1000])] * count for count in counts]
        for spread in (shares_in_order, shares_in_any_order):
            assert sum(map(len, launched(spread, models, gpus))) == sum(counts)
        largest_first, by_hand = sorted(models, reverse=True), [0] * gpus
        for size in itertools.chain(*largest_first):
            by_hand[by_hand.index(min(by_hand))] += size
        assert max(map(sum, launched(shares_in_order, largest_first, gpus))) <= 1.05 * max(by_hand), seed


def test_a_front_end_without_a_gpu_serves_on_those_of_its_ray_cluster(tmp_path, monkeypatch):
    def demands(launcher):
        flow = load_models([str(tmp_path)], 2, "auto", None, launcher)[0]["generate"]
        return re.findall(r"Stage.*?num_gpus=(\d+)", str(aiodag.plan(flow)))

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
