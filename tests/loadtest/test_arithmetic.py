"""Schedules, metrics and the sweep's search, which need no clock."""

import dataclasses
import itertools
import math
import pickle
import statistics

import pytest

from aiodag_loadtest.arrivals import due_times
from aiodag_loadtest.metrics import Metrics
from aiodag_loadtest.plan import Load
from aiodag_loadtest.sweep import sweep
from aiodag_loadtest.timeline import Timeline


def schedule(**changes):
    load = dataclasses.replace(Load(10, None, "constant", (1,), 1, 0, 30, 0, 0.1, 1, 0), **changes)
    return sorted(due for process in range(load.processes) for due in due_times(load, process))


def test_processes_interleave_into_one_even_schedule():
    assert schedule(processes=3, warmup=0.2) == pytest.approx([step / 10 for step in range(-2, 10)])


def test_a_shape_scales_each_part():
    times = schedule(shape=(1, 0, 5, 0.5), duration=8)
    assert [sum(start <= due < start + 2 for due in times) for start in (0, 2, 4, 6)] == [20, 0, 100, 10]


def test_poisson_gaps_are_exponential_and_follow_the_seed():
    settings = {"arrivals": "poisson", "rate": 1000, "duration": 10, "processes": 3}
    gaps = [later - earlier for earlier, later in itertools.pairwise(schedule(**settings))]
    assert statistics.mean(gaps) == pytest.approx(0.001, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.001, rel=0.05)
    assert schedule(**settings) == schedule(**settings) != schedule(**settings, seed=1)


def test_histograms_cross_processes_and_merge_to_three_figures():
    total = Metrics()
    for milliseconds in (range(1, 901), range(901, 1001), []):
        part = Metrics()
        for each in milliseconds:
            part.durations["latency"].record(each / 1000)
        total.add(pickle.loads(pickle.dumps(part)))
    assert total.durations["latency"].percentiles([50, 99, 100]) == pytest.approx([500, 990, 1000], rel=0.001)
    assert total.durations["latency"].mean() == 500.5


@pytest.mark.parametrize(("end", "last_rate"), [(1.01, 62.745), (1.125, 51.2), (1.4, 35.556)])
def test_the_last_partial_interval_joins_the_one_before_and_makes_no_spike(end, last_rate):
    timeline = Timeline(duration=1)
    timeline.add(-1, Metrics(), 0)
    timeline.add(0, Metrics(sent=32, succeeded=16), 0.499)
    timeline.add(1, Metrics(sent=16, succeeded=16), 1.002)
    timeline.add(2, Metrics(succeeded=16), end)
    points = [(each["t_s"], each["succeeded_per_s"], each["in_flight"]) for each in timeline.finish(end)]
    assert points == [(0.5, 32, 16), (end, last_rate, 0)]


def search(capacity, start, ceiling=math.inf):
    def run_at(rate):
        blank = dict.fromkeys(("throughput_per_s", "goodput_per_s", "latency_ms", "ttft_ms", "failures", "generator"))
        judged = {"interrupted": False, "objectives": {"met": rate <= capacity}}
        return blank | judged | {"load": {"rate": rate, "duration": 10}}

    return sweep(run_at, start, 16, ceiling)["sweep"]


@pytest.mark.parametrize(("capacity", "start"), [(3300, 10), (7, 1000), (100, 100), (0.7, 1)])
def test_a_sweep_ends_within_five_percent(capacity, start):
    found = search(capacity, start)
    assert found["best_rate"] <= capacity < found["lowest_missed_rate"] <= found["best_rate"] * 1.05


def test_a_sweep_that_finds_no_limit_or_no_rate():
    capped = search(math.inf, 10, ceiling=50)
    assert [step["rate"] for step in capped["steps"]] == [10, 20, 40, 50]
    assert (capped["best_rate"], capped["lowest_missed_rate"]) == (50, None)
    assert search(0, 10)["best_rate"] is None
