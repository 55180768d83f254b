"""A program's calls and edges, with everything that can be worked out before the first request."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from operator import itemgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiodag.channels.channel import Meter, Way
from aiodag.channels.failures import unsendable
from aiodag.channels.link import Link
from aiodag.channels.values import Packer, detach, is_immutable
from aiodag.compiler.plan import Call, Edge, fill
from aiodag.errors import NodeError
from aiodag.graph.functions import Kind
from aiodag.graph.skipping import SKIP

if TYPE_CHECKING:
    from aiodag.worker.batches import Batcher
    from aiodag.worker.figures import Timesheet
    from aiodag.worker.runs import Run

_QUICK_SECONDS = 50e-6
_BACKLOG_BYTES = 32 << 20


class Outlet(Meter):
    """An edge that leaves a call."""

    def __init__(self, edge: Edge, packer: Packer, way: Way | None) -> None:
        self.number = edge.number
        self.store = edge.store
        self.pick = edge.picker()
        self.receiver = edge.receiver
        self.by_reference = edge.receiver == edge.sender
        self.packer = packer
        self.bytes = 0
        self.way = way
        """What stands in for the link, if the edge has a transport of its own."""
        self.backlogs: dict[Link, list[int]] = defaultdict(list)
        """The sizes of the large values that each of the receiver's replicas is too busy to take."""


class Step:
    """One call, ready to run."""

    def __init__(self, call: Call, method: Callable[..., Any], timesheet: Timesheet) -> None:
        self.call = call
        self._timesheet = timesheet
        self.bit = 1 << call.number
        self.needs = sum(1 << source for source in call.needs)
        self.maps = bool(call.maps)
        self.is_coroutine = call.kind is Kind.ASYNC
        self.plain = call.kind is Kind.DEF and not call.maps
        """Whether it runs without a task."""
        self.invoke = _invoker(call, _as_arguments if call.batching else method)
        """Calls the method with a request's values. For a batched one, it only gives the arguments."""
        self.batcher: Batcher | None = None
        self.skipped_by = call.skipped_by
        self.fresh_constants = {slot: each for slot, each in call.constants.items() if not is_immutable(each)}
        """Constants that a method could change, so that each request needs its own copy."""
        self.needs_preparing = bool(self.fresh_constants or call.states)
        self.hints = [hint for hint in call.hints if hint.checks]
        self.is_checked = bool(self.hints or call.returns)
        self.outlets: list[Outlet] = []
        self.stream_outlets: list[Outlet] = []
        self.last_uses: tuple[int, ...] = ()
        """Slots that no later call reads."""
        self.congested = False
        self.held: deque[Run] = deque()
        """Requests that wait for the congestion to clear."""
        self.quick = False
        self.calls = 0
        self.errors = 0
        self.seconds = 0.0
        self.wait_seconds = 0.0
        self.batches = 0

    def record(self, run: Run, started: float) -> None:
        """Its method has just returned, raised or given an item."""
        seconds = perf_counter() - started
        self.seconds += seconds
        self.quick = quick = seconds < _QUICK_SECONDS
        if not quick or self._timesheet.recordings:
            self._timesheet.note(self.call.name, [run], started, started + seconds)

    def count_error(self, run: Run, error: BaseException) -> None:
        self.errors += 1
        self.quick = False
        run.failure = (self, type(error).__name__)

    def is_skipped(self, values: dict[int, Any]) -> bool:
        for slot in self.skipped_by:  # noqa: SIM110 (`any` is slower)
            if values[slot] is SKIP:
                return True
        return False

    def take_figures(self) -> tuple[int, int, float, float, int]:
        figures = (self.calls, self.errors, self.seconds, self.wait_seconds, self.batches)
        self.calls, self.errors, self.seconds, self.wait_seconds, self.batches = 0, 0, 0.0, 0.0, 0
        return figures

    def check(self, value: Any) -> None:
        if (count := self.call.returns) and value is not SKIP:
            if not isinstance(value, tuple | list):
                raise NodeError(f"{self.call.name} has num_returns={count}, but returned {type(value).__name__}")
            if len(value) != count:
                raise NodeError(f"{self.call.name} has num_returns={count}, but returned {len(value)} values")
        for hint in self.hints:
            if mismatch := hint.mismatch(value):
                raise NodeError(f"{self.call.name} gave {mismatch}")

    def capture_item(self, item: Any, for_later: bool = False) -> list[Any]:
        """What to put on each stream outlet: the parts, packed if they leave this actor."""
        if self.is_checked:
            self.check(item)
        captured = []
        for outlet in self.stream_outlets:
            parts = outlet.pick(item)
            try:
                packed = None if outlet.by_reference else outlet.packer.pack(parts)
                captured.append(parts if packed is None else detach(packed) if for_later else packed)
            except Exception as error:
                raise unsendable(f"an item of {self.call.name}", parts, error) from error
        return captured

    def weigh_backlogs(self) -> None:
        # One value may always wait, so that making huge ones overlaps with reading them.
        self.congested = any(
            len(sizes) > 1 and sum(sizes) > _BACKLOG_BYTES for each in self.outlets for sizes in each.backlogs.values()
        )


def _as_arguments(*args: Any, **kwargs: Any) -> Any:
    return args, kwargs


def _invoker(call: Call, method: Callable[..., Any]) -> Callable[[dict[int, Any]], Any]:
    """A function that calls `method` with a request's values."""
    args, kwargs = call.args, call.kwargs
    if not all(isinstance(template, int) for template in (*args, *kwargs.values())):
        return lambda values: method(
            *[fill(template, values) for template in args],
            **{keyword: fill(template, values) for keyword, template in kwargs.items()},
        )
    slots: tuple[Any, ...] = (*args, *kwargs.values())
    if len(args) == 1 and not kwargs:
        (slot,) = slots
        return lambda values: method(values[slot])
    pick: Callable[[Any], Any] = itemgetter(*args) if len(args) > 1 else lambda values: [values[s] for s in args]
    if not kwargs:
        return lambda values: method(*pick(values))
    keywords: tuple[tuple[str, Any], ...] = tuple(kwargs.items())
    return lambda values: method(*pick(values), **{keyword: values[slot] for keyword, slot in keywords})


def mark_last_uses(steps: list[Step]) -> None:
    """Lets a long chain on one actor drop each value as soon as it has been read."""
    # A call that maps a stream starts out of turn, so what it reads stays until the request ends.
    needed = {slot for step in steps if step.maps for slot in step.call.slots}
    for step in reversed(steps):
        if step is not steps[-1]:
            step.last_uses = tuple(step.call.slots - needed)
        needed |= step.call.slots
