"""Runs the calls that make a stream: generators, and methods that are called for each item of another stream.

This module is not compiled, because its coroutines run the user's code. `ItemSteps` does their work for each item.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from aiodag.clock import perf_counter
from aiodag.compiler.program import Call
from aiodag.graph.functions import Kind
from aiodag.graph.skipping import SKIP
from aiodag.transport.reactor import TURN_SECONDS
from aiodag.transport.streams import BROKEN_OFF, FINISHED, SKIPPED, BrokenOff, Skipped
from aiodag.worker.engine.activity import Activity
from aiodag.worker.engine.batcher import Batcher, Entry
from aiodag.worker.engine.coroutine_ops import CoroutineOp
from aiodag.worker.engine.graphs import LoadedGraph
from aiodag.worker.engine.items import EXHAUSTED, ItemSteps
from aiodag.worker.engine.ops import cancel_other
from aiodag.worker.engine.runs import Run
from aiodag.worker.engine.table import ACTIVE


class StreamOp(CoroutineOp):
    def __init__(self, call: Call, graph: LoadedGraph, method: Callable[..., Any], batcher: Batcher | None) -> None:
        super().__init__(call, graph, method)
        self.batcher = batcher
        sources = (graph.program.source_names[graph.edges[edge].source] for edge in call.maps)
        self.item_wait = f"an item of {' and '.join(sources)}"

    async def call_method(self, run: Run, activity: Activity, values: dict[int, Any]) -> None:
        activity.since = 0.0
        await _StreamCall(self, run, activity, values).produce()

    def on_error(self, run: Run, error: BaseException) -> str | None:
        """It also breaks the call's own streams. A BrokenOff has been reported already, by the call that failed."""
        failure = None if isinstance(error, BrokenOff) else super().on_error(run, error)
        for output in self.item_outputs if run.phase is ACTIVE else ():
            self.graph.streams_of(run).writers[output.number].end(BROKEN_OFF)
        return failure


class _StreamCall(ItemSteps):
    _op: StreamOp

    async def produce(self) -> None:
        task, ending = asyncio.current_task(), FINISHED

        def stop_if_unread() -> None:
            if not self._is_unread and all(writer.has_no_readers for writer in self._writers):
                self._is_unread = True
                if self._run.phase is ACTIVE:
                    cancel_other(task)

        for writer in self._writers:
            writer.on_readers_closed = stop_if_unread
            writer.begin()
        try:
            if not self._readers and self._op.has_skip(self._values):
                raise Skipped
            if not self._is_unread:
                await (self._map() if self._readers else self._generate())
        except Skipped:
            ending = SKIPPED
        except asyncio.CancelledError:
            if not self._is_unread:
                raise
        finally:
            for writer in self._writers:
                writer.on_readers_closed = None
        for writer in self._writers if self._run.phase is ACTIVE else ():
            writer.end(ending)

    async def _map(self) -> None:
        op, run, values, activity = self._op, self._run, self._values, self._activity
        if op.call.batching and not any(reader.by_reference for reader in self._readers):
            await self._map_ahead(op.call.batching.max_size)
            return
        yields, is_async = op.call.kind.yields, op.call.kind.is_async
        # Each `await` costs as much as a quick method, so there is one only where there is something to wait for.
        while self._take_item() or await self._read_item():
            if not (yields or is_async or op.batcher):
                if self._call_for_each():
                    await self._pause()
                continue
            self._before_user_code(perf_counter())
            if op.skipped_by and op.has_skip(values):
                is_pause_due = self._put(self._capture(SKIP), perf_counter())
            elif op.batcher:
                is_pause_due = self._put(_result_of(await self._join_batch()), perf_counter())
            elif yields:
                await self._generate()
                is_pause_due = perf_counter() > self._give_way_at  # It may have yielded nothing.
            else:
                op.calls += 1
                started = activity.since = perf_counter()
                try:
                    activity.result = await op.invoke(values)
                finally:
                    activity.since = 0.0
                    op.record(run, started)
                is_pause_due = self._put_result(perf_counter())
            if is_pause_due:
                await self._pause()

    async def _read_item(self) -> bool:
        if self._is_unread:
            return False  # The method swallowed its cancellation.
        self._activity.idle = self._op.item_wait
        # All are finished first, because the next item of one stream may be waiting for room on another.
        for reader in self._readers:
            reader.finish_item()
        for reader in self._readers:
            if not await reader.wait():
                return False
        if not self._op.batcher and (turn := self._op.turn_for(self._run)):
            self._activity.idle = "its turn"
            await turn
        return self._take_item()

    def _join_batch(self) -> asyncio.Future[Any]:
        op, run = self._op, self._run
        assert op.batcher is not None
        # The result is captured at once, because another batch may reuse its memory before the stream has room for it.
        entry = Entry(op, run, op.reactor.loop.create_future(), lambda item: self._capture(item, for_later=True))
        entry.arguments = op.invoke(self._values)
        # The next item of a stream on this actor cannot come until this one has run, so it waits for no others.
        entry.may_wait = not any(reader.by_reference for reader in self._readers)
        op.batcher.add(entry)
        assert entry.future is not None
        return entry.future

    async def _map_ahead(self, count: int) -> None:
        """Up to `count` items wait for their results at once, so that they can share a batch."""
        results: asyncio.Queue[Any] = asyncio.Queue()
        room = asyncio.Semaphore(count)

        async def read_ahead() -> None:
            try:
                while await room.acquire() and await self._read_item():
                    results.put_nowait(SKIP if self._op.has_skip(self._values) else self._join_batch())
                results.put_nowait(EXHAUSTED)
            except (Exception, Skipped) as error:
                results.put_nowait(error)

        reading = asyncio.create_task(read_ahead())
        try:
            while (result := await results.get()) is not EXHAUSTED:
                is_batched = asyncio.isfuture(result)
                captured = _result_of(await result) if is_batched else self._capture(_result_of(result))
                if self._put(captured, perf_counter()):
                    await self._pause()
                room.release()
                if self._is_unread:
                    raise asyncio.CancelledError
        finally:
            reading.cancel()
            while not results.empty():
                if asyncio.isfuture(left := results.get_nowait()):
                    left.cancel()

    async def _generate(self) -> None:
        op, run, activity = self._op, self._run, self._activity
        op.calls += 1
        is_async = op.call.kind is Kind.ASYNC_GENERATOR
        activity.since = perf_counter()
        items = op.invoke(self._values)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(setattr, activity, "since", 0.0)
            if is_async:
                stack.push_async_callback(items.aclose)
            elif hasattr(items := iter(items), "close"):
                stack.callback(items.close)
            # A generator's clean-up is user code too, which `call_timeout` covers.
            stack.callback(lambda: setattr(activity, "since", perf_counter()))
            while not is_async and self._put_until_pause(items):
                await self._pause()
                self._before_user_code(perf_counter())
            while is_async:
                started = activity.since = perf_counter()
                try:
                    item = await anext(items, EXHAUSTED)
                finally:
                    activity.since = 0.0
                    op.record(run, started)
                if item is EXHAUSTED:
                    return
                if self._put(self._capture(item), perf_counter()):
                    await self._pause()
                self._before_user_code(perf_counter())

    async def _pause(self) -> None:
        for writer in self._writers:
            if writer.full:
                self._activity.idle = "its stream to be read"
                await writer.wait_for_room()
                self._activity.idle = "its turn"
                self._had_room_at = perf_counter()
                self._give_way_at = self._had_room_at + TURN_SECONDS
        if perf_counter() > self._give_way_at:
            await asyncio.sleep(0)
            self._give_way_at = perf_counter() + TURN_SECONDS
        if not self._op.batcher and (turn := self._op.turn_for(self._run)):
            await turn
            self._give_way_at = perf_counter() + TURN_SECONDS


def _result_of(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
