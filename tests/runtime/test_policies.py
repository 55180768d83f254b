"""The rules for windows, outliers and autoscaling, with no process or clock."""

import itertools
import random
from collections import Counter

import pytest

import aiodag
from aiodag.controller.autoscaling import SAMPLE_SECONDS, Autoscaler
from aiodag.driver.requests.routing import Router
from aiodag.driver.requests.windows import Windows


def test_a_window_grows_while_its_worker_has_no_queue_and_shrinks_by_what_waits():
    windows, sizes = Windows([4]), []
    for load, backlog in [(4, 0), (8, 1), (16, 10), (8, 2), (8, 50), (4, 0), (0, 0)]:
        windows.end_rest()
        windows.ask(7, load)
        windows.on_answer(0, 7, load, backlog)
        sizes.append(windows.size(0, 7))
    assert sizes == [8, 16, 8, 8, 4, 8, 4]


def shares(failure_rates, requests=4000):
    """Gives each replica's share of the requests. One that fails is never busy."""
    rng, router, counts = random.Random(0), Router(1, 0, {}, [0]), Counter()
    router.replicated = [0]
    router.set_workers([list(failure_rates)], 1)
    for _ in range(requests):
        counts[worker := router.choose(0, True).peers[0]] += 1
        router.on_failure(worker) if rng.random() < failure_rates[worker] else router.on_success([worker])
    return [counts[each] / requests for each in failure_rates]


@pytest.mark.parametrize("bad_input", [0, 0.1, 0.3, 0.6, 1])
def test_bad_input_singles_out_no_replica(bad_input):
    assert min(shares({1: bad_input, 2: bad_input})) > 0.45


@pytest.mark.parametrize(
    ("rates", "most"),
    [
        ({1: 1, 2: 0}, 0.02),
        ({1: 1, 2: 0.1}, 0.03),
        ({1: 0.5, 2: 0}, 0.3),
        ({1: 1, 2: 0.3}, 0.03),
        ({1: 1, 2: 0.7}, 0.04),
    ],
)
def test_a_replica_that_fails_far_more_gets_less(rates, most):
    assert shares(rates)[0] < most


def counts_under(load, seconds, count=1, **options):
    """`load` is given the time and the count. It gives the count at each sample."""
    autoscaler, counts = Autoscaler(aiodag.Autoscale(**{"max": 20, "down_after": 2} | options)), []
    for step in range(int(seconds / SAMPLE_SECONDS)):
        counts.append(count := autoscaler.decide(step * SAMPLE_SECONDS, count, load(step * SAMPLE_SECONDS, count)))
    return counts


def changes(counts):
    return [each for each, _ in itertools.groupby(counts)]


def test_a_lasting_rise_is_met_at_once_a_blip_is_not_and_a_fall_waits():
    counts = counts_under(lambda now, _: 50 if 1 <= now < 1.3 else 20 if 3 <= now < 6 else 2, 12)
    assert changes(counts)[:2] == [1, 10] and counts.index(10) * SAMPLE_SECONDS < 3.7
    assert counts[int(7.9 / SAMPLE_SECONDS)] == 10 and counts[-1] == 1


def test_a_fall_that_was_undone_delays_the_next_unless_the_load_is_far_lower():
    loads = [(3, 12), (7, 4), (9, 12), (20, 4), (30, 1)]
    counts = counts_under(lambda now, _: next(load for until, load in loads if now < until), 30)
    assert changes(counts) == [1, 6, 2, 6, 1] and counts[int(20 / SAMPLE_SECONDS)] == 6


def test_steady_random_arrivals_do_not_make_the_count_flap():
    """Each replica serves one request at a time, and two and a half are needed."""
    rng, state = random.Random(0), {"requests": 0}

    def load(_, count):
        for _ in range(200):
            state["requests"] += (rng.random() < 0.125) - (rng.random() < 0.05 * min(count, state["requests"]))
        return state["requests"]

    assert len(changes(counts_under(load, 300)[100:])) <= 1 + 2 * 300 / 60
