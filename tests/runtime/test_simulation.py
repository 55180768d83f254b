"""The request tables, under thousands of schedules, with no process, socket or loop."""

import os
import sys
import types
from unittest import mock

import pytest

from aiodag.driver.requests import table as client_table
from aiodag.worker.engine import table as worker_table
from tests.runtime.simulation.world import World
from tests.support import ROOT

SCHEDULES = int(os.environ.get("AIODAG_TEST_SCHEDULES", 2500))
FEATURES = {
    *("a success", "a retry", "a held call", "a full window"),
    *("a new replica", "a draining replica", "no replica"),
    *("a request that gave up its place", "a request that was refused for a more urgent one"),
    *("a moved request", "a moved sequence", "an update undone while requests waited"),
    *("ValueError", "ActorDiedError", "CollectiveError", "ClosedError", "OverloadedError"),
    *(f"a cancellation while {phase}" for phase in ("BLOCKED", "QUEUED", "PENDING", "RUNNING", "LOST", "BROKEN")),
}


def simulate(client, worker):
    seen = set()
    for seed in range(SCHEDULES):
        try:
            seen |= (world := World(seed, client, worker)).run()
        except BaseException as error:
            error.add_note(f"seed {seed}\n{world.plan}")
            raise
    return seen


@pytest.mark.timeout(600 + SCHEDULES // 10)
def test_every_schedule_keeps_the_invariants_gives_the_right_answers_and_leaves_nothing():
    assert simulate(client_table, worker_table) >= FEATURES


def with_bug(module, right, wrong):
    """Gives a copy of the module with one edit, whose own `check_invariants` is blind. The simulation must notice."""
    source = (ROOT / f"{module.__name__.replace('.', '/')}.py").read_text()
    assert source.count(right) == 1
    copy = types.ModuleType(f"{module.__name__}_with_a_bug")
    with mock.patch.dict(sys.modules, {copy.__name__: copy}):
        exec(source.replace(right, wrong), vars(copy))
    getattr(copy, "ClientTable" if module is client_table else "WorkerTable").check_invariants = lambda _: None
    return copy


BUGS = {
    "a retry does not wait for the survivors": (
        client_table,
        "self._drop_holders(request, ())",
        "self._drop_holders(request, request.holders if request.phase is LOST else ())",
        "beside the retry|twice at once|while one of its calls ran",
    ),
    "a stream that has delivered an item is retried": (
        client_table,
        "request.retries = 0",
        "pass",
        "after the user had seen",
    ),
    "a cancelled request waits for a dead worker": (
        client_table,
        "self._drop_holders(request, deaths)",
        "pass",
        "a request hangs",
    ),
    "a replica is stopped while it has a sequence's states": (
        client_table,
        "return is_pinned or ",
        "return ",
        "states are lost|a request hangs",
    ),
    "a sequence that has started is moved": (
        client_table,
        "(sequence is None or sequence.workers is None)",
        "True",
        "two versions|a request hangs|never ends|never came to rest",
    ),
    "each version has the whole of max_inflight": (
        client_table,
        "not self.shared.take(self, self.first_rank)",
        "len(self.admitted) >= self._max_inflight",
        "max_inflight",
    ),
    "a worker forgets a request before its neighbours have cancelled it": (
        worker_table,
        "for place in (CLIENT, *neighbours) if",
        "for place in (CLIENT,) if",
        "never came to rest|still holds|after its release|beside the retry",
    ),
    "a worker releases a request whose call still runs": (
        worker_table,
        "not (request.unheard or request.running)",
        "not request.unheard",
        "while one of its calls ran|twice at once",
    ),
    "a dead receiver keeps its credit": (
        worker_table,
        "self.drop_accounts(lambda account: account[1] == peer)",
        "pass",
        "still holds",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_finds_a_planted_bug(bug):
    module, right, wrong, symptom = BUGS[bug]
    tables = [with_bug(each, right, wrong) if each is module else each for each in (client_table, worker_table)]
    with pytest.raises(AssertionError, match=symptom):
        simulate(*tables)
