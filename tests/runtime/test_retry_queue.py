"""When lost requests run again, on the client's table alone."""

import itertools
import sys

import pytest

from aiodag.driver.requests.phases import RequestState
from aiodag.driver.requests.retries import TURN_SECONDS
from aiodag.driver.requests.routing import Router
from aiodag.driver.requests.table import Action, ClientTable


class Counted(RequestState):
    """The profiler sees each look at it, even from a scan that runs in C."""

    def __getattribute__(self, name):
        return object.__getattribute__(self, name)


class OneActor:
    def __init__(self, requests):
        self.now, self.worker, ids = 0.0, 1, itertools.count(1)
        self.table = ClientTable(Router(1, 0, {}, [0]), ids, lambda: self.now, endings=1, retries=5)
        self.table.on_membership([[1]], 0, {}, None)
        for _ in range(requests):
            (request := Counted()).number = next(ids)
            self.table.submit(request)

    def die_and_restart(self):
        self.table.on_membership([[]], 0, {self.worker: "it died"}, None)
        self.worker += 1
        self.table.on_membership([[self.worker]], 0, {}, None)

    def ramp(self, turns):
        """Gives how many requests run in each turn, and how long that lasts."""
        seen = []
        for _ in range(turns):
            seconds = [detail for action, _, detail in self.table.actions if action is Action.SET_TIMER][-1]
            seen.append((len(self.table.attempts), seconds))
            self.now += seconds
            self.table.on_timer()
        return seen


def test_a_second_death_costs_one_long_turn_and_not_one_for_each_request():
    actor = OneActor(64)
    actor.die_and_restart()
    assert actor.ramp(6) == [(count, TURN_SECONDS) for count in (1, 2, 4, 8, 16, 32)]
    actor.die_and_restart()
    ((running, seconds),) = actor.ramp(1)
    assert (running, len(actor.table.attempts)) == (1, 64)
    assert 6 * TURN_SECONDS < seconds < 12 * TURN_SECONDS  # That is longer than the oldest took to be lost.


@pytest.mark.uncompiled
def test_the_work_of_retrying_grows_no_faster_than_the_requests():
    def events_for_each(requests):
        actor, events = OneActor(requests), itertools.count()
        sys.setprofile(lambda *_: next(events))
        try:
            actor.die_and_restart()
            while actor.table.attempts:
                actor.table.on_ending(next(iter(actor.table.attempts.values())))
        finally:
            sys.setprofile(None)
        assert not actor.table.admitted
        return next(events) / requests

    assert events_for_each(2000) < 1.1 * events_for_each(200)
