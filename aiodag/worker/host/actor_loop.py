"""Plain code may run a loop of its own inside an actor's event loop.

A constructor or a `def` runs inside a callback of the actor's loop. It may start tasks there, so that loop must stay
visible to it. It may also call a library's blocking wrapper, and asyncio refuses to start a loop inside another. So
the functions that start one are wrapped, to put the actor's loop aside meanwhile. On other threads they are unchanged.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

_LOOP_STARTERS = (
    (asyncio, "run"),
    (asyncio.runners, "run"),
    (asyncio.Runner, "run"),
    (asyncio.BaseEventLoop, "run_until_complete"),
    (asyncio.BaseEventLoop, "run_forever"),
    (uvloop, "run"),
    (uvloop.Loop, "run_until_complete"),
)


def call_outside_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function finds no running loop, as on a plain thread."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return function(*args, **kwargs)
    finally:
        asyncio._set_running_loop(loop)


class _ActorLoop(uvloop.Loop):
    _side_loop: asyncio.AbstractEventLoop | None = None

    def run_until_complete(self, future: Any) -> Any:
        """A method may call `get_event_loop().run_until_complete(...)`. All such calls share one further loop."""
        if asyncio._get_running_loop() is not self:
            return super().run_until_complete(future)
        self._side_loop = self._side_loop or uvloop.new_event_loop()
        return self._side_loop.run_until_complete(future)

    def close(self) -> None:
        super().close()
        if self._side_loop is not None:
            self._side_loop.close()


def _nestable(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if isinstance(asyncio._get_running_loop(), _ActorLoop):
            return call_outside_loop(start, *args, **kwargs)
        return start(*args, **kwargs)

    return wrapper


@functools.cache
def _allow_nesting() -> None:
    for owner, name in _LOOP_STARTERS:
        setattr(owner, name, _nestable(getattr(owner, name)))


def run_actor_loop(main: Coroutine[Any, Any, None]) -> None:
    _allow_nesting()
    with asyncio.Runner(loop_factory=_ActorLoop) as runner:
        runner.run(main)
