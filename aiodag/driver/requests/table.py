"""A client's request table decides when and where each request runs, and how it ends.

It does no I/O and runs no user code. The client gives it events, and then performs the actions that it has listed.

Invariants:
- At most `max_inflight` requests are admitted. None is queued while there is room and the graph is ready.
- A request ends in exactly one way: with SUCCEED, or with FAIL and later RELEASE.
- An attempt that does not succeed is cancelled on every live worker of its route. Its request is neither retried nor
  released until each of them has answered RELEASED, or has died. So no call of a request ever runs twice at once.
- A request is never retried once it has delivered an item, or if it belongs to a sequence.
- A sequence runs one request at a time. After one has failed or been cancelled, no later one starts.
"""

from __future__ import annotations

import enum
import math
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Final, Generic, TypeVar

from aiodag.driver.requests.phases import (
    BLOCKED,
    BROKEN,
    CANCELLING,
    FAILING,
    LOST,
    PENDING,
    QUEUED,
    RELEASED,
    RUNNING,
    RequestState,
    SequenceState,
)
from aiodag.driver.requests.retries import RetryQueue
from aiodag.driver.requests.routing import Router
from aiodag.errors import ActorDiedError, AiodagError, ClosedError, CollectiveError, OverloadedError
from aiodag.protocol.frames import Route

_SEQUENCE_BROKEN: Final = "an earlier request of this sequence failed or was cancelled, so its states may disagree"


class Action(enum.Enum):
    """Each is listed with a subject, which is a request unless it says otherwise, and a detail."""

    START = enum.auto()
    """Send the inputs of its new attempt."""
    CANCEL = enum.auto()
    """Send CANCEL. The detail is the attempt, its route and the workers to tell."""
    SUCCEED = enum.auto()
    """Deliver the result. A request that succeeds is released at the same moment."""
    FAIL = enum.auto()
    """The detail is the error."""
    RELEASE = enum.auto()
    DROP_STATES = enum.auto()
    """The subject is a sequence that has ended."""
    SET_TIMER = enum.auto()
    """Call `on_timer` after the seconds in the detail, instead of at any time that was set before."""


START: Final[Action] = Action.START
CANCEL: Final[Action] = Action.CANCEL
SUCCEED: Final[Action] = Action.SUCCEED
FAIL: Final[Action] = Action.FAIL
RELEASE: Final[Action] = Action.RELEASE
DROP_STATES: Final[Action] = Action.DROP_STATES
SET_TIMER: Final[Action] = Action.SET_TIMER

Request = TypeVar("Request", bound=RequestState)


class ClientTable(Generic[Request]):
    def __init__(
        self,
        router: Router,
        ids: Iterator[int],
        clock: Callable[[], float],
        *,
        endings: int,
        max_inflight: int | None = None,
        max_queued: int | None = None,
        retries: int = 0,
    ) -> None:
        """An attempt has succeeded after `endings` calls of `on_ending`."""
        self.actions: deque[tuple[Action, Any, Any]] = deque()
        self.blocked: dict[Request, None] = {}
        self.queue: OrderedDict[Request, None] = OrderedDict()
        self.admitted: dict[Request, bool] = {}
        self.pending: OrderedDict[Request, None] = OrderedDict()
        """These wait for room in a window. The other pending requests are in the retry queue."""
        self.retry_queue: RetryQueue[Request] = RetryQueue()
        self.attempts: dict[int, Request] = {}
        self.room = max_inflight or sys.maxsize
        self.is_ready = False
        self.is_closed = False
        self.outage: str | None = None
        """If requests fail at once, instead of waiting for the graph to be ready, this says why."""
        self._router = router
        self._ids = ids
        self._clock = clock
        self._endings = endings
        self._max_inflight = max_inflight
        self._max_queued = math.inf if max_queued is None else max_queued
        self._retries = retries
        self._pinned: dict[SequenceState, None] = {}

    @property
    def queued(self) -> int:
        return len(self.queue) + len(self.blocked)

    @property
    def is_full(self) -> bool:
        return (self.room <= 0 or not (self.is_ready or self.outage)) and self.queued >= self._max_queued

    def refusal(self, sequence: SequenceState | None) -> Exception | None:
        """Gives the error for a request that must not be submitted now. It leaves the sequence as it was."""
        if sequence is not None and sequence.refusal:
            return ClosedError(sequence.refusal)
        if self.is_closed:
            return ClosedError("the graph is closed")
        if self.outage is not None:
            return ActorDiedError(self.outage)
        if self.is_full or (sequence is not None and sequence.current and self.queued >= self._max_queued):
            limits = f"max_inflight={self._max_inflight}, max_queued={self._max_queued}"
            return OverloadedError(f"the queue is full ({limits})")
        return None

    def submit(self, request: Request, sequence: SequenceState | None = None) -> None:
        if sequence is not None:
            request.sequence = sequence
            if sequence.current is not None:
                request.phase, self.blocked[request] = BLOCKED, None
                sequence.backlog.append(request)
                return
            sequence.current = request
        elif self._retries:
            request.retries = self._retries
        if self.room > 0 and self.is_ready:
            self._start(request)
        else:
            request.phase, self.queue[request] = QUEUED, None

    def _start(self, request: Request, route: Route | None = None) -> None:
        router = self._router
        if request.phase is not PENDING:
            request.phase, self.admitted[request] = PENDING, True
            self.room -= 1
        if (sequence := request.sequence) is not None:
            if sequence.loss is not None:
                self._fail(request, ActorDiedError(f"the sequence's states are lost, because {sequence.loss}"))
                return
            route = self._pin(sequence)
        if (route := route or router.only_route or router.choose(within_window=not request.has_started)) is None:
            self.pending[request] = None
            return
        request.attempt = next(self._ids) if request.has_started else request.number
        request.phase, request.has_started = RUNNING, True
        request.route, request.unfinished = route, self._endings
        self.attempts[request.attempt] = request
        if router.replicated:
            router.add_load(route.peers, 1)
        self.actions.append((START, request, None))

    def _pin(self, sequence: SequenceState) -> Route:
        if sequence.workers is None:
            route = self._router.choose(within_window=False)
            assert route is not None
            sequence.workers = route.peers[:-1]
        if sequence not in self._pinned:
            self._pinned[sequence] = None
            self._router.add_load(sequence.workers, 1, is_request=False)
        return self._router.through(sequence.workers)

    def _fill(self) -> None:
        """Starts whatever can start. Every event that frees something ends with it."""
        if not self.is_ready:
            return
        while self.retry_queue.waiting and (request := self.retry_queue.pop(self._clock())):
            self._start(request)
        if seconds := self.retry_queue.begin_turn():
            self.actions.append((SET_TIMER, None, seconds))
        while self.pending and (route := self._router.choose(within_window=True)):
            self._start(self.pending.popitem(last=False)[0], route)
        while self.queue and self.room > 0:
            self._start(self.queue.popitem(last=False)[0])

    def on_timer(self) -> None:
        self.retry_queue.end_turn()
        self._fill()

    def on_ending(self, request: Request) -> None:
        """A result, the end of a stream or a DONE has come for the request's attempt."""
        request.unfinished -= 1
        if not request.unfinished and request.phase is RUNNING:
            self._release(request, SUCCEED)
            if self.queue or self.pending or self.retry_queue.waiting:
                self._fill()

    def on_delivery(self, request: Request) -> None:
        """The user can see an item now, which a retry would repeat."""
        request.retries = 0

    def on_failed(self, request: Request, error: Exception, follows_items: bool) -> None:
        """A call has raised. If it `follows_items`, the user first gets the items that were made before it."""
        if follows_items and not request.is_broken_off:
            request.phase, request.error = FAILING, request.error or error
        else:
            self.fail(request, request.error or error)

    def on_broken_off(self, request: Request) -> None:
        request.is_broken_off = True
        if request.error is not None:
            self.fail(request, request.error)

    def fail(self, request: Request, error: Exception) -> None:
        """A cancellation by the user is a failure too. It does nothing if the outcome is known."""
        self._fail(request, error)
        self._fill()

    def _fail(self, request: Request, error: Exception, dead: Collection[int] = ()) -> None:
        if (phase := request.phase) >= CANCELLING:
            return
        if request.has_started and isinstance(error, AiodagError):
            error.started = True
        request.phase, request.error = CANCELLING, None
        self.actions.append((FAIL, request, error))
        if (sequence := request.sequence) is not None:
            sequence.refusal = _SEQUENCE_BROKEN
            while sequence.backlog and (later := sequence.backlog.pop()) is not request:
                later.sequence = None
                self._fail(later, ClosedError(_SEQUENCE_BROKEN))
        if RUNNING <= phase < LOST:
            self._cancel_attempt(request, dead)
        elif phase is not LOST:
            self.blocked.pop(request, None)
            self.queue.pop(request, None)
            self.pending.pop(request, None)
            self._release(request, has_attempt=False)

    def _cancel_attempt(self, request: Request, dead: Collection[int]) -> None:
        """Every cancellation starts here: that of a request which has failed, and that of one which will be retried."""
        request.holders = frozenset(request.route.peers[:-1]).difference(dead)
        self.actions.append((CANCEL, request, (request.attempt, request.route, request.holders)))
        self._drop_holders(request, ())

    def on_released(self, request: Request, worker: int) -> None:
        if worker in request.holders:
            self._drop_holders(request, (worker,))
            self._fill()

    def _drop_holders(self, request: Request, workers: Collection[int]) -> None:
        request.holders = request.holders.difference(workers)
        if request.holders:
            return
        if request.phase is CANCELLING:
            self._release(request)
        else:
            # This is the only way into the retry queue, and by now no live worker holds the lost attempt.
            del self.attempts[request.attempt]
            self._router.add_load(request.route.peers, -1)
            request.phase, request.is_broken_off = PENDING, False
            self.retry_queue.add(request.number, request)

    def _release(self, request: Request, action: Action = RELEASE, has_attempt: bool = True) -> None:
        request.phase = RELEASED
        self.actions.append((action, request, None))
        if has_attempt:
            del self.attempts[request.attempt]
            if self._router.replicated:
                self._router.add_load(request.route.peers, -1)
        if self.admitted.pop(request, False):
            self.room += 1
        if self._retries:
            self.retry_queue.discard(request.number)
        if (sequence := request.sequence) is not None and sequence.current is request:
            self._continue_sequence(sequence)

    def _continue_sequence(self, sequence: SequenceState) -> None:
        sequence.current = following = sequence.backlog.popleft() if sequence.backlog else None
        if following is not None:
            del self.blocked[following]
            following.phase, self.queue[following] = QUEUED, None
        elif sequence.has_ended and sequence in self._pinned:
            assert sequence.workers is not None
            del self._pinned[sequence]
            self._router.add_load(sequence.workers, -1, is_request=False)
            self.actions.append((DROP_STATES, sequence, None))

    def break_sequence(self, sequence: SequenceState) -> None:
        sequence.refusal = _SEQUENCE_BROKEN

    def end_sequence(self, sequence: SequenceState) -> None:
        """Its states are dropped once the requests that it has now are released."""
        sequence.has_ended, sequence.refusal = True, sequence.refusal or "the sequence has ended"
        if sequence.current is None:
            self._continue_sequence(sequence)

    def on_membership(
        self, workers: Sequence[Sequence[int]], epoch: int | None, deaths: Mapping[int, str], outage: str | None
    ) -> None:
        """`workers` take new requests, by place. `epoch` is None while the graph's process groups cannot be used."""
        self.is_ready = all(workers) and epoch is not None
        self.outage = None if self.is_ready else outage
        self._router.set_workers(workers, epoch or 0)
        if deaths:
            self._on_deaths(deaths)
        if epoch is None:
            # An aborted NCCL kernel may have handed its peers anything, so no result can be trusted.
            for request in list(self.attempts.values()):
                if request.phase is RUNNING:
                    request.phase = BROKEN
                elif request.error is not None:
                    self._fail(request, request.error)
        if (cause := self.outage) is not None:
            self.fail_all(lambda: ActorDiedError(cause))
        self._fill()

    def _on_deaths(self, deaths: Mapping[int, str]) -> None:
        for sequence in self._pinned:
            sequence.loss = sequence.loss or next(filter(None, map(deaths.get, sequence.workers or ())), None)
        lost = [each for each in self.attempts.values() if not deaths.keys().isdisjoint(each.route.peers[:-1])]
        for request in lost:
            if request.phase >= LOST:
                self._drop_holders(request, deaths)
            elif request.retries and request.phase is not FAILING:
                request.phase, request.retries = LOST, request.retries - 1
                self.retry_queue.on_lost(request.number, self._clock())
                self._cancel_attempt(request, deaths)
            else:
                cause = next(filter(None, map(deaths.get, request.route.peers[:-1])))
                self._fail(request, request.error or ActorDiedError(cause), deaths)
        if lost:
            self.retry_queue.on_death()

    def fail_broken(self, cause: str) -> None:
        """No death explains why the process groups failed, so their requests are not retried."""
        for request in [each for each in self.attempts.values() if each.phase is BROKEN]:
            self.fail(request, CollectiveError(cause))

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        # The latest go first, so that each gets this error, and not that of a sequence which an earlier one broke.
        for request in reversed([*self.admitted, *self.queue, *self.blocked]):
            self._fail(request, make_error())

    def close(self) -> None:
        self.is_closed = True

    def check_invariants(self) -> None:
        retrying, out = set(self.retry_queue.waiting.values()), set(self.attempts.values())
        assert self.room >= 0 and self.room + len(self.admitted) == (self._max_inflight or sys.maxsize)
        assert not (self.is_ready and self.queue and self.room > 0), "nothing is queued while there is room"
        assert self.admitted.keys() == self.pending.keys() | retrying | out, "an admitted request is in one place"
        assert len(self.admitted) == len(self.pending) + len(retrying) + len(self.attempts), "and has one attempt"
        for phase, requests in ((BLOCKED, self.blocked), (QUEUED, self.queue), (PENDING, [*self.pending, *retrying])):
            assert all(each.phase is phase and not each.holders for each in requests)
        for request in out:
            assert RUNNING <= request.phase < RELEASED
            assert bool(request.holders) == (request.phase >= LOST), "a cancelled attempt waits only for its holders"
            assert (request.error is not None) == (request.phase is FAILING)
        for request in [*self.queue, *self.admitted]:
            assert request.sequence is None or (request.sequence.current is request and not request.retries)
        assert all(each.sequence and each.sequence.current and each in each.sequence.backlog for each in self.blocked)
