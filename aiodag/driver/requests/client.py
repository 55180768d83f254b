"""A client gives its request table the user's requests, and performs the actions that the table lists."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from typing import Any, Final, cast

from mypy_extensions import mypyc_attr

from aiodag.clock import perf_counter
from aiodag.compiler.plan import Plan
from aiodag.driver.requests.futures import ResultFuture
from aiodag.driver.requests.limits import POLL_SECONDS
from aiodag.driver.requests.live import LiveInput
from aiodag.driver.requests.phases import CANCELLING, PENDING, RUNNING, SequenceState
from aiodag.driver.requests.request import Request
from aiodag.driver.requests.table import CANCEL, DROP_STATES, FAIL, RELEASE, START, SUCCEED, ClientTable
from aiodag.errors import ClosedError, InvalidInputError, OverloadedError
from aiodag.logs import request_id
from aiodag.observability.waiting import Waiting
from aiodag.scheduling import MOST_PRIORITY, FairQueue, priority

_given_name: Final[Callable[[], object]] = request_id.get
"""It should give a string, but a user may have set anything, such as a UUID."""
_given_priority: Final[Callable[[], object]] = priority.get
_TASKS_SECONDS: Final = 2.0
"""A close waits this long for the iterables of live inputs to be closed."""
_RELEASE_SECONDS: Final = 5.0
"""A drain waits this long for calls whose requests have failed or been cancelled."""
_DRAIN_CHECK_SECONDS: Final = 0.05
_FINISH_CHECK_SECONDS: Final = 0.005
_MOST_LISTED: Final = 100


@mypyc_attr(allow_interpreted_subclasses=True)
class BaseClient(abc.ABC):
    new_request: Callable[[], Request]

    def __init__(self, table: ClientTable[Any], plan: Plan, on_submit: Callable[[Request], None] | None) -> None:
        self.table = table
        self.inputs = plan.inputs
        self.has_live_inputs = any(each.is_live for each in plan.inputs)
        self.is_ordered = plan.ordered
        self.tasks: set[asyncio.Task[None]] = set()
        """These read live inputs, or spread items."""
        self.modules: Any = None
        """If the user's modules have been imported anew, these are the ones that its version was built from."""
        self.loop = asyncio.get_running_loop()
        self._on_submit = on_submit
        self._is_performing = self._is_aborted = False
        self._timer: asyncio.TimerHandle | None = None
        self._poll_timer: asyncio.TimerHandle | None = None
        self._producers: FairQueue[asyncio.Event] = FairQueue()
        self._changes: list[asyncio.Future[None]] = []
        """Each is resolved once the table has changed."""

    def index_of(self, key: int | str) -> int:
        return key if isinstance(key, int) else [each.keyword for each in self.inputs].index(key)

    def submit(
        self, request: Request, args: Sequence[Any], kwargs: Mapping[str, Any], sequence: SequenceState | None = None
    ) -> ResultFuture:
        """Gives the request's future, unless it has an inbox.

        Arguments that do not fit the inputs raise a TypeError. Whatever else goes wrong arrives in the outcome.
        """
        table, values = self.table, self.inputs.match(args, kwargs)
        request.number = number = next(table.ids)
        request.name, request.since = _given_name() or number, perf_counter()
        future: Any = None
        if request.inbox is None:
            future = request.future = ResultFuture(loop=self.loop)
            future.request, future.may_move = request, False
        if self._on_submit is not None:
            self._on_submit(request)
        error: Exception | None = None
        try:
            if self.has_live_inputs:
                values = self.take_live_inputs(request, values)
            if self.is_ordered:
                request.group = 0
            elif type(given := _given_priority()) is not int or given:
                request.priority = _checked_priority(given)
        except InvalidInputError as cause:
            error = cause.with_traceback(None)
        displaces = False
        if error is None and not (table.room > 0 and table.is_ready and not table.is_closed and sequence is None):
            error = table.refusal(sequence)
            if type(error) is OverloadedError and not (sequence is not None and sequence.current):
                displaces = table.outranks_another(request.priority)
                error = None if displaces else error
        if error is None:
            try:
                request.capture(values, sequence)
            except Exception as cause:
                # The traceback would tie the request to its future, and both would wait for the collector.
                error = cause.with_traceback(None)
                if sequence is not None:
                    table.break_sequence(sequence)
        if error is not None:
            table.fail(request, error)
        else:
            table.submit(request, sequence)
            if displaces:
                table.shed()
            if request.phase is not RUNNING or request.retries:
                request.detach()
                if not request.has_started and request.phase < CANCELLING:
                    request.keep_arguments(values, len(args), tuple(kwargs))
        self.perform()
        return future  # type: ignore[no-any-return]

    def take_live_inputs(self, request: Request, values: Sequence[Any]) -> list[Any]:
        """From now on the request closes their iterables, however it ends."""
        taken, request.live_inputs = list(values), {}
        for index, each in enumerate(self.inputs):
            if each.is_live and (value := taken[index]) is not each.default:
                live = value if isinstance(value, LiveInput) else LiveInput(each, value, self.tasks)
                taken[index] = request.live_inputs[index] = live
        for live in request.live_inputs.values():
            live.check()
        return taken

    @property
    def priority(self) -> int:
        """Gives the priority of a request made now. An invalid one counts as 0 here, and fails its request later."""
        with contextlib.suppress(InvalidInputError):
            return 0 if self.is_ordered else _checked_priority(_given_priority())
        return 0

    def fail(self, request: Request, error: Exception) -> None:
        self.table.fail(request, error)
        self.perform()

    def perform(self) -> None:
        """Call it after every event. An action may cause further events, whose actions then wait for their turn."""
        if self._is_performing:
            return
        self._is_performing, actions = True, self.table.actions
        try:
            while actions:
                action, subject, detail = actions.popleft()
                if action is START:
                    cast(Request, subject).start()
                elif action is SUCCEED or action is RELEASE:
                    request: Request = subject
                    if action is SUCCEED:
                        _settle(request, None)
                    for callback in request.on_release:
                        callback(request)
                elif action is FAIL:
                    _settle(subject, detail)
                elif action is CANCEL:
                    subject.stop(*detail)
                elif action is DROP_STATES:
                    self.drop_states(subject)
                else:
                    self._set_timer(detail)
        finally:
            self._is_performing = False
        table = self.table
        if table.pending.size or table.retry_queue.waiting or table.router.windows.is_active:
            self.attend_to_routing()
        if table.shared is not None:
            table.shared.publish()
            if table.queue.size or table.parked.size:
                self._poll_for_room()
        while self._changes:
            if not (change := self._changes.pop()).done():
                change.set_result(None)

    def drop_states(self, sequence: SequenceState) -> None:  # noqa: B027
        """Only a graph's sequences have states."""

    def attend_to_routing(self) -> None:  # noqa: B027
        """Only a graph has windows to measure, and actors to wake."""

    def _poll_for_room(self) -> None:
        if self._poll_timer is None and self.table.shared is not None and not self._is_aborted:
            self._poll_timer = self.loop.call_later(POLL_SECONDS, self._on_poll_timer, context=Context())

    def _on_poll_timer(self) -> None:
        self._poll_timer = None
        self.table.look_for_room()
        self.perform()

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self.table.on_timer()
        self.perform()

    async def _wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._changes.append(change := self.loop.create_future())
                    await change

    async def wait_for_room(self, is_replaced: Callable[[], bool]) -> None:
        """On return there is room for one request, until the next await. Producers get their turns by priority."""
        table, producers, turn, own = self.table, self._producers, asyncio.Event(), self.priority

        def may_go_on() -> bool:
            self._poll_for_room()
            is_down = bool(table.outage and not table.is_paused)
            return table.is_closed or table.has_room(float(own)) or is_down or is_replaced()

        producers.add(turn, own)
        try:
            while producers.first() is not turn or not may_go_on():
                if producers.first() is turn:
                    await self._wait_for(may_go_on)
                else:
                    turn.clear()
                    await turn.wait()
        finally:
            producers.discard(turn)
            if producers.size:
                producers.first().set()

    async def wait_until_finished(self, with_sequences: bool) -> None:
        """Waits for the requests, and perhaps the sequences, that have started."""
        table = self.table

        def is_at_work() -> bool:
            has_sequences = with_sequences and bool(table.open_sequences)
            return has_sequences or table.queue.size > 0 or any(each.phase < CANCELLING for each in table.admitted)

        while is_at_work():
            await asyncio.sleep(_FINISH_CHECK_SECONDS)
        await self._wait_for(lambda: not table.admitted or table.is_closed, _RELEASE_SECONDS)

    async def wait_until_empty(self, timeout: float) -> None:
        await self._wait_for(lambda: not (self.table.admitted or self.table.queued), timeout)

    async def wait_for_tasks(self) -> None:
        """Call it once every request has ended."""
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=_TASKS_SECONDS)

    def waiting(self, now: float) -> list[Waiting]:
        """Lists the first of the requests that are not running, with what they wait for."""
        table = self.table
        causes = (
            (table.queue.head(_MOST_LISTED), "room in max_inflight" if table.is_ready else "an actor to restart"),
            (table.parked.head(_MOST_LISTED), "the next version to start"),
            (table.blocked.head(_MOST_LISTED), "an earlier request of its sequence"),
            (table.pending.head(_MOST_LISTED), "a replica with room" if table.is_ready else "an actor to restart"),
            (table.retry_queue.waiting.values(), "its turn to run again"),
        )
        found = [(each, cause) for requests, cause in causes for each in itertools.islice(requests, _MOST_LISTED)]
        return [Waiting(each.name, now - each.since, None, None, cause) for each, cause in found]

    def cancel_left_streams(self) -> None:
        """Cancels the streams that this task has begun to read, and has left on its way out of `async with`."""
        for request in [each for each in self.table.admitted if each.reader is asyncio.current_task()]:
            request.cancel()

    async def drain(self, closer: asyncio.Task[Any] | None) -> None:
        """Refuses new requests, and waits until the others have ended. `closer` is the task that waits."""
        table, loop = self.table, self.loop
        table.close()
        self.perform()
        give_up_at = orphans_end_at = loop.time() + _RELEASE_SECONDS
        while table.admitted or table.queued:
            for request in [each for each in table.admitted if each.phase > PENDING and each.is_stalled()]:
                holder = request.reader if request.reader and not request.reader.done() else request.creator
                if holder is closer:
                    self.fail(request, ClosedError("the graph was closed by the task that had to read this stream"))
                elif holder and holder.done() and loop.time() > orphans_end_at:
                    self.fail(request, ClosedError("the graph was closed while nobody read this stream"))
            if table.queued or any(request.phase < CANCELLING for request in table.admitted):
                give_up_at = loop.time() + _RELEASE_SECONDS
            elif loop.time() > give_up_at:
                return
            await self.wait_until_empty(_DRAIN_CHECK_SECONDS)

    def abort(self, *, cancel: bool) -> None:
        """Refuses new requests. The others are cancelled, or else fail with ClosedError."""
        table = self.table
        requests = (*table.admitted, *table.queue.items(), *table.parked.items(), *table.blocked.items())
        futures = [each.future for each in requests if cancel and each.future]
        table.abort(lambda: ClosedError("the request was cancelled" if cancel else "the graph was closed"))
        for future in futures:
            asyncio.Future.cancel(future)
        self._is_aborted = True
        self._set_timer(None)
        if self._poll_timer is not None:
            self._poll_timer.cancel()
        self.perform()


def _checked_priority(given: Any) -> int:
    if hasattr(type(given), "__index__") and abs(operator.index(given)) <= MOST_PRIORITY:
        return int(operator.index(given))
    raise InvalidInputError(f"aiodag.priority must be a whole number of at most 64 bits, not {given!r:.40}")


def _settle(request: Request, error: Exception | None) -> None:
    """Gives the user the request's outcome."""
    future, request.future, result = request.future, None, None
    if error is None:
        try:
            result = request.result()
        except Exception as cause:
            error = cause.with_traceback(None)
    if error is not None:
        request.discard()
    if request.inbox is not None:
        request.inbox.end(error)
    elif future is not None and not future.done():
        future.set_result(result) if error is None else future.set_exception(error)
