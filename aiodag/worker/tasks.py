"""Runs the calls that need a task: coroutines, generators, and methods bound to a stream."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from aiodag.channels import frames
from aiodag.channels.channel import BROKEN_OFF, FINISHED, SKIPPED, BrokenOff, Reader, Skipped, Writer
from aiodag.channels.failures import pack_failure
from aiodag.compiler.plan import Edge
from aiodag.graph.functions import Kind
from aiodag.graph.skipping import SKIP
from aiodag.logs import request_id
from aiodag.worker.barriers import current_call
from aiodag.worker.batches import Entry
from aiodag.worker.loops import run_on
from aiodag.worker.runs import Run
from aiodag.worker.steps import Step
from aiodag.worker.tags import report_span

if TYPE_CHECKING:
    from aiodag.worker.scheduler import Scheduler

_EXHAUSTED = object()


def _result_of(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class WholeStream:
    """What a method gets for `aiodag.whole(node)`."""

    def __init__(self, reader: Reader, part: int, task: CallTask, source: str) -> None:
        self._task = task
        self._wait = f"an item of {source}"
        self._reader = reader
        self._part = part

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._task.loop is not asyncio.get_running_loop():
            return await run_on(self._task.loop, self.__anext__)
        with self._task.waiting_for(self._wait):
            try:
                while (item := (await self._reader.read())[self._part]) is SKIP:
                    pass
                return item
            except BrokenOff:
                # The method must not take part of a stream for the whole, so it waits for its cancellation.
                return await asyncio.get_running_loop().create_future()

    async def aclose(self) -> None:
        if self._task.loop is not asyncio.get_running_loop():
            await run_on(self._task.loop, self.aclose)
        else:
            self._reader.leave()


class CallTask:
    def __init__(self, scheduler: Scheduler, run: Run, step: Step, turn_seconds: float) -> None:
        self._scheduler = scheduler
        self.run = run
        self._hub = scheduler.hub
        self.loop = scheduler.hub.loop
        self._step = step
        self._turn_seconds = turn_seconds
        self._give_way_at = 0.0
        self._had_room_at = 0.0
        self._readers: list[Reader] = []
        self._sources: list[tuple[Reader, Edge]] = []
        self._writers: list[Writer] = []
        self._running_since: float | None = None
        self._waits: list[str] = []
        self._deserted = False
        """Whether the call makes a stream whose readers have all left."""

    def describe(self) -> tuple[Run, Step, float | str]:
        """From any thread: since when its method runs, or what else it waits for."""
        if state := next(iter(self._waits[:1]), self._running_since):
            return self.run, self._step, state
        if any(writer.full for writer in self._writers):
            return self.run, self._step, "its stream to be read"
        sources = " and ".join(map(self._source_name, self._step.call.maps))
        return self.run, self._step, f"an item of {sources}" if sources else "its turn"

    def _source_name(self, edge: int) -> str:
        return self.run.graph.program.source_names[self.run.graph.edges[edge].source]

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Around a method's wait for other calls, which does not count towards its time limit."""
        self._waits.append(what)
        try:
            yield
        finally:
            self._running_since = self._running_since and perf_counter()
            self._waits.remove(what)

    async def serve(self, in_turn: bool) -> None:
        run, step, graph = self.run, self._step, self.run.graph
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        current_call.set(self)
        self._scheduler.calls.add(self)
        run.tasks += (task,)
        started = perf_counter()
        ready_at = run.ready_at if in_turn else started
        if run.tag is not None:
            request_id.set(run.tag.request_id)
        has_begun = False
        try:
            self._before_user_code()
            if in_turn and step.congested and not run.skips:  # It became so after this task was made.
                step.held.append(run)
                return
            if in_turn:
                # Only now, or a `def` bound later could start before this task has.
                self._scheduler.take_turn(run)
                graph.advance(run, first=True)
            has_begun = True
            if not step.maps:
                step.wait_seconds += started - ready_at
            result = await self._call()
            if not run.aborted:
                graph.emit(run, step, result)
        except BaseException as error:
            self._fail(error)
        finally:
            if has_begun and run.tag is not None:
                report_span(run, step, ready_at, started)
            self._scheduler.calls.remove(self)
            del self._task  # Its context refers to this call, and both would wait for the collector.
            run.running -= 1
            run.tasks = tuple(each for each in run.tasks if each is not task)
            if run.aborted:
                graph.release_if_settled(run)
            self._send_soon()

    def _fail(self, error: BaseException) -> None:
        """A failure on the way to the output stream follows the items before it, as it would in one process."""
        run, step, graph = self.run, self._step, self.run.graph
        if run.aborted:
            if isinstance(error, Exception):
                self._scheduler.after_error()
            return
        is_own = not isinstance(error, BrokenOff)
        if is_own:
            step.count_error(run, error)
        if is_own and not (self._writers and step.call.number in graph.program.feeders):
            graph.fail(run, error, step.call.name)
            return
        if is_own:
            graph.caller.send(frames.FAILED, graph.number, run.request, 1, pack_failure(error, step.call.name))
        for writer in self._writers:
            writer.end(BROKEN_OFF)
        self._scheduler.after_error()

    async def _call(self) -> Any:
        run, step, call = self.run, self._step, self._step.call
        if step.needs_preparing:
            run.graph.prepare(run, step)
        if call.maps or call.wholes:
            self._readers = run.streams.readers[call.number]
        values = {slot: run.values[slot] for slot in call.slots if slot in run.values}
        for whole, reader in zip(call.wholes, self._readers, strict=False):
            values[whole.slot] = WholeStream(reader, whole.part, self, self._source_name(whole.edge))
        for slot in step.last_uses:
            run.values.pop(slot, None)
        try:
            result = await (self._stream(values) if call.streams else self._await(values))
        except Skipped:
            result = SKIP
        for reader in self._readers:
            reader.leave()
        return result

    def _invoke(self, values: dict[int, Any]) -> Any:
        step = self._step
        step.calls += 1
        started = self._running_since = perf_counter()
        try:
            return step.invoke(values)
        finally:
            self._running_since = None
            step.record(self.run, started)

    async def _await(self, values: dict[int, Any]) -> Any:
        step = self._step
        step.calls += 1
        started = self._running_since = perf_counter()
        try:
            return await step.invoke(values)
        finally:
            self._running_since = None
            step.record(self.run, started)

    async def _stream(self, values: dict[int, Any]) -> None:
        step = self._step
        self._writers = [self.run.streams.writers[outlet.number] for outlet in step.stream_outlets]
        self._deserted = bool(self._writers) and all(writer.deserted for writer in self._writers)
        self._give_way_at = perf_counter() + self._turn_seconds
        for writer in self._writers:
            writer.on_deserted = self._on_deserted
            writer.begin()
        ending = FINISHED
        try:
            if not step.maps and step.is_skipped(values):
                raise Skipped
            await (self._map(values) if step.maps else self._generate(values))
        except Skipped:
            ending = SKIPPED
        except asyncio.CancelledError:
            if not self._deserted:
                raise
        finally:
            for writer in self._writers:
                writer.on_deserted = None
        if not self.run.aborted:
            for writer in self._writers:
                writer.end(ending)

    def _on_deserted(self) -> None:
        if not self._deserted and all(writer.deserted for writer in self._writers):
            self._deserted = True
            if self._task is not asyncio.current_task() and not self.run.aborted:
                self._task.cancel()

    async def _map(self, values: dict[int, Any]) -> None:
        step, edges = self._step, self.run.graph.edges
        self._sources = [(reader, edges[each]) for reader, each in zip(self._readers, step.call.maps, strict=True)]
        if step.call.batching and not any(reader.by_reference for reader in self._readers):
            await self._map_ahead(values, step.call.batching.max_size)
            return
        yields = step.call.kind.yields
        # Each `await` costs as much as a quick method, so there is one only where there is something to wait for.
        while self._take_item(values) or await self._read_item(values):
            self._before_user_code()
            if step.skipped_by and step.is_skipped(values):
                captured = step.capture_item(SKIP)
            elif step.batcher:
                captured = _result_of(await self._join_batch(values))
            elif yields:
                await self._generate(values)
                if perf_counter() > self._give_way_at:  # It may have yielded nothing.
                    await self._pause()
                continue
            else:
                captured = step.capture_item(await self._await(values) if step.is_coroutine else self._invoke(values))
            if self._put(captured):
                await self._pause()

    def _take_item(self, values: dict[int, Any]) -> bool:
        """False unless each stream's next item is there."""
        for reader, _ in self._sources:
            if not reader.entries:
                return False
        since = self._had_room_at
        for reader, edge in self._sources:
            edge.store(reader.take(), values)
            if reader.arrived_at > since:
                since = reader.arrived_at
        self._step.wait_seconds += perf_counter() - since
        return True

    async def _read_item(self, values: dict[int, Any]) -> bool:
        # All at once: the next item of one stream may be waiting for room on another.
        for reader in self._readers:
            reader.finish_item()
        for reader in self._readers:
            if not await reader.wait():
                return False
        return self._take_item(values)

    def _join_batch(self, values: dict[int, Any]) -> asyncio.Future[Any]:
        step = self._step
        assert step.batcher is not None
        entry = Entry(self.run, step, future := self.loop.create_future())
        entry.arguments = step.invoke(values)
        if any(reader.by_reference for reader in self._readers):
            entry.may_wait = False  # Its stream's next item cannot come until it has run, so it does not wait.
        step.batcher.add(entry)
        return future

    async def _map_ahead(self, values: dict[int, Any], count: int) -> None:
        """Up to `count` items wait for their results at once, so that they can share a batch."""
        results: asyncio.Queue[Any] = asyncio.Queue()
        room = asyncio.Semaphore(count)

        async def read_ahead() -> None:
            try:
                while await room.acquire() and await self._read_item(values):
                    results.put_nowait(SKIP if self._step.is_skipped(values) else self._join_batch(values))
                results.put_nowait(_EXHAUSTED)
            except (Exception, Skipped) as error:
                results.put_nowait(error)

        reading = asyncio.create_task(read_ahead())
        try:
            while (result := await results.get()) is not _EXHAUSTED:
                is_batched = asyncio.isfuture(result)
                captured = _result_of(await result) if is_batched else self._step.capture_item(_result_of(result))
                if self._put(captured):
                    await self._pause()
                room.release()
                if self._deserted:
                    raise asyncio.CancelledError
        finally:
            reading.cancel()
            while not results.empty():
                if asyncio.isfuture(left := results.get_nowait()):
                    left.cancel()

    async def _generate(self, values: dict[int, Any]) -> None:
        step = self._step
        step.calls += 1
        is_async = step.call.kind is Kind.ASYNC_GENERATOR
        items = step.invoke(values)
        async with contextlib.AsyncExitStack() as stack:
            if is_async:
                stack.push_async_callback(items.aclose)
            elif hasattr(items := iter(items), "close"):
                stack.callback(items.close)
            while True:
                started = self._running_since = perf_counter()
                try:
                    item = await anext(items, _EXHAUSTED) if is_async else next(items, _EXHAUSTED)
                finally:
                    self._running_since = None
                    step.record(self.run, started)
                if item is _EXHAUSTED:
                    return
                if self._put(step.capture_item(item)):
                    await self._pause()
                self._before_user_code()

    def _put(self, captured: list[Any]) -> bool:
        """True if a `_pause` is due. Every reader has its copy by then, so other code may change the item."""
        if self.run.aborted:
            raise asyncio.CancelledError  # The method swallowed its cancellation.
        is_full, at = False, 0
        for writer in self._writers:
            is_full |= writer.put(captured[at])
            at += 1  # noqa: SIM113 (`zip` and `enumerate` are slower)
        if not self._hub.has_backstop:
            self._send_soon()
        return is_full or perf_counter() > self._give_way_at

    async def _pause(self) -> None:
        for writer in self._writers:
            if writer.full:
                await writer.wait_for_room()
                self._had_room_at = perf_counter()
                self._give_way_at = self._had_room_at + self._turn_seconds
        if perf_counter() > self._give_way_at:
            await asyncio.sleep(0)
            self._give_way_at = perf_counter() + self._turn_seconds

    def _before_user_code(self) -> None:
        self._scheduler.look_for_cancellations(perf_counter(), self._step.quick)
        if self.run.aborted or self._deserted:
            raise asyncio.CancelledError
        self._scheduler.flush_before(self._step)

    def _send_soon(self) -> None:
        """Any other task may block the loop before its next turn."""
        if len(self._scheduler.tasks) > 1:
            self._hub.set_backstop()
