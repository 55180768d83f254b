"""These are the steps that a call which makes a stream takes for each item, between its awaits."""

from __future__ import annotations

import asyncio
from typing import Any, Final

from mypy_extensions import mypyc_attr

from aiodag.clock import perf_counter
from aiodag.graph.skipping import SKIP
from aiodag.serialization.failures import unsendable
from aiodag.serialization.values import Large, detach
from aiodag.transport import handover
from aiodag.transport.reactor import TURN_SECONDS
from aiodag.worker.engine.activity import Activity
from aiodag.worker.engine.ops import Op
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.table import ACTIVE

EXHAUSTED: Final = object()


@mypyc_attr(allow_interpreted_subclasses=True)
class ItemSteps:
    def __init__(self, op: Op, run: Run, activity: Activity, values: dict[int, Any]) -> None:
        streams = op.graph.streams_of(run)
        self._op = op
        self._run = run
        self._activity = activity
        self._values = values
        self._outputs = op.item_outputs
        self._readers = streams.readers[op.call.number] if op.maps else []
        self._slots = [op.graph.edges[edge].slots for edge in op.call.maps]
        """Each reader's items go to these."""
        self._writers = [streams.writers[output.number] for output in op.item_outputs]
        self._is_unread = bool(self._writers) and all(writer.has_no_readers for writer in self._writers)
        self._give_way_at = perf_counter() + TURN_SECONDS
        self._had_room_at = self._taken_at = 0.0

    def _take_item(self) -> bool:
        """Gives False unless each stream's next item is there."""
        for reader in self._readers:
            if not reader.entries:
                return False
        since = self._had_room_at
        for at, reader in enumerate(self._readers):
            parts = reader.take()
            for index, slot in enumerate(self._slots[at]):
                self._values[slot] = parts[index]
            if reader.arrived_at > since:
                since = reader.arrived_at
        self._taken_at = perf_counter()
        self._op.wait_seconds += self._taken_at - since
        return True

    def _before_user_code(self, now: float) -> float:
        """Gives the time afterwards. It reads the clock only if it has done anything, because that costs too."""
        op = self._op
        if has_worked := op.scheduler.is_check_due(now, op.is_quick):
            op.reactor.check()
        if self._run.phase is not ACTIVE or self._is_unread:
            raise asyncio.CancelledError
        if not (op.is_quick and op.reactor.has_flush_timer) and op.reactor.unflushed:
            op.flush_before_method()
            has_worked = True
        return perf_counter() if has_worked else now

    def _call_for_each(self) -> bool:
        """Calls a `def` for the item that has been taken, and for those behind it. Gives True if a pause is due."""
        op, activity = self._op, self._activity
        while True:
            now = self._before_user_code(self._taken_at)
            if op.has_skip(self._values):
                activity.result = SKIP
            else:
                op.calls += 1
                activity.since = now
                try:
                    activity.result = op.invoke(self._values)
                finally:
                    activity.since = 0.0
                    now = op.record(self._run, now)
            if self._put_result(now):
                return True
            if not self._take_item():
                return False

    def _put_until_pause(self, items: Any) -> bool:
        """Puts a plain generator's items. Gives False once there are no more."""
        now = perf_counter()
        while True:
            self._activity.since = now
            try:
                item = next(items, EXHAUSTED)
            finally:
                self._activity.since = 0.0
                now = self._op.record(self._run, now)
            if item is EXHAUSTED:
                return False
            if self._put(self._capture(item), now):
                return True
            now = self._before_user_code(perf_counter())

    def _capture(self, item: Any, for_later: bool = False) -> list[Any]:
        """Gives what to write on each edge: the parts that it carries, which are packed if they leave this actor."""
        if self._op.is_checked:
            self._op.check(item)
        captured: list[Any] = []
        for output in self._outputs:
            parts: Any = (item,) if output.pick is None else output.pick(item)
            try:
                if (sender := self._run.senders.get(output.number)) is None:
                    captured.append(parts)
                else:
                    captured.append(detach(sender.packer.pack(parts)) if for_later else sender.packer.pack(parts))
            except Exception as error:
                raise unsendable(f"an item of {self._op.call.name}", parts, error) from error
        return captured

    def _put_result(self, now: float) -> bool:
        """Does what `_put` does, for the result that the activity holds. Its buffers may be handed on."""
        captured = self._capture(self._activity.result)
        for each in captured:
            if type(each) is Large:
                self._claim(captured)
                break
        is_pause_due = self._put(captured, now)
        self._activity.result = None
        return is_pause_due

    def _claim(self, captured: list[Any]) -> None:
        """Lets go of the item and its result, if that may let a buffer be handed on."""
        values, slots = self._values, [slot for each in self._slots for slot in each]
        shared = self._op.reactor.shared_memory
        if handover.claim(shared, captured, [self._activity.result, *[values[slot] for slot in slots]]):
            self._activity.result = None
            for slot in slots:
                del values[slot]
            for reader in self._readers:
                if not reader.by_reference:
                    reader.finish_item()

    def _put(self, captured: list[Any], now: float) -> bool:
        """Gives True if a pause is due. Every reader has its copy by then, so other code may change the item."""
        if self._run.phase is not ACTIVE:
            raise asyncio.CancelledError  # The method swallowed its cancellation.
        is_full = False
        for at, writer in enumerate(self._writers):
            is_full |= writer.put(captured[at])
        if not self._op.reactor.has_flush_timer and len(self._op.scheduler.tasks) > 1:
            self._op.reactor.set_flush_timer()  # Any other task may block the loop before its next turn.
        return is_full or now > self._give_way_at
