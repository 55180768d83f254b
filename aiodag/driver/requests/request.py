"""A request gives its user a future or a stream, and knows how to start and stop its work."""

from __future__ import annotations

import abc
import asyncio
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, Final

from mypy_extensions import mypyc_attr

from aiodag.compiler.plan import Plan
from aiodag.driver.requests.futures import ResultFuture
from aiodag.driver.requests.live import LiveInput
from aiodag.driver.requests.phases import RequestState, SequenceState
from aiodag.errors import ClosedError
from aiodag.protocol.frames import Route
from aiodag.transport.streams import Inbox, Reader

_NO_LIVE_INPUTS: Final[dict[int, LiveInput]] = {}


class Moved(Exception):
    """It ends the stream of a request that has a successor."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Request(RequestState, abc.ABC):
    """Its client calls the abstract methods when the table lists the actions that they stand for."""

    items_reader: Reader
    user_context: contextvars.Context
    """A request that waits, or has calls in the client, keeps its maker's context, because it may start in another."""
    _form: tuple[int, tuple[str, ...]]
    """A request that waits was given this many positional arguments, and these keywords."""

    def __init__(self) -> None:
        super().__init__()
        self.name: Any = None
        """It is the request's number, unless the user has named it."""
        self.future: ResultFuture | None = None
        self.inbox: Inbox | None = None
        """A request that is streamed has this instead of a future. Each entry is a sequence of one item."""
        self.creator: asyncio.Task[Any] | None = None
        self.reader: asyncio.Task[Any] | None = None
        """These are the tasks that made its stream, and that last read it."""
        self.on_release: tuple[Callable[[Any], object], ...] = ()
        self.result_bytes = 0
        """If it is read as a stream, its single result has this size."""
        self.live_inputs = _NO_LIVE_INPUTS
        """They are keyed by their indexes among the inputs."""
        self.successor: Request | None = None
        """An update has moved it, before it started, to this request of the new version."""

    def latest(self) -> Request:
        request = self
        while request.successor is not None:
            request = request.successor
        return request

    def open_stream(self) -> None:
        self.inbox = self.open_inbox()
        self.items_reader = self.inbox.reader()

    def keep_arguments(self, values: Sequence[Any], positions: int, keywords: tuple[str, ...]) -> None:
        """The request has to wait, so an update may come first. Call it after `detach`."""
        self.user_context, self._form = contextvars.copy_context(), (positions, keywords)
        if self.future is not None:
            self.future.may_move = True

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Gives the arguments as the user gave them, without the defaults of this version."""
        positions, keywords = self._form
        return [self.input_at(index) for index in range(positions)], {each: self.input_at(each) for each in keywords}

    @abc.abstractmethod
    def plan(self) -> Plan: ...

    @abc.abstractmethod
    def input_at(self, key: int | str) -> Any:
        """Gives a copy of the argument at this position or keyword, while the request has not started."""

    def cancel(self) -> None:
        if self.successor is not None:
            self.successor.cancel()
        elif self.future is not None and not self.future.done():
            self.future.cancel()
        else:
            self.fail(ClosedError("the request was cancelled"))

    @abc.abstractmethod
    def fail(self, error: Exception) -> None:
        """Tells its client."""

    @abc.abstractmethod
    def open_inbox(self) -> Inbox: ...

    @abc.abstractmethod
    def capture(self, values: Sequence[Any], sequence: SequenceState | None) -> None:
        """Takes the arguments, or raises the error that the request fails with."""

    def detach(self) -> None:
        """The request may start later, or again. So it must hold nothing that the user could change meanwhile."""

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def stop(self, attempt: int, route: Route, workers: frozenset[int]) -> None:
        """Cancels an attempt on these workers. The table must hear when each of them has released it."""

    @abc.abstractmethod
    def result(self) -> Any:
        """Gives what its future resolves to, after it has succeeded."""

    def discard(self) -> None:
        """It has failed, so what it holds can be freed."""
        for each in self.live_inputs.values():
            each.close()

    @abc.abstractmethod
    def is_stalled(self) -> bool:
        """Says whether it cannot go on until its stream is read."""
