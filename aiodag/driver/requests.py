"""A request's life in the caller, whether it runs a graph or a flow.

A request is *settled* once its outcome is known, and *released* once nothing works on it any more. Success
does both at once. After a failure or a cancellation, release waits until every actor has let go.
"""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiodag.channels.channel import Inbox
from aiodag.errors import AiodagError, ClosedError

if TYPE_CHECKING:
    from aiodag.driver.admission import Admission


class ResultFuture(asyncio.Future[Any]):
    """A future whose cancellation reaches its request at once, not on the loop's next turn."""

    __slots__ = ("request",)
    request: Request

    def cancel(self, msg: Any | None = None) -> bool:
        cancelled = super().cancel(msg)
        if cancelled:
            self.request.cancel()
        return cancelled


class Request(abc.ABC):
    """One is made for every call, so what most never change is a default on the class."""

    admission: Admission
    id: int | str
    """A number, unless the caller has named it."""
    since: float
    """When it was made, by `perf_counter`."""
    started = False
    settled = False
    succeeded = False
    future: ResultFuture | None = None
    inbox: Inbox | None = None
    """Instead of a future, for `stream`. Each entry is a sequence of one item."""
    creator: asyncio.Task[Any] | None = None
    reader: asyncio.Task[Any] | None = None
    """The tasks that made its stream, and that last read it."""
    sequence: int | None = None
    on_failure: Callable[[], None] | None = None
    on_release: tuple[Callable[[Any], object], ...] = ()

    @abc.abstractmethod
    def capture(self, values: Sequence[Any], starts_now: bool) -> None:
        """Copy the arguments, or raise the error that the request fails with."""

    @abc.abstractmethod
    def start(self) -> None:
        """Must not raise."""

    @abc.abstractmethod
    def open_inbox(self) -> Inbox:
        """Deliver items, instead of a result."""

    @abc.abstractmethod
    def is_stalled(self) -> bool:
        """Whether it cannot go on until its stream is read."""

    @abc.abstractmethod
    def halt(self) -> None:
        """Stop the work of a request that has started, and call `release` once it has stopped."""

    def open_future(self, loop: asyncio.AbstractEventLoop) -> ResultFuture:
        future = self.future = ResultFuture(loop=loop)
        future.request = self
        return future

    def succeed(self, result: Any) -> None:
        self.settled = self.succeeded = True
        if (future := self.future) is not None:
            self.future = None
            future.set_result(result)
        elif self.inbox is not None:
            self.inbox.end()
        self.release()

    def fail(self, error: Exception) -> None:
        if not self.settled:
            if self.started and isinstance(error, AiodagError):
                error.started = True
            if self.future is not None:
                self.future.set_exception(error)
            self._give_up(error)

    def cancel(self) -> None:
        if self.future is not None and not self.future.done():
            self.future.cancel()
        elif not self.settled:
            self._give_up(ClosedError("the request was cancelled"))

    def _give_up(self, error: Exception) -> None:
        self.settled = True
        self.future = None
        if self.inbox is not None:
            self.inbox.end(error)
        if self.on_failure is not None:
            self.on_failure()
        if self.started:
            self.halt()
        else:
            self.release()

    def release(self) -> None:
        self.admission.leave(self)
        for callback in self.on_release:
            callback(self)
