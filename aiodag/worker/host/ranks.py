"""An actor may have several processes. Rank 0 alone schedules and cancels, and tells the others of each call.

A call counts only if it ends the same way on every rank. If some raise and others do not, or not at the same
place, their process group is in an unknown state. The rank that notices says so, and the controller restarts all.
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

from aiodag.graph.nodes import is_container, rebuild, take_apart
from aiodag.protocol import frames
from aiodag.protocol.messages import DropStates, Fatal, Message, RankOutcome
from aiodag.serialization.failures import summarize, unsendable
from aiodag.serialization.values import Payload, unpack
from aiodag.transport.link import Link
from aiodag.transport.reactor import Reactor
from aiodag.worker.engine.invoker import Invoker
from aiodag.worker.engine.scheduler import Scheduler
from aiodag.worker.engine.states import States

logger = logging.getLogger("aiodag")

_AGREE_SECONDS = 3.0
"""A rank that has raised waits this long for the others to raise too."""
_DEATH_SECONDS = 1.0
"""If a link is lost because its rank died, the controller has noticed by then, and knows the cause."""


def _lines(error: BaseException) -> str:
    """Gives the lines of the user's code that it came through."""
    frames_and_lines = traceback.walk_tb(error.__traceback__)
    return repr([(each.f_code.co_name, line) for each, line in frames_and_lines if each.f_code.co_filename != __file__])


@dataclass
class _RankState:
    """It stands for a state, of which every rank has its own."""

    number: int
    leader: Leader | None

    def close(self) -> None:
        assert self.leader is not None
        self.leader.drop_state(self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return _RankState, (self.number, None)


class _Rank(Invoker):
    def __init__(self, instance: object, scheduler: Scheduler, poll_seconds: float) -> None:
        super().__init__(instance)
        self._scheduler = scheduler
        self._states = States(scheduler)
        self._reactor = Reactor(scheduler.reactor.loop, poll_seconds)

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
        self._give_up(cause)

    def _give_up(self, cause: str) -> NoReturn:
        """The controller will kill every rank. Until then, nothing that this one computes can be trusted."""
        self._scheduler.reactor.flush()
        self._scheduler.control.tell(Fatal(cause))
        while True:
            threading.Event().wait()

    def _on_lost(self, link: Link, error: Exception | None) -> None:
        """The controller hears of it too."""

    def close(self) -> None:
        self._states.drop_all()
        self._reactor.close()


class Leader(_Rank):
    def __init__(self, instance: object, scheduler: Scheduler, sockets: Sequence[socket.socket]) -> None:
        super().__init__(instance, scheduler, poll_seconds=0)
        self._followers = [self._reactor.connect(sock, self._on_lost, on_message=self._on_outcome) for sock in sockets]
        self._outcomes: dict[Link, Any] = {}
        self._state_numbers = itertools.count()

    def method(self, name: str) -> Callable[..., Any]:
        return functools.wraps(super().method(name))(lambda *args, **kwargs: self._call(name, args, kwargs))

    def make_state(self, factory: Callable[[], Any]) -> _RankState:
        number = next(self._state_numbers)
        self._call(None, (number, factory), {})
        return _RankState(number, self)

    def drop_state(self, number: int) -> None:
        self._tell(DropStates(0, number))
        self._states.drop(number)

    def _tell(self, message: Message) -> None:
        for follower in self._followers:
            follower.tell(message)

    def _call(self, name: str | None, args: Any, kwargs: Any) -> Any:
        call = (name, args, kwargs, bool(self._states))
        try:
            packed = self._reactor.packer.pack(call)
        except Exception as error:
            what = f"the arguments that the ranks of {name} share"
            raise unsendable(what, [*args, *kwargs.values()], error) from error
        for follower in self._followers:
            follower.send(frames.VALUE, b"", 0, 0, 0, packed)
        self._reactor.flush()
        try:
            result = self._run(*call)
        except BaseException as error:
            outcomes = self._hear_from_all(time.monotonic() + _AGREE_SECONDS)
            if not all(outcome.lines == _lines(error) for outcome in outcomes):
                logger.exception("rank 0 raised alone")
                self._diverge(0, name, summarize(error))
            self._tell(outcomes[0])
            raise
        for rank, outcome in enumerate(self._hear_from_all(None), 1):
            if outcome.summary is not None:
                self._diverge(rank, name, outcome.summary)
        return result

    def _hear_from_all(self, deadline: float | None) -> list[RankOutcome]:
        """A follower that has not answered by the deadline counts as one that has not raised."""
        while len(self._outcomes) < len(self._followers):
            if any(follower.closed or follower.is_cut for follower in self._followers):
                time.sleep(_DEATH_SECONDS)
                self._give_up("rank 0 lost its link to another rank")
            if deadline is not None and time.monotonic() > deadline:
                break
            self._reactor.check(1.0 if deadline is None else deadline - time.monotonic())
        return [self._outcomes.pop(follower, RankOutcome()) for follower in self._followers]

    def _on_outcome(self, link: Link, outcome: Message, *_: object) -> None:
        self._outcomes[link] = outcome


class Follower(_Rank):
    def __init__(
        self, instance: object, scheduler: Scheduler, sock: socket.socket, rank: int, poll_seconds: float
    ) -> None:
        super().__init__(instance, scheduler, poll_seconds)
        self._rank = rank
        self._orders: deque[Any] = deque()
        """Each is a message, or the payload of a call."""
        self._leader = self._reactor.connect(
            sock,
            self._on_lost,
            on_frame=lambda *frame: self._orders.append(frame[-1]),
            on_message=lambda _, message, *__: self._orders.append(message),
        )
        self._reactor.drive(self._work)

    def _work(self) -> bool:
        while self._orders:
            if isinstance(order := self._orders.popleft(), DropStates):
                self._states.drop(order.sequence)
            else:
                self._follow(order)
        return False

    def _follow(self, payload: Payload) -> None:
        name: str | None = "unpickling its arguments"
        try:
            name, *rest = unpack(payload)
            self._run(name, *rest)
        except BaseException as error:
            self._leader.tell(RankOutcome(summarize(error), _lines(error)))
            deadline = time.monotonic() + _AGREE_SECONDS
            while not self._orders and time.monotonic() < deadline:
                self._reactor.check(deadline - time.monotonic())
            if not self._orders:
                logger.exception("rank %d raised alone", self._rank)
                self._diverge(self._rank, name, summarize(error))
            self._orders.popleft()  # It says that every rank has raised.
            self._scheduler.after_error()
        else:
            self._leader.tell(RankOutcome())
