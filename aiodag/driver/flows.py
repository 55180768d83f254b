"""Runs a flow's calls, each as a task of the calling process."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from aiodag.channels.channel import Inbox, SizedWriter
from aiodag.channels.failures import can_be_raised, summarize, unsendable
from aiodag.channels.values import Packer, size_of, unpack
from aiodag.compiler.plan import FlowPlan
from aiodag.driver.requests import Request
from aiodag.errors import NodeError

_TURN_SECONDS = 1e-3
"""How long a generator that never awaits may keep the loop."""

_running: contextvars.ContextVar[FlowRequest | None] = contextvars.ContextVar("aiodag_flow", default=None)


class OpenFlow:
    def __init__(self, plan: FlowPlan, graphs: Mapping[str, Any]) -> None:
        self.plan = plan
        self._graphs = graphs
        self._names = [name for name in plan.flow.signature.parameters if name not in graphs]
        self._packer = Packer()

    def new_request(self) -> FlowRequest:
        return FlowRequest(self)

    def drop_states(self, sequence: int) -> None:
        """States belong to the sequences that the flow's body opens."""

    def adopt(self, inner: Request) -> None:
        """A request to one of the flow's graphs belongs to the call of the flow that made it."""
        if (owner := _running.get()) and owner.flow is self and not owner.settled:
            inner.id = owner.id
            owner.inner[inner] = None
            inner.on_release += (owner.on_inner_release,)

    def copy(self, value: Any, what: str) -> tuple[Any, int]:
        """The copy, and its size in bytes."""
        if type(value) in (str, bytes):
            return value, len(value)
        try:
            return unpack(payload := self._packer.snapshot(value)), size_of(payload)
        except Exception as error:
            raise unsendable(f"{what} of the flow {self.plan.flow.name}", [value], error) from error

    def invoke(self, values: Sequence[Any]) -> Any:
        flow = self.plan.flow
        arguments = {**self._graphs, **dict(zip(self._names, values, strict=True))}
        bound = inspect.BoundArguments(flow.signature, arguments)
        return flow.function(*bound.args, **bound.kwargs)


class FlowRequest(Request):
    _writer: SizedWriter | None = None

    def __init__(self, flow: OpenFlow) -> None:
        self.flow = flow
        self.inner: dict[Request, None] = {}
        """Its requests to the flow's graphs that have not been released, oldest first."""
        self._has_failed = False
        # Now, because a queued request is started by whichever one ends before it.
        self._context = contextvars.copy_context()

    def open_inbox(self) -> Inbox:
        self._writer = SizedWriter()
        return self._writer.inbox

    def is_stalled(self) -> bool:
        return self._writer is not None and self._writer.full

    def capture(self, values: Sequence[Any], starts_now: bool) -> None:
        self._values = [
            value if value is each.default else self.flow.copy(value, f"the input {each.name}")[0]
            for each, value in zip(self.flow.plan.inputs, values, strict=True)
        ]

    def start(self) -> None:
        self._task = asyncio.create_task(self._run(), name=self.flow.plan.flow.name, context=self._context)
        self._task.add_done_callback(self._on_done)

    def halt(self) -> None:
        self._task.cancel()

    async def _run(self) -> Any:
        _running.set(self)
        call = self.flow.invoke(self._values)
        del self._values
        if not self.flow.plan.streams:
            result = await call
            if self._writer is not None:
                self._writer.put(((result,), 0))
            return result
        items = []
        give_way_at = perf_counter() + _TURN_SECONDS
        async with contextlib.aclosing(call):
            async for item in call:
                if self.settled:
                    break  # The body swallowed its cancellation.
                item, size = self.flow.copy(item, "an item")
                if self._writer is None:
                    items.append(item)
                else:
                    await self._writer.write(((item,), size))
                if perf_counter() > give_way_at:
                    await asyncio.sleep(0)
                    give_way_at = perf_counter() + _TURN_SECONDS
        return items

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is None and not self.settled:
            # Its futures may finish, but nobody is left to read its streams.
            for inner in [each for each in self.inner if each.inbox is not None]:
                inner.cancel()
            self.succeed(task.result())
        else:
            if isinstance(error, Exception) and can_be_raised(error):
                self.fail(error)
            elif error is not None:
                self.fail(NodeError(f"the flow {self.flow.plan.flow.name} raised {summarize(error)}"))
            for inner in [*reversed(self.inner)]:
                inner.cancel()
            self._has_failed = True
            self._release_if_alone()
        del self._task

    def on_inner_release(self, inner: Request) -> None:
        del self.inner[inner]
        self._release_if_alone()

    def _release_if_alone(self) -> None:
        if self._has_failed and not self.inner:
            self.release()
