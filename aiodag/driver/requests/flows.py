"""Runs the calls of a flow, each as a task of the driver. To the request table, the driver is their only worker."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from aiodag.clock import perf_counter
from aiodag.compiler.plan import FlowPlan
from aiodag.controller.connections import CLIENT_ID
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.flow_mistakes import check_awaited, explain_misuse
from aiodag.driver.requests.futures import running_flow
from aiodag.driver.requests.live import LiveInput, Sink
from aiodag.driver.requests.phases import CANCELLING, RUNNING
from aiodag.driver.requests.request import Request
from aiodag.driver.requests.routing import Router
from aiodag.driver.requests.table import ClientTable
from aiodag.errors import ClosedError, NodeError
from aiodag.protocol.frames import Route
from aiodag.scheduling import inner_group
from aiodag.serialization.failures import can_be_raised, summarize, unsendable
from aiodag.serialization.reloading import pinned_modules
from aiodag.serialization.values import Packer, size_of, unpack
from aiodag.transport.reactor import TURN_SECONDS
from aiodag.transport.streams import Inbox, SizedWriter


class FlowClient(BaseClient):
    def __init__(
        self,
        plan: FlowPlan,
        graphs: Mapping[str, Any],
        ids: Iterator[int],
        on_submit: Callable[[Request], None] | None,
        **limits: Any,
    ) -> None:
        router = Router(0, CLIENT_ID, {}, [0])
        super().__init__(ClientTable(router, ids, perf_counter, endings=1, **limits), plan, on_submit)
        self.table.on_membership([[CLIENT_ID]], 0, {}, None)
        self.plan = plan
        self.new_request = functools.partial(FlowRequest, self)
        self._graphs = graphs
        self._names = [name for name in plan.flow.signature.parameters if name not in plan.graphs]
        self._packer = Packer()

    def adopt(self, inner: Request) -> None:
        """A request to one of the flow's graphs belongs to the call of the flow that made it."""
        if (owner := running_flow.get()) and owner.client is self and owner.phase is RUNNING:
            inner.name, inner.group = owner.name, inner_group(owner.group, owner.number, bool(owner.inner))
            owner.inner[inner] = None
            inner.on_release += (owner.on_inner_release,)

    def copy(self, value: Any, what: str) -> tuple[Any, int]:
        """Gives the copy, and its size in bytes."""
        if type(value) in (str, bytes):
            return value, len(value)
        token = pinned_modules.set(self.modules) if self.modules is not None else None
        try:
            return unpack(payload := self._packer.snapshot(value)), size_of(payload)
        except Exception as error:
            raise unsendable(f"{what} of the flow {self.plan.flow.name}", [value], error) from error
        finally:
            if token is not None:
                pinned_modules.reset(token)

    def invoke(self, values: Sequence[Any]) -> Any:
        flow = self.plan.flow
        bound = inspect.BoundArguments(flow.signature, {**self._graphs, **dict(zip(self._names, values, strict=True))})
        return flow.function(*bound.args, **bound.kwargs)


class LiveItems(Sink):
    """A flow's body gets this async iterator for a live input. A read that is cancelled loses no item."""

    def __init__(self, client: FlowClient, source: LiveInput) -> None:
        self.raised: Exception | None = None
        """The iterable has raised this. The request fails even if the body catches it, or does not read so far."""
        self._client = client
        self._writer = SizedWriter()
        self._writer.on_readers_closed = source.close
        self._reader = self._writer.inbox.reader()
        source.attach(self)

    def put(self, item: Any) -> bool:
        return self._writer.put(self._client.copy(item, "an item of a live input"))

    async def wait_for_room(self) -> None:
        await self._writer.wait_for_room()

    def end(self, error: Exception | None) -> None:
        self.raised = error
        self._writer.inbox.end(error)

    def on_closed(self) -> None:
        self._writer.inbox.end(ClosedError("the flow has ended, so its live input was cut short"))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await self._reader.read()

    async def aclose(self) -> None:
        self._reader.leave()


class FlowRequest(Request):
    def __init__(self, client: FlowClient) -> None:
        super().__init__()
        self._writer: SizedWriter | None = None
        self._task: asyncio.Task[Any] | None = None
        self._values: list[Any] = []
        self._result: Any = None
        self._live_items: list[LiveItems] = []
        self.client = client
        self.inner: dict[Request, None] = {}
        """These are its requests to the flow's graphs that have not been released, oldest first."""
        # It is copied now, because a queued request is started by whichever one ends before it.
        self._context = contextvars.copy_context()

    def fail(self, error: Exception) -> None:
        self.client.fail(self, error)

    def plan(self) -> FlowPlan:
        return self.client.plan

    def open_inbox(self) -> Inbox:
        self._writer = SizedWriter()
        return self._writer.inbox

    def is_stalled(self) -> bool:
        return self._writer is not None and self._writer.full

    def capture(self, values: Sequence[Any], sequence: object) -> None:
        self._values = [
            value if value is each.default or each.is_live else self.client.copy(value, f"the input {each.name}")[0]
            for each, value in zip(self.client.plan.inputs, values, strict=True)
        ]

    def input_at(self, key: int | str) -> Any:
        return self._values[self.client.index_of(key)]

    def start(self) -> None:
        for index, source in self.live_inputs.items():
            self._values[index] = LiveItems(self.client, source)
            self._live_items.append(self._values[index])
        self._task = asyncio.create_task(self._run(), name=self.client.plan.flow.name, context=self._context)
        self._task.add_done_callback(self._on_done)

    def stop(self, attempt: int, route: Route, workers: frozenset[int]) -> None:
        if self._task is not None:
            self._task.cancel()

    def result(self) -> Any:
        result, self._result = self._result, None
        return result

    async def _run(self) -> Any:
        running_flow.set(self)
        call = self.client.invoke(self._values)
        self._values = []
        if not self.client.plan.streams:
            result = await call
            check_awaited(result)
            if self._writer is not None:
                self._writer.put(((result,), 0))
            return result
        items = []
        give_way_at = perf_counter() + TURN_SECONDS
        async with contextlib.aclosing(call):
            async for item in call:
                if self.phase is not RUNNING:
                    break  # The body swallowed its cancellation.
                item, size = self.client.copy(item, "an item")
                if self._writer is None:
                    items.append(item)
                else:
                    await self._writer.write(((item,), size))
                if perf_counter() > give_way_at:
                    await asyncio.sleep(0)
                    give_way_at = perf_counter() + TURN_SECONDS
        return items

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        error = error or next((each.raised for each in self._live_items if each.raised), None)
        self._task, self._live_items, table = None, [], self.client.table
        if error is None and self.phase is RUNNING:
            self._result = task.result()
            table.on_ending(self)
        elif isinstance(error, Exception) and (explained := explain_misuse(self.client.plan, error)):
            table.fail(self, explained)
        elif isinstance(error, Exception) and can_be_raised(error):
            table.fail(self, error)
        elif error is not None:
            table.fail(self, NodeError(f"the flow {self.client.plan.flow.name} raised {summarize(error)}"))
        # After a success its futures may finish, but nobody is left to read its streams.
        for inner in [each for each in reversed(self.inner) if self.phase is CANCELLING or each.inbox is not None]:
            inner.cancel()
        self._release_if_idle()

    def on_inner_release(self, inner: Request) -> None:
        del self.inner[inner]
        if self._task is None:
            self._release_if_idle()

    def _release_if_idle(self) -> None:
        if not self.inner:
            for each in self.live_inputs.values():
                each.close()
            self.client.table.on_released(self, CLIENT_ID)
        self.client.perform()
