"""A client's request table decides when and where each request runs, and how it ends.

It does no I/O and runs no user code. The client gives it events, and then performs the actions that it has listed.

Invariants:
- At most `max_inflight` requests are admitted. None is queued while there is room and the graph is ready.
- A request ends in exactly one way: with SUCCEED, or with FAIL and later RELEASE.
- An attempt that does not succeed is cancelled on every live worker of its route. Its request is neither retried nor
  released until each of them has answered RELEASED, or has died. So no call of a request ever runs twice at once.
- A request is never retried once it has delivered an item, or if it belongs to a sequence.
- A sequence runs one request at a time. After one has failed or been cancelled, no later one starts.
- A request that waits is refused only to make room for a more urgent one.
- A request that has started, and every request of a sequence that has started, stays in this table.
"""

from __future__ import annotations

import enum
import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Final, Generic, TypeVar

from aiodag.driver.requests.limits import LAST, Rank, SharedLimits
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
from aiodag.scheduling import FairQueue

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
        has_spread_calls: bool = False,
    ) -> None:
        """An attempt has succeeded after `endings` calls of `on_ending`.

        With `has_spread_calls`, the client holds each attempt too, and must release a cancelled one as a worker does.
        """
        self.actions: deque[tuple[Action, Any, Any]] = deque()
        self.blocked: FairQueue[Request] = FairQueue()
        self.queue: FairQueue[Request] = FairQueue()
        self.parked: FairQueue[Request] = FairQueue()
        """While the table is paused, these wait for the next version."""
        self.admitted: dict[Request, bool] = {}
        self.pending: FairQueue[Request] = FairQueue()
        """These wait for room in a window. The other pending requests are in the retry queue."""
        self.pending_seconds: dict[int, float] = {}
        """Requests have waited this long in all for room at each place."""
        self.retry_queue: RetryQueue[Request] = RetryQueue()
        self.attempts: dict[int, Request] = {}
        self.room = max_inflight or sys.maxsize
        """It is 0 while the limits are shared, because then only they know of room."""
        self.shared: SharedLimits | None = None
        self.is_overfull = False
        """It has queued an urgent request beyond the limit, and waits for another table to refuse one in its place."""
        self.is_paused = False
        self.is_ready = False
        self.is_closed = False
        self.outage: str | None = None
        """If requests fail at once, instead of waiting for the graph to be ready, this says why."""
        self.router = router
        self.ids = ids
        self._clock = clock
        self._endings = endings
        self._max_inflight = max_inflight
        self._max_queued = math.inf if max_queued is None else max_queued
        self._retries = retries
        self._has_spread_calls = has_spread_calls
        self._levels: dict[int, int] = {}
        """It counts the attempts that are out at each level but 0."""
        self.pinned: dict[SequenceState, None] = {}
        """These sequences have started, and have not ended."""

    # Admission and refusal.

    @property
    def queued(self) -> int:
        return self.queue.size + self.blocked.size + self.parked.size

    @property
    def first_rank(self) -> Rank:
        """Gives the rank of the first request that waits only for room."""
        return (float(self.queue.best), self.queue.first().since) if self.queue.size and self.is_ready else LAST

    @property
    def worst_queued(self) -> float:
        """Gives the priority of the least urgent request that a full queue could refuse."""
        return max([float(each.worst) if each.size else -math.inf for each in (self.queue, self.parked, self.blocked)])

    def has_room(self, priority: float = math.inf) -> bool:
        """Says whether a new request would be admitted at once."""
        if self.shared is None:
            return self.room > 0 and self.is_ready
        is_open = self.is_ready and not (self.is_paused or self.queue.size)
        return is_open and self.shared.has_room(self, (priority, math.inf))

    @property
    def _excess(self) -> float:
        """Gives how many requests are queued beyond the limit. It is negative while the queue has room."""
        return (self.queued if self.shared is None else self.shared.queued) - self._max_queued

    @property
    def is_full(self) -> bool:
        return self._excess >= 0 and not (self.has_room() or (self.outage and not self.is_paused))

    def _overloaded(self) -> OverloadedError:
        return OverloadedError(f"the queue is full (max_inflight={self._max_inflight}, max_queued={self._max_queued})")

    def refusal(self, sequence: SequenceState | None) -> Exception | None:
        """Gives the error for a request that must not be submitted now. It leaves the sequence as it was."""
        if sequence is not None and sequence.refusal:
            return ClosedError(sequence.refusal)
        if self.is_closed:
            return ClosedError("the graph is closed")
        if self.outage is not None and not self._must_park(sequence):
            return ActorDiedError(self.outage)
        if self.is_full or (sequence is not None and sequence.current and self._excess >= 0):
            return self._overloaded()
        return None

    def outranks_another(self, priority: int) -> bool:
        """Says whether a full queue takes a request of this priority after all. `shed` must follow its `submit`."""
        if priority < self.worst_queued or (self.pending.size > 0 and priority < self.pending.worst):
            return True
        # Another process may be too busy to refuse its own, and the queue must not grow without bound meanwhile.
        return self.shared is not None and priority < self.shared.worst_queued and self._excess <= self._max_queued

    def shed(self) -> None:
        """Refuses the least urgent request, if the queue is past its limit. Another table may have to do that."""
        if self._excess > 0 and not self._refuse_least_urgent():
            self.is_overfull = True

    def _refuse_least_urgent(self) -> bool:
        worst = self.worst_queued
        if worst == -math.inf or (self.shared is not None and self.shared.worst_queued > worst):
            return False
        lines = [each for each in (self.queue, self.parked, self.blocked) if each.size and each.worst == worst]
        request = max([each.last() for each in lines], key=lambda each: each.number)
        if (sequence := request.sequence) is None:
            self._fail(request, self._overloaded())
            return True
        # The sequence's last request is refused instead, because that leaves its states as they were.
        refusal = sequence.refusal
        self._fail(sequence.backlog[-1] if sequence.backlog else request, self._overloaded())
        sequence.refusal = refusal
        return True

    # Starting requests.

    def submit(self, request: Request, sequence: SequenceState | None = None) -> None:
        request.level = 2 * request.priority + (request.group != 0)
        if sequence is not None:
            request.sequence = sequence
            if sequence.current is not None:
                request.phase = BLOCKED
                self.blocked.add(request, request.priority)
                sequence.backlog.append(request)
                return
            sequence.current = request
        elif self._retries:
            request.retries = self._retries
        if self.room > 0 and self.is_ready:
            self._start(request)
            return
        self._enqueue(request)
        if self.shared is not None or (self.pending.size and request.priority < self.pending.worst):
            self._fill()

    def _enqueue(self, request: Request, first: bool = False) -> None:
        request.phase = QUEUED
        (self.parked if self._must_park(request.sequence) else self.queue).add(request, request.priority, 0, first)

    def _must_park(self, sequence: SequenceState | None) -> bool:
        return self.is_paused and (sequence is None or sequence.workers is None)

    def _start(self, request: Request, route: Route | None = None) -> None:
        router = self.router
        if request.phase is not PENDING:
            request.phase, self.admitted[request] = PENDING, True
            self.room -= 1
        if (sequence := request.sequence) is not None:
            if sequence.loss is not None:
                self._fail(request, ActorDiedError(f"the sequence's states are lost, because {sequence.loss}"))
                return
            route = self._pin(sequence, route)
        elif route is None:
            route = router.only_route if len(self.attempts) < router.only_window else None
            route = route or self._choose(request)
        if route is None:
            request.pending_since = self._clock()
            self.pending.add(request, request.priority, request.group)
            return
        request.attempt = next(self.ids) if request.has_started else request.number
        request.phase, request.has_started = RUNNING, True
        request.route, request.unfinished = route, self._endings
        self.attempts[request.attempt] = request
        if request.level:
            self._levels[request.level] = self._levels.get(request.level, 0) + 1
        if router.replicated:
            router.add_load(route.peers, 1)
        self.actions.append((START, request, None))

    def _choose(self, request: Request) -> Route | None:
        """Less urgent requests do not count against its windows, because it will overtake them on the workers."""
        running = len(self.attempts)
        route = self.router.choose(running, not request.has_started)
        if route is None and (request.level or self._levels):
            later = sum([count for level, count in self._levels.items() if level > request.level])
            later += running - sum(self._levels.values()) if request.level < 0 else 0
            if later and running - later < self.router.capacity():
                return self.router.choose(running, False)
        return route

    def _end_attempt(self, request: Request) -> None:
        del self.attempts[request.attempt]
        if request.level and (count := self._levels.pop(request.level) - 1):
            self._levels[request.level] = count
        if self.router.replicated:
            self.router.add_load(request.route.peers, -1)

    def _pin(self, sequence: SequenceState, route: Route | None) -> Route | None:
        if sequence.workers is None:
            if (route := route or self.router.choose(len(self.attempts), False)) is None:
                return None
            sequence.workers = route.peers[:-1]
        if sequence not in self.pinned:
            self.pinned[sequence] = None
            self.router.add_load(sequence.workers, 1, is_request=False)
        return self.router.through(sequence.workers)

    def _fill(self) -> None:
        """Starts whatever can start. Every event that frees something ends with it."""
        if not self.is_ready:
            return
        while self.retry_queue.waiting and (request := self.retry_queue.pop(self._clock())):
            self._start(request)
        if seconds := self.retry_queue.begin_turn():
            self.actions.append((SET_TIMER, None, seconds))
        while self.pending.size and (route := self._choose(self.pending.first())):
            request, place = self.pending.pop(), self.router.full_place
            self.pending_seconds[place] = self.pending_seconds.get(place, 0.0) + self._clock() - request.pending_since
            self._start(request, route)
        while self.queue.size and (self.room > 0 or self._take_shared_room() or self._take_room_from_pending()):
            self._start(self.queue.pop())

    def _take_shared_room(self) -> bool:
        if self.shared is None or not self.shared.take(self, self.first_rank):
            return False
        self.room += 1
        return True

    def _take_room_from_pending(self) -> bool:
        """A less urgent request that has been admitted, and has not started, goes back to the queue."""
        if not self.pending.size or self.pending.worst <= self.queue.best or self.pending.last().has_started:
            return False
        self.pending.discard(request := self.pending.last())
        del self.admitted[request]
        self._enqueue(request, first=True)
        self.room += 1
        return True

    def on_pong(self, worker: int, backlog: int) -> None:
        self.router.on_pong(worker, backlog, len(self.attempts))
        self._fill()

    def end_rest(self) -> None:
        self.router.end_rest(len(self.attempts))
        self._fill()

    def look_for_room(self) -> None:
        """Another table that shares the limits may have freed some, or may be overfull."""
        self._fill()
        while self.shared is not None and self.shared.is_overfull and self._excess > 0 and self._refuse_least_urgent():
            pass
        self.is_overfull = self.is_overfull and self._excess > 0

    def on_timer(self) -> None:
        self.retry_queue.end_turn()
        self._fill()

    # Ending requests.

    def on_ending(self, request: Request) -> None:
        """A result, the end of a stream or a DONE has come for the request's attempt."""
        request.unfinished -= 1
        if not request.unfinished and request.phase is RUNNING:
            if self.router.outliers.records:
                self.router.on_success(request.route.peers)
            self._release(request, SUCCEED)
            if self.queue.size or self.pending.size or self.retry_queue.waiting:
                self._fill()

    def on_delivery(self, request: Request) -> None:
        """The user has been given an item, or a live input has been read. A retry would repeat or lose that item."""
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
            for waiting in (self.blocked, self.queue, self.parked, self.pending):
                waiting.discard(request)
            self._release(request, has_attempt=False)

    def _cancel_attempt(self, request: Request, dead: Collection[int]) -> None:
        """Every cancellation starts here: that of a request which has failed, and that of one which will be retried."""
        peers = request.route.peers
        request.holders = frozenset(peers if self._has_spread_calls else peers[:-1]).difference(dead)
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
            self._end_attempt(request)
            request.phase, request.is_broken_off = PENDING, False
            self.retry_queue.add(request.number, request)

    def _release(self, request: Request, action: Action = RELEASE, has_attempt: bool = True) -> None:
        request.phase = RELEASED
        self.actions.append((action, request, None))
        if has_attempt:
            self._end_attempt(request)
        if self.admitted.pop(request, False) and self.shared is None:
            self.room += 1
        if self._retries:
            self.retry_queue.discard(request.number)
        if (sequence := request.sequence) is not None and sequence.current is request:
            self._continue_sequence(sequence)

    def _continue_sequence(self, sequence: SequenceState) -> None:
        sequence.current = following = sequence.backlog.popleft() if sequence.backlog else None
        if following is not None:
            self.blocked.discard(following)
            self._enqueue(following)
        elif sequence.has_ended and sequence in self.pinned:
            assert sequence.workers is not None
            del self.pinned[sequence]
            self.router.add_load(sequence.workers, -1, is_request=False)
            self.actions.append((DROP_STATES, sequence, None))

    def break_sequence(self, sequence: SequenceState) -> None:
        sequence.refusal = _SEQUENCE_BROKEN

    def end_sequence(self, sequence: SequenceState) -> None:
        """Its states are dropped once the requests that it has now are released."""
        sequence.has_ended, sequence.refusal = True, sequence.refusal or "the sequence has ended"
        if sequence.current is None:
            self._continue_sequence(sequence)

    # Membership and deaths.

    def on_membership(
        self,
        workers: Sequence[Sequence[int]],
        epoch: int | None,
        deaths: Mapping[int, str],
        outage: str | None,
        asleep: Collection[int] = (),
    ) -> None:
        """The arguments are those of a Membership. A request for a place that is asleep is admitted, and is pending."""
        self.is_ready = epoch is not None and all(each or place in asleep for place, each in enumerate(workers))
        self.outage = None if self.is_ready else outage
        replicated = {*self.router.replicated, *(place for place, each in enumerate(workers) if len(each) > 1)}
        if len(replicated) > len(self.router.replicated):
            self._count_loads(-1)
            self.router.replicated = sorted(replicated)
            self._count_loads(1)
        self.router.set_workers(workers, epoch or 0)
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

    def _count_loads(self, change: int) -> None:
        for request in self.attempts.values():
            self.router.add_load(request.route.peers, change)
        for sequence in self.pinned:
            self.router.add_load(sequence.workers or (), change, is_request=False)

    @property
    def open_sequences(self) -> list[SequenceState]:
        """Gives those that have started, and that may still run a request."""
        return [each for each in self.pinned if each.current or not (each.refusal or each.loss or self.is_closed)]

    def latest_on(self, worker: int) -> int:
        """Gives the last attempt that is out on this worker, or 0."""
        for attempt in reversed(self.attempts.keys()):
            if worker in self.attempts[attempt].route.peers[:-1]:
                return attempt
        return 0

    def uses(self, worker: int) -> bool:
        """Says whether an attempt is out on this worker, or a sequence has its states there."""
        is_pinned = any(worker in (each.workers or ()) for each in self.open_sequences)
        return is_pinned or self.latest_on(worker) > 0

    def _on_deaths(self, deaths: Mapping[int, str]) -> None:
        for sequence in self.pinned:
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
        """It spares the requests that wait for the next version."""
        # The latest go first, so that each gets this error, and not that of a sequence which an earlier one broke.
        parked = set(self.parked.items())
        for request in reversed([*self.admitted, *self.queue.items(), *self._blocked_in_order()]):
            if request.sequence is None or request.sequence.current not in parked:
                self._fail(request, make_error())

    def _blocked_in_order(self) -> list[Request]:
        return sorted(self.blocked.items(), key=lambda each: each.number)

    # Updates and closing.

    def share_limits(self, shared: SharedLimits | None) -> None:
        if self.shared is not None:
            self.shared.tables.remove(self)
        self.shared = shared
        if shared is not None:
            shared.tables.append(self)
        self.room = 0 if shared is not None else (self._max_inflight or sys.maxsize) - len(self.admitted)
        self._fill()

    def pause(self) -> None:
        """From now on only what has started goes on. The limits must be shared."""
        self.is_paused = True
        for waiting in (self.pending, self.queue):
            for request in [each for each in waiting.items() if self._must_park(each.sequence)]:
                if not request.has_started:
                    waiting.discard(request)
                    self.admitted.pop(request, False)
                    self._enqueue(request)
        self._fill()

    def resume(self) -> None:
        waiting = sorted([*self.parked.items(), *self.queue.items()], key=lambda each: each.number)
        self.is_paused, self.queue, self.parked = False, FairQueue(), FairQueue()
        for request in waiting:
            self._enqueue(request)
        if (cause := self.outage) is not None:
            self.fail_all(lambda: ActorDiedError(cause))
        self._fill()

    def withdraw_unstarted(self) -> list[Request]:
        """Pauses the table, and gives up the requests that another version can take, oldest first."""
        self.pause()
        withdrawn = self.parked.items()
        for sequence in [each.sequence for each in withdrawn if each.sequence is not None]:
            for request in sequence.backlog:
                self.blocked.discard(request)
                withdrawn.append(request)
            sequence.current = None
            sequence.backlog.clear()
        self.parked = FairQueue()
        for request in withdrawn:
            request.phase = RELEASED
        return sorted(withdrawn, key=lambda each: each.number)

    def end_sequences(self, refusal: str) -> None:
        for sequence in list(self.pinned):
            sequence.refusal = refusal
            self.end_sequence(sequence)

    def close(self) -> None:
        self.is_closed = True

    def abort(self, make_error: Callable[[], Exception]) -> None:
        """Closes the table, and fails all that is in it."""
        self.is_closed, self.is_ready = True, False  # Nothing must start on the way.
        self.resume()
        self.fail_all(make_error)

    def check_invariants(self) -> None:
        retrying, out = set(self.retry_queue.waiting.values()), set(self.attempts.values())
        limit = self._max_inflight or sys.maxsize
        assert 0 <= self.room == (limit - len(self.admitted) if self.shared is None else 0)
        assert self.shared is None or self.shared.admitted <= limit
        queue, pending, blocked = self.queue.items(), self.pending.items(), self.blocked.items()
        assert not self.parked.size or self.is_paused
        assert not (self.is_ready and queue and self.room > 0), "nothing is queued while there is room"
        assert self.admitted.keys() == {*pending, *retrying, *out}, "an admitted request is in one place"
        assert len(self.admitted) == len(pending) + len(retrying) + len(self.attempts), "and has one attempt"
        assert self._levels == Counter([each.level for each in out if each.level])
        waiting = {BLOCKED: blocked, QUEUED: [*queue, *self.parked.items()], PENDING: [*pending, *retrying]}
        for phase, requests in waiting.items():
            assert all(each.phase is phase and not each.holders for each in requests)
        for request in out:
            assert RUNNING <= request.phase < RELEASED
            assert bool(request.holders) == (request.phase >= LOST), "a cancelled attempt waits only for its holders"
            assert (request.error is not None) == (request.phase is FAILING)
        for request in [*queue, *self.admitted]:
            assert request.sequence is None or (request.sequence.current is request and not request.retries)
        assert all(each.sequence and each.sequence.current and each in each.sequence.backlog for each in blocked)
