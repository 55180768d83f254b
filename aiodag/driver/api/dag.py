"""A Dag is a compiled graph or flow. Users open it, send it requests, and close it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

from aiodag.compiler.plan import FlowPlan, GraphPlan, Plan
from aiodag.compiler.planner import make_plan
from aiodag.concurrency import all_or_none
from aiodag.controller import inspection
from aiodag.controller.deployment import Deployment
from aiodag.controller.pool import Lease
from aiodag.driver.api.options import Options
from aiodag.driver.api.sequences import Sequence
from aiodag.driver.api.stats import Stats, read_stats
from aiodag.driver.api.streams import Stream
from aiodag.driver.requests.calls import RemoteCalls
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.flows import FlowClient
from aiodag.driver.requests.graph_client import GraphClient, on_frame
from aiodag.driver.requests.phases import RELEASED
from aiodag.driver.requests.request import Request
from aiodag.errors import ClosedError, GraphError, OverloadedError
from aiodag.graph.actors import Method
from aiodag.ray_interop import dags
from aiodag.ray_interop.actors import AttachedActor

_CLEAN_UP_SECONDS = 2.0
"""Cancelled flows may take this long to end before their graphs stop."""

_closing: set[asyncio.Task[None]] = set()
"""The loop holds its tasks only weakly."""


def plan(graph: Any) -> Plan:
    """Gives what `compile` would run, and starts nothing. `str()` and `.mermaid()` draw it."""
    return graph.plan if isinstance(graph, Dag) else compile(graph).plan


def compile(
    graph_or_flow: Any,
    *,
    launcher: str = "auto",
    max_inflight: int = 256,
    max_queued: int | None = None,
    retries: int = 0,
    ordered: bool = False,
    call_timeout: float | None = None,
) -> Dag:
    """Checks a graph or a flow. Awaiting the result, or entering it with `async with`, starts its actors."""
    if dags.is_ray_graph(graph_or_flow):
        graph_or_flow, ordered = dags.convert(graph_or_flow), True
    options = Options(launcher, max_inflight, max_queued, retries, ordered, call_timeout)
    planned = make_plan(graph_or_flow, ordered=bool(ordered))
    if any(isinstance(actor, AttachedActor) for actor in planned.actors):
        if launcher not in ("auto", "ray"):
            raise GraphError(f'the graph holds Ray actors, so its launcher must be "ray" or "auto", not {launcher!r}')
        options = dataclasses.replace(options, launcher="ray")
    return Dag(planned, options)


class _State(enum.Enum):
    CLOSED = enum.auto()
    OPENING = enum.auto()
    OPEN = enum.auto()
    DRAINING = enum.auto()
    """It takes no new requests, and lets the others end."""
    STOPPING = enum.auto()


_OPEN = _State.OPEN


class Dag:
    """`aiodag.compile` makes it. While it is open, it belongs to the loop that opened it.

    One that is dropped while it is open closes itself, once its requests have ended.
    """

    _client: BaseClient
    _calls: RemoteCalls
    _stopping: asyncio.Task[None]

    def __init__(self, plan: Plan, options: Options, on_submit: Callable[[Request], None] | None = None) -> None:
        self.plan = plan
        self.options = options
        """They are read when it opens."""
        self._on_submit = on_submit
        self._state = _State.CLOSED
        self._loop: asyncio.AbstractEventLoop | None = None
        self._opened = asyncio.Event()
        self._graphs: dict[str, Dag] = {}
        """A flow keeps its graphs here."""
        self._is_recording = False

    @property
    def is_open(self) -> bool:
        return self._state is _OPEN

    @property
    def is_full(self) -> bool:
        """Says whether a request made now would fail with OverloadedError."""
        if self._loop is None or ((table := self._client.table).room > 0 and table.is_ready):
            return False
        return table.is_full

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        while self._state is _State.OPENING:
            await self._opened.wait()
        if self._state in (_State.DRAINING, _State.STOPPING):
            raise ClosedError("the graph is closing")
        if self._state is _State.CLOSED:
            self._state, self._opened = _State.OPENING, asyncio.Event()
            try:
                await self._open()
                self._state, self._loop = _OPEN, asyncio.get_running_loop()
            except BaseException:
                self._state = _State.CLOSED
                raise
            finally:
                self._opened.set()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            await self._stop(cancel=True)
            return
        if self.is_open:
            self._client.cancel_left_streams()
        await self.close()

    async def _open(self) -> None:
        options, plan = self.options, self.plan
        graphs: dict[str, Dag] = {}
        limits = {"max_inflight": options.max_inflight, "max_queued": options.max_queued}
        client: BaseClient
        async with contextlib.AsyncExitStack() as stack:
            lease = Lease(options.launcher, on_frame)
            stack.push_async_callback(lease.release)
            directory = await lease.take(plan)
            calls = RemoteCalls(lease.pool, directory, options.call_timeout)
            stack.push_async_callback(calls.close)
            if isinstance(plan, FlowPlan):
                client = FlowClient(plan, graphs, self._on_submit, **limits)
                inner = Options(lease.pool.launcher_name, retries=options.retries, call_timeout=options.call_timeout)
                graphs |= {name: Dag(each, inner, client.adopt) for name, each in plan.graphs.items()}
                # It is no method, which would tie this object to itself, and keep it open until the next collection.
                stack.push_async_callback(lambda: all_or_none(each.close(0) for each in graphs.values()))
                await all_or_none(each.__aenter__() for each in graphs.values())
            else:
                assert isinstance(plan, GraphPlan)
                deployment = Deployment(plan, lease.pool, directory, options.call_timeout, is_call=False)
                client = GraphClient(deployment, self._on_submit, retries=options.retries, **limits)
                stack.push_async_callback(client.close)
                await deployment.open()
            self._resources = stack.pop_all()
        self._client, self._calls, self._graphs = client, calls, graphs
        self._directory, self._launcher = directory, lease.pool.launcher

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            if self._loop is None:
                raise ClosedError("the graph is not open: use `async with aiodag.compile(...) as dag`")
            raise RuntimeError("a compiled graph can be used only on the event loop that opened it")

    def execute(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Copies the arguments, and gives a future of the result. Cancelling the future cancels the request."""
        if asyncio.get_running_loop() is not self._loop:
            self._check_loop()
        return self._client.submit(self._client.new_request(), self.plan.inputs.match(args, kwargs))

    async def submit(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Waits until fewer than `max_inflight` requests run, and then does what `execute` does."""
        self._check_loop()
        self.plan.inputs.match(args, kwargs)
        await self._client.wait_for_room()
        return self.execute(*args, **kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """It is like `execute`, but gives an async iterator of the output's items."""
        self._check_loop()
        return Stream(self._client, self.plan.inputs.match(args, kwargs), None, self)

    def on_release(self, outcome: asyncio.Future[Any] | Stream, callback: Callable[[], object]) -> None:
        """Calls `callback` once no actor holds the request behind this future or stream, which may be at once.

        After a failure or a cancellation that is later than the outcome, because a running `def` is not interrupted.
        """
        request = outcome._request if isinstance(outcome, Stream) else getattr(outcome, "request", None)
        if not isinstance(request, Request):
            raise TypeError(f"on_release takes a future or a stream of a graph's, not {type(outcome).__name__}")
        if request.phase is RELEASED:
            callback()
        else:
            self._check_loop()
            loop = self._client.loop
            request.on_release += (lambda _: loop.call_soon(callback),)

    def sequence(self) -> Sequence:
        """Use it with `async with`. Its requests run one at a time, and share their `aiodag.State` objects."""
        self._check_loop()
        return Sequence(self.plan.inputs, self._client, self)

    async def call(self, method: Method, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method outside the graph and its limits. Gives a list with one result for each replica."""
        self._check_loop()
        if not isinstance(method, Method) or method.actor not in self.plan.actors:
            raise GraphError(f"call() takes a method of one of this graph's actors, not {method!r}")
        method.signature.bind(*args, **kwargs)
        if not self.is_open:
            raise ClosedError("the graph is closed")
        return await self._calls.call(method, args, kwargs)

    def stats(self) -> Stats:
        if self._loop is None:
            return Stats(0, 0, False, {}, {}, [], [])
        return read_stats(list(self._clients("")), self._calls.clients.values(), self._directory)

    def _clients(self, prefix: str) -> Iterator[tuple[str, BaseClient]]:
        yield prefix, self._client
        for name, graph in self._graphs.items():
            yield from graph._clients(f"{prefix}{name}/")

    async def record(self, seconds: float) -> dict[str, Any]:
        """Records what the actors do in the next seconds. Saved as JSON, the result opens in Perfetto."""
        self._check_loop()
        if self._is_recording:
            raise OverloadedError("this graph is being recorded already")
        self._is_recording = True
        try:
            replicas = [each for actor in self.plan.stages() for each in self._directory[actor][1]]
            return await inspection.record(replicas, seconds)
        finally:
            self._is_recording = False

    async def metrics(self) -> dict[str, list[Any]]:
        """Gives the metric families in each actor's prometheus-client registry, with `actor` and `replica` labels."""
        self._check_loop()
        # Inline actors use this process's registry.
        return {} if self._launcher.shares_memory else await inspection.collect_metrics(self._directory)

    async def close(self, timeout: float | None = None) -> None:
        """Lets admitted requests end, and then stops. Those left after `timeout` seconds fail with ClosedError."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._drain(asyncio.current_task())
        finally:
            await self._stop(cancel=False)

    async def _drain(self, closer: asyncio.Task[Any] | None) -> None:
        while self._state is _State.OPENING:
            await self._opened.wait()
        if self._state in (_OPEN, _State.DRAINING):
            self._check_loop()
            self._state = _State.DRAINING
            await self._client.drain(closer)
            for graph in self._graphs.values():
                await graph._drain(closer)
            await self._calls.drain()

    async def _stop(self, *, cancel: bool) -> None:
        if self._state in (_OPEN, _State.DRAINING):
            self._check_loop()
            self._state = _State.STOPPING
            self._client.abort(cancel=cancel)
            self._stopping = asyncio.create_task(self._release())
        if self._state is _State.STOPPING:
            await asyncio.shield(self._stopping)

    async def _release(self) -> None:
        try:
            async with self._resources:
                if isinstance(self._client, FlowClient):
                    await self._client.wait_until_empty(_CLEAN_UP_SECONDS)
        finally:
            self._state = _State.CLOSED

    def __del__(self) -> None:
        if self._state is _OPEN and self._loop is not None:
            # The collector runs at any moment and on any thread, and the loop may have closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(_close_dropped, self)


def _close_dropped(dag: Dag) -> None:
    _closing.add(task := asyncio.create_task(dag.close()))
    task.add_done_callback(_closing.discard)
