"""A worker's request table decides which call of one graph starts next, and when a request is forgotten.

It does no I/O and runs no user code. The engine gives it events. It answers by queueing calls that can start, and by
listing actions.

Invariants:
- The first frame about a request opens it, on whichever link that comes.
- A request's calls start in the order in which they were bound. Only a call over a stream may be passed over.
- No call starts once its request has been aborted.
- A request that succeeds is forgotten once its calls and its incoming streams have ended. Every frame that could open
  it has arrived by then.
- Any other request is forgotten once CANCEL has come from the client and from every live neighbour on its route, and
  its calls have ended. Links keep order, so nothing follows a CANCEL. Only then does RELEASED go out.
- A large value is unacknowledged only while the call that reads it is ready and waits for the actor. Such waits lead
  only to calls that are later in the bind order, so they cannot form a cycle.
"""

from __future__ import annotations

import enum
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from typing import Any, Final, Generic, TypeVar

from mypy_extensions import mypyc_attr

from aiodag.compiler.program import CLIENT, INPUT, Call, Edge, OpKind, Program
from aiodag.protocol import frames
from aiodag.protocol.frames import Route
from aiodag.scheduling import FairQueue

_ENOUGH_STRETCHES: Final = 16
CREDIT_BYTES: Final = 32 << 20
"""A call is held once so many bytes of its results wait for the receiver on its request's route."""

_MOST_REMEMBERED: Final = 4096
_NOBODY: Final = frozenset[int]()


class Phase(enum.Enum):
    ACTIVE = enum.auto()
    ABORTED = enum.auto()
    """It has failed here, and no CANCEL has come yet."""
    CANCELLING = enum.auto()
    """It waits for the other CANCELs, and for its running calls to end."""
    FORGOTTEN = enum.auto()


class Turn(enum.Enum):
    """This is the state of the call that is next in the bind order."""

    WAITING = enum.auto()
    """Some of its arguments have not arrived."""
    READY = enum.auto()
    HELD = enum.auto()
    """It is ready, but a receiver of its result has no credit left."""


class Action(enum.Enum):
    SEND = enum.auto()
    """Send a frame about the request. The details are the place, the kind, the edge and the amount."""
    ABORT = enum.auto()
    """Drop the request's values, and cancel its running calls."""
    FREE = enum.auto()
    """Drop the request's streams and states."""


# Looking a member up on its class costs as much as a call.
ACTIVE: Final[Phase] = Phase.ACTIVE
ABORTED: Final[Phase] = Phase.ABORTED
CANCELLING: Final[Phase] = Phase.CANCELLING
FORGOTTEN: Final[Phase] = Phase.FORGOTTEN
WAITING: Final[Turn] = Turn.WAITING
READY: Final[Turn] = Turn.READY
HELD: Final[Turn] = Turn.HELD

Account = tuple[int, int, int]
"""Credit is kept for each edge, receiver and epoch. Values that an epoch's end loses are never acknowledged."""


class RequestState:
    """This is one request on one worker. Making it opens the request in its table, which alone writes its fields."""

    def __init__(self, table: WorkerTable[Any], attempt: int, route: Route) -> None:
        self.id = attempt
        self.route = route
        self.priority = self.group = 0
        self.phase = ACTIVE
        self.turn = WAITING
        self.cursor = 0
        """This is the index of the call whose turn it is."""
        self.ready_at = 0.0
        """That call became ready at this time."""
        self.arrived = 0
        """A bit is set for each source that has ended."""
        self.unfinished = table.endings
        self.running = 0
        self.has_skips = False
        self.parked: tuple[Any, ...] = ()
        """These steps over a stream have had their turn, and their other arguments are still to come."""
        self.unacknowledged: tuple[tuple[Edge, int], ...] = ()
        self.unheard = _NOBODY
        """While it is cancelling, these peers could still send frames about it."""
        table.requests[attempt] = self


@mypyc_attr(allow_interpreted_subclasses=True)
class Step:
    """The table knows this much of a call."""

    def __init__(self, call: Call, program: Program) -> None:
        self.call = call
        self.index = [each.number for each in program.calls].index(call.number)
        self.bit = 1 << call.number
        self.needs = sum(1 << source for source in call.needs)
        self.is_immediate = call.is_choice or call.op is OpKind.BATCH
        """Starting it takes no time: it only chooses an argument, or joins the calls that wait for a batch."""
        self.edges = [edge for edge in program.edges if edge.source == call.number]
        self.maps = bool(call.maps)
        self.is_quick = False
        """Its method took next to no time when it last ran."""
        self.short_stretches = 0
        """Its tasks have come to their next await promptly this many times in a row."""

    @property
    def blocks_loop(self) -> bool:
        """Says whether its tasks compute between their awaits. Only then does the order in which they run matter."""
        return not self.is_quick and self.short_stretches < _ENOUGH_STRETCHES

    def run(self, run: Any) -> None:
        """The scheduler calls it when the table has queued this call."""
        raise NotImplementedError

    def is_skipped(self, request: Any) -> bool:
        """The table holds no values, so it has to ask. A skipped call goes ahead of those that wait."""
        return False


class Queues:
    """These hold the calls that can start, of all of a worker's graphs. Each entry is a step and a request."""

    def __init__(self) -> None:
        self.immediate: deque[tuple[Step, Any]] = deque()
        self.ready: deque[tuple[Step, Any]] = deque()
        self.prioritized: FairQueue[tuple[Step, Any]] = FairQueue()
        """It takes the place of `ready`, which is quicker, while any call in it has a priority or a group."""
        self.priorities: dict[int, int] = {}
        """It counts the worker's requests of each priority but 0."""
        self.most_urgent = 0
        """This is the lowest priority among the worker's requests, or 0 if none is below that."""

    def add(self, step: Step, subject: Any, priority: int, group: int, first: bool) -> None:
        if priority or group or self.prioritized.size:
            self.prioritize_all()
            self.prioritized.add((step, subject), priority, group, first)
        elif first:
            self.ready.appendleft((step, subject))
        else:
            self.ready.append((step, subject))

    def prioritize_all(self) -> None:
        while self.ready:
            self.prioritized.add(self.ready.popleft())

    def count_priority(self, priority: int, change: int) -> None:
        if count := self.priorities.pop(priority, 0) + change:
            self.priorities[priority] = count
        if count and priority < self.most_urgent:
            self.most_urgent = priority
        elif not count and priority == self.most_urgent:
            self.most_urgent = min([0, *self.priorities])


Request = TypeVar("Request", bound=RequestState)


class WorkerTable(Generic[Request]):
    def __init__(
        self, program: Program, steps: list[Step], queues: Queues, live: Container[int], clock: Callable[[], float]
    ) -> None:
        """`live` holds the peers whose links are open."""
        self.requests: dict[int, Request] = {}
        self.actions: deque[tuple[Action, Request, tuple[int, ...]]] = deque()
        self.forgotten: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        """The latest requests to have passed, so that a probe can tell them from those that have yet to come."""
        self._program = program
        self._steps = steps
        self._count = len(program.calls)
        self._is_ordered = program.ordered
        self._report = frames.DONE if program.reports else None
        self._queues, self._immediate = queues, queues.immediate
        self._live = live
        self._clock = clock
        streams = [edge for edge in program.edges if edge.stream]
        self.endings = len(program.calls) + sum(edge.sender != program.place for edge in streams)
        """This many calls and incoming streams have to end for a request to succeed."""
        self._has_resources = bool(streams) or program.sequence_slot is not None
        self._in_order: OrderedDict[int, Request] = OrderedDict()
        """With `ordered`, these are the requests in admission order. Only the first may start calls."""
        self._in_flight: dict[Account, list[int]] = {}
        """These are the sizes of the large values that have been sent and not acknowledged."""
        self._held: dict[Account, list[Request]] = {}
        """These accounts are full. Each has the requests that wait for it."""

    def on_priority(self, request: Request, priority: int, group: int) -> None:
        """This event comes before any of the request's values."""
        request.priority, request.group = priority, group
        if priority:
            self._queues.count_priority(priority, 1)

    def on_value(self, request: Request, edge: Edge, unacknowledged_bytes: int, has_skips: bool) -> None:
        if has_skips:
            request.has_skips = True
        if unacknowledged_bytes:
            request.unacknowledged += ((edge, unacknowledged_bytes),)
        if self._is_ordered and edge.source == INPUT and request.phase is ACTIVE:
            self._in_order[request.id] = request
            if len(self._in_order) > 1:
                return
        request.arrived |= 1 << edge.source
        self._advance(request)

    def on_stream(self, request: Request, has_ended: bool) -> None:
        """An incoming stream has begun, or has ended without an error."""
        request.unfinished -= has_ended
        self._advance(request)

    def start(self, request: Request, step: Step) -> bool:
        """Gives whether the call may start now. If it may, `finish` must follow."""
        if request.phase is not ACTIVE or (self._held and self.hold_if_congested(request, step)):
            return False
        request.running += 1
        if step.index == request.cursor:
            request.cursor += 1
            request.turn = WAITING
            if request.cursor < self._count or request.unacknowledged:
                self._advance(request, first=True)
        return True

    def retain(self, request: Request) -> None:
        """User code runs for the request beside its calls, as a batch of its items does. `finish` must follow."""
        request.running += 1

    def finish(self, request: Request, step: Step | None) -> None:
        """User code has ended. A step is given only if that was its call, and its result has been passed on."""
        request.running -= 1
        if step is not None:
            request.arrived |= step.bit
            request.unfinished -= 1
        self._advance(request, first=True)

    def _advance(self, request: Request, first: bool = False) -> None:
        """Does all that the request's state now allows. `first` puts its next call ahead of other requests."""
        if request.parked:
            self._unpark(request)
        while request.cursor < self._count and request.turn is WAITING and request.phase is ACTIVE:
            step = self._steps[request.cursor]
            if request.arrived & step.needs == step.needs:
                request.turn, request.ready_at = READY, self._clock()
                if step.is_immediate or (request.has_skips and step.is_skipped(request)):
                    self._immediate.append((step, request))
                else:
                    self._queues.add(step, request, request.priority, request.group, first)
                break
            if not step.maps:
                break
            request.cursor += 1
            request.parked += (step,)
        if request.unacknowledged:
            is_waiting = request.phase is ACTIVE and request.turn is not WAITING
            self.acknowledge(request, self._steps[request.cursor].needs if is_waiting else 0)
        if request.phase is ACTIVE:
            if request.unfinished or request.running:
                return
            report = self._report
        elif request.phase is CANCELLING and not (request.unheard or request.running):
            report = frames.RELEASED
        else:
            return
        request.phase = FORGOTTEN
        del self.requests[request.id]
        self.forgotten.append(request.id)
        if request.priority:
            self._queues.count_priority(request.priority, -1)
        if self._has_resources:
            self.actions.append((Action.FREE, request, ()))
        if report is not None:
            self._send(request, CLIENT, report)
        if self._is_ordered:
            self._unblock_next(request)

    def _unpark(self, request: Request) -> None:
        parked, request.parked = request.parked, ()
        for step in parked:
            if request.arrived & step.needs == step.needs:
                self._immediate.append((step, request))
            else:
                request.parked += (step,)

    def _unblock_next(self, request: Request) -> None:
        self._in_order.pop(request.id, None)
        if (following := next(iter(self._in_order.values()), None)) and not following.arrived & 1 << INPUT:
            following.arrived |= 1 << INPUT
            self._advance(following)

    def _send(self, request: Request, place: int, kind: int, edge: int = 0, amount: int = 0) -> None:
        self.actions.append((Action.SEND, request, (place, kind, edge, amount)))

    def acknowledge(self, request: Request, except_sources: int = 0) -> None:
        """Gives the senders of the request's large values their credit back."""
        values, request.unacknowledged = request.unacknowledged, ()
        for edge, size in values:
            if except_sources >> edge.source & 1:
                request.unacknowledged += ((edge, size),)
            else:
                self._send(request, edge.sender, frames.CREDIT, edge.number, size)

    def on_sent(self, request: Request, edge: Edge, size: int) -> None:
        """A large value has gone to another worker."""
        if (peer := request.route.peers[edge.receiver]) in self._live:
            self._in_flight.setdefault(account := (edge.number, peer, request.route.epoch), []).append(size)
            if self._is_full(account):
                self._held.setdefault(account, [])

    def on_credit(self, account: Account, size: int) -> None:
        if size in (sizes := self._in_flight.get(account, [])):
            sizes.remove(size)
            if not sizes:
                del self._in_flight[account]
            self._resume_held(account)

    def _is_full(self, account: Account) -> bool:
        # One value may always wait, so that making huge ones overlaps with reading them.
        return len(sizes := self._in_flight.get(account, ())) > 1 and sum(sizes) > CREDIT_BYTES

    def hold_if_congested(self, request: Request, step: Step) -> bool:
        """Only the receivers on this request's route count, so a slow replica holds up no other."""
        for edge in step.edges if step.index == request.cursor else ():
            if (account := (edge.number, request.route.peers[edge.receiver], request.route.epoch)) in self._held:
                request.turn = HELD
                self._held[account].append(request)
                return True
        return False

    def _resume_held(self, account: Account) -> None:
        if not self._is_full(account):
            for request in reversed(self._held.pop(account, [])):
                if request.phase is ACTIVE:
                    request.turn = READY
                    self._queues.add(self._steps[request.cursor], request, request.priority, group=0, first=True)

    def drop_accounts(self, is_obsolete: Callable[[Account], bool]) -> None:
        for account in list(filter(is_obsolete, self._in_flight)):
            del self._in_flight[account]
            self._resume_held(account)

    def abort(self, request: Request) -> None:
        """The request has failed here. It is kept until it has been cancelled, because more frames may come."""
        if request.phase is ACTIVE:
            request.phase, request.parked = ABORTED, ()
            self.actions.append((Action.ABORT, request, ()))
            self.acknowledge(request)

    def on_cancel(self, request: Request, peer: int) -> None:
        self.abort(request)
        if request.phase is ABORTED:
            peers, neighbours = request.route.peers, self._program.neighbours
            request.phase = CANCELLING
            request.unheard = frozenset(peers[place] for place in (CLIENT, *neighbours) if peers[place] in self._live)
            for place in neighbours:
                self._send(request, place, frames.CANCEL)
        request.unheard -= {peer}
        self._advance(request)

    def on_peer_lost(self, peer: int) -> None:
        self.drop_accounts(lambda account: account[1] == peer)
        for request in [each for each in self.requests.values() if peer in each.unheard]:
            self.on_cancel(request, peer)

    def close(self) -> None:
        """Cancels every request, without waiting to hear from anyone."""
        self._in_order.clear()
        for request in list(self.requests.values()):
            self.abort(request)
            request.phase, request.unheard = CANCELLING, _NOBODY
            self._advance(request)

    @property
    def is_empty(self) -> bool:
        return not (self.requests or self._in_order or self._in_flight or self._held)

    def check_invariants(self) -> None:
        held = {request for requests in self._held.values() for request in requests}
        assert self._held.keys() == set(filter(self._is_full, self._in_flight)), "exactly the full accounts hold calls"
        assert all(peer in self._live for _, peer, _ in self._in_flight), "no credit is awaited from the dead"
        assert self._in_order.keys() <= self.requests.keys(), "a forgotten request holds up no later one"
        assert not any(each.running or each.turn is not WAITING for each in list(self._in_order.values())[1:])
        for request in self.requests.values():
            assert request.phase is not FORGOTTEN and request.running >= 0 and request.unfinished >= 0
            assert all(peer in self._live for peer in request.unheard), "no CANCEL is awaited from the dead"
            assert request.phase is CANCELLING or not request.unheard
            if request.phase is ACTIVE:
                assert request.unfinished or request.running, "a request that has ended is forgotten"
                assert (request.turn is HELD) == (request in held), "a held call waits for a full account"
                assert request.turn is not WAITING or not request.unacknowledged, "only a ready call withholds credit"
            else:
                assert not request.unacknowledged, "an aborted request withholds no credit"
                assert request.phase is ABORTED or request.unheard or request.running, "an idle request is released"
