"""The objects that `aiodag.State` stands for."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

logger = logging.getLogger("aiodag")


class States:
    """One graph's states on one actor. An owner is a sequence's number or a request's: they never collide."""

    def __init__(self, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        self._spawn = spawn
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
            try:
                closing = state.close() if callable(getattr(state, "close", None)) else None
            except Exception:
                _log_failure(state)
            else:
                if inspect.isawaitable(closing):
                    self._spawn(_finish_closing(state, closing))

    def drop_all(self) -> None:
        for owner in list(self._by_owner):
            self.drop(owner)


async def _finish_closing(state: object, closing: Awaitable[Any]) -> None:
    try:
        await closing
    except Exception:
        _log_failure(state)


def _log_failure(state: object) -> None:
    # Its request has been answered already, so there is nobody to raise this to.
    logger.exception("close() failed on a state of type %s", type(state).__name__)
