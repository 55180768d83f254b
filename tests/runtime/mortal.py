"""An actor that dies on request. It is apart from its tests, so that no restart has to import pytest and numpy."""

import os
import signal
import time

import aiodag
from tests.kit import Kit


@aiodag.actor
class Mortal(Kit):
    def die_at_first(self, journal, deaths, value):
        journal.write("try")
        if journal.entries.count("try") <= deaths:
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    def spoil(self, array):
        array += 1
        return array

    def work(self, value, seconds_to_die=0):
        if value == "poison":
            time.sleep(seconds_to_die)
            os._exit(1)
        return value

    def items(self, journal, dies_after):
        yield from range(dies_after)
        journal.block_until("go")
        self.die_at_first(journal, 1, None)
        yield from range(dies_after, 3)
