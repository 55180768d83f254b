"""Makes a request for each item of a call that is spread, and passes the results on in the order of their items."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from aiodag.compiler.program import Call
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.client_calls import Attempt, Producer
from aiodag.driver.requests.request import Request
from aiodag.errors import ClosedError
from aiodag.graph.skipping import SKIP
from aiodag.scheduling import inner_group
from aiodag.serialization.values import size_of
from aiodag.transport.streams import BROKEN_OFF, CAPACITY, CREDIT_BYTES, FINISHED, SKIPPED, BrokenOff, Skipped


class SpreadCall(Producer):
    def __init__(self, attempt: Attempt, call: Call, client: BaseClient) -> None:
        """`client` is that of the graph for one item."""
        super().__init__(attempt, call, self.stop)
        self._client = client
        self._readers = [attempt.inboxes[edge].reader() for edge in call.maps]
        self._slots = call.varying_slots
        self._waiting: deque[Request | None] = deque()
        """These items' results have not been passed on yet. None stands for a skipped item."""
        self._unreleased: dict[Request, None] = {}
        self._changed = asyncio.Event()
        self._measured = self._largest = 0
        """The sizes of this many items' results are known, and the largest item or result had this many bytes."""
        self._shared_bytes = 0
        """The call's other arguments have this size. They go with every item."""
        self._is_wanted, self._is_at_work = True, False

    def start(self) -> None:
        self.begin()
        context = self.attempt.request.user_context.copy()
        self.task = asyncio.create_task(self._run(), name=f"aiodag spreading {self.call.name}", context=context)
        self._client.tasks.add(self.task)
        self.task.add_done_callback(self._client.tasks.discard)

    def stop(self) -> None:
        """`task` ends once no actor holds any of its items."""
        self._is_wanted = False
        if self._is_at_work and self.task is not asyncio.current_task(self._client.loop):
            self._is_at_work = False
            self.task.cancel()

    async def _run(self) -> None:
        ending: int | Exception = FINISHED
        try:
            if self._is_wanted:
                self._is_at_work = True
                await self._pass_on_results()
        except Skipped:
            ending = SKIPPED
        except BrokenOff:
            ending = BROKEN_OFF
        except asyncio.CancelledError:
            if self._is_wanted:
                raise
        except Exception as error:
            ending = error
        self._is_at_work = False
        for request in reversed(list(self._unreleased)):
            request.fail(ClosedError("the request was cancelled"))
        self._waiting.clear()
        for reader in self._readers:
            reader.leave()
        self.fail(ending) if isinstance(ending, Exception) else self.end_stream(ending)
        del ending
        while self._unreleased:
            await self._wait()
        self.finish()

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _pass_on_results(self) -> None:
        attempt, sent_bytes = self.attempt, self.attempt.graph.sent_bytes
        while not self.call.needs <= attempt.ended_sources[self.call.number]:
            attempt.changed.clear()
            await attempt.changed.wait()
        sending = asyncio.create_task(self._send_items())
        try:
            while self._is_wanted and (self._waiting or not sending.done()):
                if not self._waiting:
                    await self._wait()
                    continue
                request = self._waiting[0]
                async for (result,) in request.items_reader if request else _skipped():
                    before = sum(sent_bytes.values())
                    is_full = self.put(result)
                    self._largest = max(self._largest, sum(sent_bytes.values()) - before)
                    del result
                    if not self._is_wanted:
                        return
                    if is_full:
                        await self.wait_for_room()
                self._waiting.popleft()
                self._measured += request is None or self.call.kind.yields
                self._changed.set()
            if self._is_wanted and (error := sending.result()):
                raise error
        finally:
            sending.cancel()

    def _has_room(self) -> bool:
        """Every replica may have two batches. As sizes become known, the others may go further past a slow item."""
        size = self.call.batching.max_size if self.call.batching else 1
        least = 2 * size * max(self._client.table.router.replicas(0), 1)
        size_of_one = max(self._largest, self._shared_bytes, 1)
        grown = min(least + self._measured, max(CAPACITY, 4 * least), CREDIT_BYTES // size_of_one)
        return len(self._waiting) < max(least, grown)

    async def _send_items(self) -> BaseException | None:
        """Gives what the stream was broken off with."""
        values, edges = self.attempt.values, self.attempt.plan.edges
        try:
            if shared := [values[slot] for slot in self._slots if slot in values]:
                self._shared_bytes = size_of(self.attempt.packer.snapshot(shared))
            while True:
                # All are finished first, because the next item of one stream may be waiting for room on another.
                for reader in self._readers:
                    reader.finish_item()
                while not self._has_room():
                    await self._wait()
                for reader in self._readers:
                    if not await reader.wait():
                        return None
                for reader, edge in zip(self._readers, self.call.maps, strict=True):
                    self._largest = max(self._largest, reader.entries[0].cost)
                    edges[edge].store(reader.take(), values)
                is_skipped = any(values[slot] is SKIP for slot in self.call.skipped_by)
                self._waiting.append(None if is_skipped else self._submit([values[slot] for slot in self._slots]))
                self._changed.set()
        except (Exception, Skipped) as error:
            return error.with_traceback(None)
        finally:
            self._changed.set()

    def _submit(self, arguments: list[Any]) -> Request:
        request, owner = self._client.new_request(), self.attempt.request
        request.group = inner_group(owner.group, owner.number, bool(self._unreleased))
        request.on_release += (self._on_release,)
        request.open_stream()
        self._unreleased[request] = None
        self._client.submit(request, arguments, {})
        request.name = owner.name
        return request

    def _on_release(self, request: Request) -> None:
        del self._unreleased[request]
        if not self.call.kind.yields:
            self._measured, self._largest = self._measured + 1, max(self._largest, request.result_bytes)
        self._changed.set()


async def _skipped() -> Any:
    yield (SKIP,)
