"""Keeps the objects that `aiodag.State` stands for."""

import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiodag.worker.engine.activity import Label
from aiodag.worker.engine.scheduler import Scheduler


class States:
    """It holds one graph's states on one worker. An owner is a sequence's number or a request's id."""

    def __init__(self, scheduler: Scheduler, call_timeout: float | None = None) -> None:
        self._scheduler = scheduler
        self._call_timeout = call_timeout
        self._by_owner: dict[int, dict[int, Any]] = {}

    def __len__(self) -> int:
        return len(self._by_owner)

    def get(self, owner: int, slot: int, factory: Callable[[], Any]) -> Any:
        states = self._by_owner.setdefault(owner, {})
        if slot not in states:
            states[slot] = factory()
        return states[slot]

    def drop(self, owner: int) -> None:
        for state in self._by_owner.pop(owner, {}).values():
            if callable(getattr(state, "close", None)):
                with self._closing(state, blocks_loop=True):
                    if inspect.isawaitable(closing := state.close()):
                        self._scheduler.spawn(self._finish_closing(state, closing))

    def drop_all(self) -> None:
        for owner in list(self._by_owner):
            self.drop(owner)

    async def _finish_closing(self, state: object, closing: Awaitable[Any]) -> None:
        with self._closing(state, blocks_loop=False):
            await closing

    @contextlib.contextmanager
    def _closing(self, state: object, blocks_loop: bool) -> Iterator[None]:
        name = type(state).__name__
        try:
            with self._scheduler.tracker.running(Label(f"{name}.close", self._call_timeout, blocks_loop)):
                yield
        except Exception:  # Its request's calls have all ended, so there is nobody to raise this to.
            logging.getLogger("aiodag").exception("close() failed on a state of type %s", name)
