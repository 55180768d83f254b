"""An actor of several processes. Rank 0 alone schedules and cancels, and tells the others each call as it starts it.

A call counts only if it ends the same way on every rank. If some raise and others do not, or not at the same
place, their process group is in an unknown state. The rank that notices says so, and the caller restarts all.
"""

from __future__ import annotations

import functools
import itertools
import logging
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from aiodag.channels import frames
from aiodag.channels.failures import summarize, unsendable
from aiodag.channels.hub import Hub
from aiodag.channels.link import Link
from aiodag.channels.values import Payload, unpack
from aiodag.graph.nodes import is_container, rebuild, take_apart
from aiodag.worker.states import States

logger = logging.getLogger("aiodag")

_AGREE_SECONDS = 3.0
"""How long a rank that has raised waits for the others to raise too."""
_DEATH_SECONDS = 1.0
"""If a link is lost because its rank died, the caller has noticed by then, and knows the cause."""


def _place(error: BaseException) -> str:
    """The lines of the user's code that it came through."""
    frames_and_lines = traceback.walk_tb(error.__traceback__)
    return repr([(each.f_code.co_name, line) for each, line in frames_and_lines if each.f_code.co_filename != __file__])


class Host:
    """The object whose methods a graph calls."""

    def __init__(self, instance: object) -> None:
        self.instance = instance

    def method(self, name: str) -> Callable[..., Any]:
        return getattr(self.instance, name)  # type: ignore[no-any-return]

    def make_state(self, factory: Callable[[], Any]) -> Any:
        return factory()

    def close(self) -> None:
        """Nothing to free with one process."""


@dataclass
class _RankState:
    """Stands for a state, of which every rank has its own."""

    number: int
    leader: Leader | None

    def close(self) -> None:
        assert self.leader is not None
        self.leader.drop_state(self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return _RankState, (self.number, None)


class _Rank(Host):
    def __init__(self, instance: object, caller: Link, states: States, poll_window: float) -> None:
        super().__init__(instance)
        self._caller = caller
        self._states = states
        self._hub = Hub(self, poll_window)

    def _run(self, name: str | None, args: Any, kwargs: Any, with_states: bool) -> Any:
        """A call with no name makes a state."""
        if name is None:
            number, factory = args
            self._states.get(number, 0, factory)
            return None
        if with_states:
            args, kwargs = self._own_states((args, kwargs))
        return getattr(self.instance, name)(*args, **kwargs)

    def _own_states(self, value: Any) -> Any:
        if isinstance(value, _RankState):
            return self._states.get(value.number, 0, dict)
        if not is_container(value):
            return value
        keys, items = take_apart(value)
        return rebuild(type(value), keys, [self._own_states(item) for item in items])

    def _diverge(self, rank: int, name: str | None, summary: str) -> NoReturn:
        cause = f"rank {rank} raised {summary} in {name or 'a State factory'}, while other ranks did not do the same"
        self._caller.send(frames.FATAL, payload=cause)
        self._await_the_end()

    def _await_the_end(self) -> NoReturn:
        """The caller is about to kill every rank. Until then, nothing that this one computes can be trusted."""
        self._caller.flush()
        while True:
            threading.Event().wait()

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        raise NotImplementedError

    def on_lost(self, link: Link, error: Exception | None) -> None:
        """The caller hears of it too."""

    def work(self) -> bool:
        return False

    def needs_loop(self) -> bool:
        return True

    def close(self) -> None:
        self._states.drop_all()
        self._hub.close()


class Leader(_Rank):
    def __init__(self, instance: object, caller: Link, states: States, sockets: Sequence[socket.socket]) -> None:
        super().__init__(instance, caller, states, poll_window=0)
        self._followers = [self._hub.connect(sock) for sock in sockets]
        self._outcomes: dict[Link, dict[str, str] | None] = {}
        self._state_numbers = itertools.count()

    def method(self, name: str) -> Callable[..., Any]:
        return functools.wraps(super().method(name))(lambda *args, **kwargs: self._call(name, args, kwargs))

    def make_state(self, factory: Callable[[], Any]) -> _RankState:
        number = next(self._state_numbers)
        self._call(None, (number, factory), {})
        return _RankState(number, self)

    def drop_state(self, number: int) -> None:
        self._tell(frames.DROP, number)
        self._states.drop(number)

    def _tell(self, kind: int, number: int = 0) -> None:
        for follower in self._followers:
            follower.send(kind, edge=number)
        self._hub.flush()

    def _call(self, name: str | None, args: Any, kwargs: Any) -> Any:
        call = (name, args, kwargs, bool(self._states))
        try:
            packed = self._hub.packer.pack(call)
        except Exception as error:
            raise unsendable(
                f"the arguments that the ranks of {name} share", [*args, *kwargs.values()], error
            ) from error
        try:
            for follower in self._followers:
                follower.send_value(frames.VALUE, 0, 0, 0, packed)
        except OSError as error:  # Some ranks may have the call already.
            self._diverge(0, name, summarize(error))
        self._hub.flush()
        try:
            result = self._run(*call)
        except BaseException as error:
            failures = self._hear_from_all(time.monotonic() + _AGREE_SECONDS)
            if not all(failure and failure["place"] == _place(error) for failure in failures):
                logger.exception("rank 0 raised alone")
                self._diverge(0, name, summarize(error))
            self._tell(frames.FAILED)
            raise
        for rank, failure in enumerate(self._hear_from_all(None), 1):
            if failure:
                self._diverge(rank, name, failure["summary"])
        return result

    def _hear_from_all(self, deadline: float | None) -> list[dict[str, str] | None]:
        """What each follower raised. None if it did not, or has not by the deadline."""
        while len(self._outcomes) < len(self._followers):
            if any(follower.closed or follower.is_cut for follower in self._followers):
                time.sleep(_DEATH_SECONDS)
                self._caller.send(frames.FATAL, payload="rank 0 lost its link to another rank")
                self._await_the_end()
            if deadline is not None and time.monotonic() > deadline:
                break
            self._hub.wait(1.0 if deadline is None else deadline - time.monotonic())
        return [self._outcomes.pop(follower, None) for follower in self._followers]

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        self._outcomes[link] = payload


class Follower(_Rank):
    def __init__(
        self,
        instance: object,
        caller: Link,
        states: States,
        sock: socket.socket,
        rank: int,
        poll_window: float,
        after_error: Callable[[], None],
    ) -> None:
        super().__init__(instance, caller, states, poll_window)
        self._after_error = after_error
        self._rank = rank
        self._leader = self._hub.connect(sock)
        self._orders: deque[tuple[int, int, Payload]] = deque()

    def on_frame(self, link: Link, kind: int, graph: int, request: int, edge: int, payload: Any) -> None:
        self._orders.append((kind, edge, payload))

    def work(self) -> bool:
        while self._orders:
            kind, number, payload = self._orders.popleft()
            if kind == frames.DROP:
                self._states.drop(number)
            else:
                self._follow(payload)
        return False

    def _follow(self, payload: Payload) -> None:
        name: str | None = "unpickling its arguments"
        try:
            name, *rest = unpack(payload)
            self._run(name, *rest)
        except BaseException as error:
            self._leader.send(frames.DONE, payload={"summary": summarize(error), "place": _place(error)})
            deadline = time.monotonic() + _AGREE_SECONDS
            while not self._orders and time.monotonic() < deadline:
                self._hub.wait(deadline - time.monotonic())
            if not self._orders:
                logger.exception("rank %d raised alone", self._rank)
                self._diverge(self._rank, name, summarize(error))
            self._orders.popleft()  # FAILED: every rank has raised.
            self._after_error()
        else:
            self._leader.send(frames.DONE)
            self._hub.flush()
