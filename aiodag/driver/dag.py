"""A compiled graph or flow: opening it, sending it requests, and closing it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping
from time import perf_counter
from typing import Any, Self

from aiodag.compiler.plan import FlowPlan, GraphPlan, Plan
from aiodag.compiler.planner import make_plan, plan_one_call
from aiodag.driver import prometheus, timeline
from aiodag.driver.admission import Admission
from aiodag.driver.fleet import Lease
from aiodag.driver.flows import OpenFlow
from aiodag.driver.graphs import OpenGraph
from aiodag.driver.meetings import Directory
from aiodag.driver.options import Options
from aiodag.driver.requests import Request
from aiodag.driver.sequences import Sequence
from aiodag.driver.stats import Stats, actor_stats, edge_stats, node_stats, waiting_at_entrance
from aiodag.driver.streams import Stream
from aiodag.driver.together import all_or_none
from aiodag.driver.watch import Waiting
from aiodag.errors import ClosedError, GraphError, OverloadedError
from aiodag.graph.actors import Method
from aiodag.launchers.ray import dags
from aiodag.launchers.ray.attached import AttachedActor

_CLEAN_UP_SECONDS = 2.0
"""How long cancelled flows may take to end before their graphs stop."""

_closing: set[asyncio.Task[None]] = set()
"""The loop holds its tasks only weakly."""


def plan(graph: Any) -> Plan:
    """What `compile` would run, with nothing started. `str()` and `.mermaid()` draw it."""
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
    """Check a graph or a flow. Awaiting the result, or entering it with `async with`, starts its actors."""
    if dags.is_ray_graph(graph_or_flow):
        graph_or_flow, ordered = dags.convert(graph_or_flow), True
    options = Options(launcher, max_inflight, max_queued, retries, ordered, call_timeout)
    planned = make_plan(graph_or_flow, ordered=ordered)
    if any(isinstance(actor, AttachedActor) for actor in planned.actors):
        if launcher not in ("auto", "ray"):
            raise GraphError(f'the graph holds Ray actors, so its launcher must be "ray" or "auto", not {launcher!r}')
        options = dataclasses.replace(options, launcher="ray")
    return Dag(planned, options)


class Dag:
    """Made by `aiodag.compile`. While it is open, it belongs to the loop that opened it.

    One that is dropped while it is open closes itself, once its requests have ended.
    """

    _admission: Admission
    _is_recording = False
    _lease: Lease
    _target: OpenGraph | OpenFlow

    def __init__(self, plan: Plan, options: Options, call: tuple[Directory, int] | None = None) -> None:
        """For a graph behind `call`: the actors that its barriers may name, and the replica that it calls."""
        self._call = call
        self.plan = plan
        self.options = options
        """Read when it opens."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._opening: asyncio.Event | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._graphs: dict[str, Dag] = {}
        """A flow's graphs."""
        self._calls: dict[tuple[Any, ...], Dag] = {}
        """The one-call graphs behind `call`."""

    @property
    def is_open(self) -> bool:
        return self._loop is not None and not self._admission.closing

    @property
    def is_full(self) -> bool:
        """Whether a request made now would fail with OverloadedError."""
        return self._loop is not None and self._admission.is_full

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._settle()
        if not self.is_open:
            self._opening = opening = asyncio.Event()
            try:
                await self._open()
            finally:
                self._opening = None
                opening.set()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            if self.is_open:
                self._admission.cancel_left_streams()
            await self.close()
        else:
            await self._stop(cancel=True)

    async def _settle(self) -> None:
        while self._opening is not None:
            await self._opening.wait()
        if self._loop and self._admission.closing and not (self._stopping and self._stopping.done()):
            raise ClosedError("the graph is closing")

    async def _open(self) -> None:
        options, plan = self.options, self.plan
        admission = Admission(options.max_inflight, options.max_queued)
        async with contextlib.AsyncExitStack() as stack:
            lease = Lease(options.launcher)
            stack.push_async_callback(lease.release)
            await lease.take(plan)
            self._lease, self._graphs, self._calls = lease, {}, {}
            self._directory = {actor: (name, lease.crews[actor].replicas) for actor, name in plan.actors.items()}
            # Not a method, which would tie this object to itself, and keep it open until the next collection.
            stack.push_async_callback(_stop_all, self._graphs, self._calls)
            if isinstance(plan, FlowPlan):
                self._graphs |= {name: self._inner(each) for name, each in plan.graphs.items()}
                await all_or_none(each.__aenter__() for each in self._graphs.values())
                self._target = OpenFlow(plan, self._graphs)
                for each in self._graphs.values():
                    each._admission.on_enter = self._target.adopt
            else:
                assert isinstance(plan, GraphPlan)
                directory, replica = self._call or (self._directory, None)
                self._target = OpenGraph(plan, options, lease.fleet, directory, admission, replica)
                stack.push_async_callback(self._target.close)
                await self._target.open()
            self._resources = stack.pop_all()
        self._admission, self._loop, self._stopping = admission, asyncio.get_running_loop(), None

    def _inner(self, plan: Plan, call: tuple[Directory, int] | None = None) -> Dag:
        options = Options(self._lease.fleet.launcher_name)
        if call is None:
            options = dataclasses.replace(options, retries=self.options.retries, call_timeout=self.options.call_timeout)
        return Dag(plan, options, call)

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._loop is None:
                raise ClosedError("the graph is not open: use `async with aiodag.compile(...) as dag`")
            raise RuntimeError("a compiled graph can be used only on the event loop that opened it")
        return loop

    def execute(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Copy the arguments and return a future of the result. Cancelling it cancels the request."""
        loop = self._own_loop()
        values = self.plan.inputs.match(args, kwargs)
        request = self._target.new_request()
        future = request.open_future(loop)
        self._admission.enter(request, values)
        return future

    async def submit(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Wait until fewer than `max_inflight` requests run, then `execute`."""
        self._own_loop()
        self.plan.inputs.match(args, kwargs)
        await self._admission.wait_for_room()
        if self._admission.closing:
            raise ClosedError("the graph is closed")
        future = self.execute(*args, **kwargs)
        self._admission.offer_room()
        return future

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Like `execute`, but an async iterator of the output's items."""
        self._own_loop()
        values = self.plan.inputs.match(args, kwargs)
        request = self._target.new_request()
        stream = Stream(request, self)
        self._admission.enter(request, values)
        return stream

    def on_release(self, outcome: asyncio.Future[Any] | Stream, callback: Callable[[], object]) -> None:
        """Call `callback` once no actor holds the request behind this future or stream, which may be at once.

        After a failure or a cancellation that is later than the outcome, because a running `def` is not interrupted.
        """
        request = outcome._request if isinstance(outcome, Stream) else getattr(outcome, "request", None)
        if not isinstance(request, Request):
            raise TypeError(f"on_release takes a future or a stream of a graph's, not {type(outcome).__name__}")
        if request.settled and request not in request.admission.inflight:
            callback()
        else:
            loop = self._own_loop()
            request.on_release += (lambda _: loop.call_soon(callback),)

    def sequence(self) -> Sequence:
        """For `async with`: requests that run one at a time and share their `aiodag.State` objects."""
        self._own_loop()
        return Sequence(self.plan.inputs, self._target, self._admission, self)

    async def call(self, method: Method, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method outside the graph and its limits. Gives a list with one result for each replica."""
        self._own_loop()
        if not isinstance(method, Method) or method.actor not in self.plan.actors:
            raise GraphError(f"call() takes a method of one of this graph's actors, not {method!r}")
        method.signature.bind(*args, **kwargs)
        if not self.is_open:
            raise ClosedError("the graph is closed")
        calls = [
            asyncio.ensure_future(self._call_replica(method, index, args, kwargs))
            for index in range(method.actor._options.replicas)
        ]
        await all_or_none(calls)
        return [each.result() for each in calls]

    async def _call_replica(self, method: Method, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
        key = (method.actor, index, method.name, len(args), *kwargs)
        if not (key in self._calls and self._calls[key].is_open):
            await self._directory[method.actor][1][index].started()
            if not self.is_open:
                raise ClosedError("the graph is closed")
            plan = plan_one_call(method, len(args), list(kwargs), self.plan.actors)
            await self._calls.setdefault(key, self._inner(plan, (self._directory, index)))
        return await self._calls[key].execute(*args, **kwargs)

    def stats(self) -> Stats:
        if self._loop is None:
            return Stats(0, 0, False, {}, {}, [], [])
        graphs = list(self._open_graphs(""))
        nodes = {name: each for prefix, graph in graphs for name, each in node_stats(graph, prefix).items()}
        edges = [each for prefix, graph in graphs for each in edge_stats(graph, prefix)]
        actors = {name: actor_stats(name, replicas, nodes) for name, replicas in self._directory.values()}
        ready = self._is_ready() and all(actor.alive for actor in actors.values())
        lost = next((graph.loss for _, graph in graphs if graph.loss), None)
        admission, waiting = self._admission, self._waiting(perf_counter())
        return Stats(len(admission.inflight), admission.queued, ready, nodes, actors, waiting, edges, lost)

    async def record(self, seconds: float) -> dict[str, Any]:
        """What the actors do in the next seconds. Saved as JSON, it opens in Perfetto, with a track for each."""
        self._own_loop()
        replicas = [each for actor in self.plan.stages() for each in self._directory[actor][1]]
        if self._is_recording:
            raise OverloadedError("this graph is being recorded already")
        self._is_recording = True
        try:
            return await timeline.record(replicas, seconds)
        finally:
            self._is_recording = False

    async def metrics(self) -> dict[str, list[Any]]:
        """By actor, the metric families in its prometheus-client registry, with the labels `actor` and `replica`."""
        self._own_loop()
        if self._lease.fleet.launcher.shares_memory:
            return {}  # Their registry is this process's.
        actors = list(self._directory.values())
        found = await asyncio.gather(*(prometheus.actor_metrics(*each) for each in actors))
        return {name: families for (name, _), families in zip(actors, found, strict=True)}

    def _waiting(self, now: float) -> list[Waiting]:
        found = waiting_at_entrance(self._admission, self._target, now)
        if isinstance(self._target, OpenGraph):
            found += [each for installation in self._target.installations for each in installation.watch.waiting(now)]
        for name, graph in self._graphs.items():
            found += [
                dataclasses.replace(each, node=each.node and f"{name}/{each.node}") for each in graph._waiting(now)
            ]
        found += [each for call in self._calls.values() if call.is_open for each in call._waiting(now)]
        return sorted(found, key=lambda each: -each.seconds)

    def _is_ready(self) -> bool:
        if isinstance(self._target, OpenGraph):
            return self.is_open and not self._admission.paused and self._target.outage is None
        return self.is_open and all(graph._is_ready() for graph in self._graphs.values())

    def _open_graphs(self, prefix: str) -> Iterator[tuple[str, OpenGraph]]:
        if isinstance(self._target, OpenGraph):
            yield prefix, self._target
        for name, graph in self._graphs.items():
            yield from graph._open_graphs(f"{prefix}{name}/")

    async def close(self, timeout: float | None = None) -> None:
        """Let admitted requests end, then stop. Those left after `timeout` seconds fail with ClosedError."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._drain(asyncio.current_task())
        finally:
            await self._stop(cancel=False)

    async def _drain(self, closer: asyncio.Task[Any] | None) -> None:
        while self._opening is not None:
            await self._opening.wait()
        if self._loop is not None and self._stopping is None:
            self._own_loop()
            self._admission.close()
            await self._admission.drain(closer)
            for inner in [*self._graphs.values(), *self._calls.values()]:
                await inner._drain(closer)

    async def _stop(self, *, cancel: bool) -> None:
        if self._loop is None:
            return
        if self._stopping is None:
            self._own_loop()
            self._admission.close()
            self._admission.end_all(None if cancel else lambda: ClosedError("the graph was closed"))
            self._stopping = asyncio.create_task(self._release())
        if not self._stopping.done():
            await asyncio.shield(self._stopping)

    async def _release(self) -> None:
        async with self._resources:
            if isinstance(self._target, OpenFlow):
                await self._admission.wait_until_empty(_CLEAN_UP_SECONDS)

    def __del__(self) -> None:
        if self._loop is not None and not self._admission.closing:
            # The collector runs at any moment and on any thread, and the loop may have closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(_close_dropped, self)


def _close_dropped(dag: Dag) -> None:
    _closing.add(task := asyncio.create_task(dag.close()))
    task.add_done_callback(_closing.discard)


async def _stop_all(*groups: Mapping[Any, Dag]) -> None:
    await all_or_none(each._stop(cancel=False) for group in groups for each in group.values())
