"""What one front end tells the others about its requests."""

import contextlib
from types import SimpleNamespace

import pytest

from aiodag.driver.requests.limits import LAST, SharedLimits


class Alone(contextlib.nullcontext):
    def read(self):
        return []

    def write(self, *counts):
        self.written = counts[:3]


@pytest.mark.parametrize(("waiting", "told"), [(1, (1, 0, LAST)), (2, (1, 1, (0.0, 5.0)))])
def test_a_request_that_is_being_admitted_is_not_also_counted_as_queued(waiting, told):
    shared, queue = SharedLimits(2, others := Alone()), SimpleNamespace(size=waiting)
    table = SimpleNamespace(
        admitted={}, queued=waiting, queue=queue, first_rank=(0.0, 5.0), worst_queued=0.0, is_overfull=False
    )
    shared.tables.append(table)
    assert shared.take(table, table.first_rank)
    assert others.written == told
