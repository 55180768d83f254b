"""Runs the calls that need a task. This module is not compiled, because its coroutines run the user's code."""

from __future__ import annotations

import asyncio
import functools
from contextvars import ContextVar
from typing import Any

from aiodag.graph.skipping import SKIP
from aiodag.transport.streams import Reader, Skipped
from aiodag.worker.engine.activity import Activity
from aiodag.worker.engine.ops import Op, cancel_other
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.table import ACTIVE
from aiodag.worker.engine.whole import WholeStream

current_call: ContextVar[tuple[Op, Run, Activity] | None] = ContextVar("aiodag_call", default=None)
"""It is set in the task of each call."""


class CoroutineOp(Op):
    """An `async def` runs in a task. So do collective ops and barriers, whose methods are aiodag's own."""

    def run(self, run: Run) -> None:
        if self.call.skipped_by and run.phase is ACTIVE and self.is_skipped(run) and not self.call.streams:
            self.skip(run)
        else:
            has_had_turn = bool(run.group or self.scheduler.queues.priorities)
            self.scheduler.spawn(self._serve(run, has_had_turn), self)

    async def _serve(self, run: Run, has_had_turn: bool) -> None:
        if has_had_turn:
            self.scheduler.check_links(self.is_quick)
        elif turn := self.turn_for(run):
            await turn
        # The call begins only now, or a `def` that was bound later could start before this task has.
        if (activity := self.begin(run)) is None:
            return
        token = current_call.set((self, run, activity))
        run.cancellers += (cancel := functools.partial(cancel_other, asyncio.current_task()),)
        try:
            if not self.call.maps:
                self.wait_seconds += activity.started - activity.ready_at
            values, readers = self._arguments(run, activity)
            try:
                await self.call_method(run, activity, values)
            except Skipped:
                activity.result = SKIP
            for reader in readers:
                reader.leave()
        except BaseException as error:
            self.finish(run, activity, error)
        else:
            self.finish(run, activity)
        finally:
            current_call.reset(token)
            run.cancellers = tuple(each for each in run.cancellers if each is not cancel)
            del cancel
            if len(self.scheduler.tasks) > 1:  # Any other task may block the loop before its next turn.
                self.reactor.set_flush_timer()

    def _arguments(self, run: Run, activity: Activity) -> tuple[dict[int, Any], list[Reader]]:
        call, graph = self.call, self.graph
        if self.needs_preparing:
            self.prepare(run)
        values = activity.arguments = {slot: run.values[slot] for slot in call.slots if slot in run.values}
        readers = graph.streams_of(run).readers[call.number] if call.maps or call.wholes else []
        for index, whole in enumerate(call.wholes):
            source = graph.program.source_names[graph.edges[whole.edge].source]
            values[whole.slot] = WholeStream(readers[index], whole.part, self, run, activity, source)
        for slot in self.last_uses:
            run.values.pop(slot, None)
        return values, readers

    async def call_method(self, run: Run, activity: Activity, values: dict[int, Any]) -> None:
        self.calls += 1
        try:
            activity.result = await self.invoke(values)
        finally:
            self.record(run, activity.started)
