"""Watches an actor's links to other hosts from a thread, because a cut matters most while a `def` blocks the loop."""

import threading
from collections.abc import Callable

from aiodag.channels import frames
from aiodag.channels.link import Link

_LOOK_SECONDS = 0.5


class Sentry:
    def __init__(self, caller: Link, peers: dict[int, Link], tell: Callable[[list[frames.Frame]], None]) -> None:
        self._caller = caller
        self._peers = peers
        self._tell = tell
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="aiodag sentry", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._stopping.wait(_LOOK_SECONDS):
            if self._caller.is_cut:
                self._caller.shut_down()  # The caller has given this actor up by now.
            elif cut := [number for number, link in self._peers.copy().items() if link.is_cut]:
                self._tell([(frames.SEVERED, 0, 0, number, None) for number in cut])

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
