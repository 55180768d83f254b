"""A Dag is a compiled graph or flow. Users open it, send it requests, and close it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import enum
import functools
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, Self

from aiodag import mistakes
from aiodag.compiler.plan import Plan
from aiodag.compiler.planner import make_plan
from aiodag.driver.api.held import open_held_graphs
from aiodag.driver.api.options import Options
from aiodag.driver.api.sequences import Sequence
from aiodag.driver.api.streams import Stream
from aiodag.driver.api.updates import Update
from aiodag.driver.api.versions import Borrowed, OnSubmit, Version, Versions
from aiodag.driver.controllers.local import LocalController
from aiodag.driver.controllers.stats import Stats
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.phases import RELEASED
from aiodag.driver.requests.request import Request
from aiodag.errors import ClosedError, GraphError, OverloadedError
from aiodag.graph.actors import Actor, Method
from aiodag.graph.autoscale import Autoscale, check_count
from aiodag.ray_interop import dags
from aiodag.ray_interop.actors import AttachedActor
from aiodag.serialization.failures import drop_own_frames

_closing: set[asyncio.Task[None]] = set()
"""The loop holds its tasks only weakly."""
before_opening = contextvars.ContextVar[Callable[["Dag"], None] | None]("aiodag_before_opening", default=None)
"""A server sets it, to learn of the graphs that an app opens."""


def plan(graph: Any) -> Plan:
    """Gives the `Plan` of what `compile` would run, and starts nothing.

    Args:
        graph: This is anything that `compile` takes, or a `Dag`.
    """
    return graph.plan if isinstance(graph, Dag) else compile(graph).plan


@mistakes.naming_keywords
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
    """Checks a graph or a flow, and gives a `Dag`. Its actors start when you enter it with `async with`, or await it.

    The graph is left unchanged, so it can be compiled again. There are no hidden deadlines: use `asyncio.timeout`.

    The launcher says what the actors are:

    - With `"local"` they are child processes, and this machine's GPUs are shared out among them.
    - With `"ray"` they are Ray actors. The cluster is the one that this process is connected to, or that `RAY_ADDRESS`
      names, or that runs on this machine. aiodag never starts Ray.
    - With `"inline"` they are objects in this process, each on a thread, so breakpoints work. Values are still copied
      between them.
    - `"auto"` is `"ray"` if Ray is initialized, if `RAY_ADDRESS` is set, or if the graph holds Ray actors. Otherwise it
      is `"local"`.

    Args:
        graph_or_flow: This is a graph's output node, a flow, or a `ray.dag` graph. The last always runs with
            `ordered=True`.
        launcher: This is one of the four names above.
        max_inflight: This many requests run at once. Further ones wait in a queue. None means that there is no limit.
        max_queued: This many requests may wait. Further ones fail with `OverloadedError`. None means that there is no
            limit.
        retries: A request that is lost to an actor's death runs again, at most this often.
        ordered: Every actor finishes one request before it starts the next, in the order of their admission. It does
            not combine with `retries` or with batched methods.
        call_timeout: This is the actor option of that name, for the actors that have none of their own.

    Raises:
        GraphError: The graph could hang or cannot run, or an option is wrong.
    """
    if dags.is_ray_graph(graph_or_flow):
        graph_or_flow, ordered = dags.convert(graph_or_flow), True
    options = Options(launcher, max_inflight, max_queued, retries, ordered, call_timeout)
    planned = make_plan(graph_or_flow, ordered=bool(ordered))
    if any(isinstance(actor, AttachedActor) for actor in planned.all_actors):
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
    """This is a compiled graph or flow, which `aiodag.compile` makes.

    Open it with `async with` or with `await`. That returns once all its actors are ready. If one cannot start, it
    raises the cause, and leaves nothing running. Leaving `async with` closes it, and leaving by an exception cancels
    its requests first.

    While it is open, it belongs to the event loop that opened it. It can be opened again once it is closed. A `Dag`
    that nothing refers to closes itself once its requests have ended, so running a notebook's cell twice leaks nothing.
    """

    _client: BaseClient
    _versions: Versions
    _stopping: asyncio.Task[None]

    def __init__(
        self, plan: Plan, options: Options, on_submit: OnSubmit | None = None, borrowed: Borrowed | None = None
    ) -> None:
        self.plan = plan
        """This is the `Plan` of the version in service."""
        self.options = options
        """Its attributes are the keywords that `aiodag.compile` was given."""
        self._on_submit = on_submit
        self._borrowed = borrowed
        self._predecessor: Dag | None = None
        """When this Dag opens, it keeps the unchanged actors of its predecessor."""
        self._state = _State.CLOSED
        self._loop: asyncio.AbstractEventLoop | None = None
        self._opened = asyncio.Event()
        self._is_unwanted = False
        """It is true if `close` gave up waiting for it to open."""
        self._is_recording = False

    @property
    def is_open(self) -> bool:
        """Says whether it takes requests."""
        return self._state is _OPEN

    @property
    def is_full(self) -> bool:
        """Says whether a request that is made now would fail with `OverloadedError`."""
        if self._loop is None or ((table := self._client.table).room > 0 and table.is_ready):
            return False
        return table.is_full and not table.outranks_another(self._client.priority)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        while self._state is _State.OPENING:
            await self._opened.wait()
        if self._state in (_State.DRAINING, _State.STOPPING):
            raise ClosedError("the graph is closing")
        if self._state is _State.CLOSED:
            self._state, self._opened, self._is_unwanted = _State.OPENING, asyncio.Event(), False
            try:
                await self._open()
                self._state, self._loop = _OPEN, asyncio.get_running_loop()
            except BaseException as error:
                self._state = _State.CLOSED
                drop_own_frames(error)
                raise
            finally:
                self._opened.set()
        if self._is_unwanted:
            await self._stop(cancel=False)
            raise ClosedError("the graph was closed while it opened")
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            await self._stop(cancel=True)
            return
        for version in self._versions.serving if self.is_open else ():
            version.client.cancel_left_streams()
        await self.close()

    async def _open(self) -> None:
        if self._on_submit is None and (announce := before_opening.get()):
            announce(self)
        options = self._options = self.options
        before, self._predecessor = self._predecessor._versions.current if self._predecessor else None, None
        version = _make_version(self.plan, options, borrowed := self._borrowed, before)
        try:
            if version.own_controller:
                await version.own_controller.keep()
            await self._open_version(version)
        except BaseException:
            await asyncio.shield(version.close())
            raise
        if version.own_controller:
            version.own_controller.take_over()
        self._versions, self._client = Versions(version, options, borrowed.others if borrowed else None), version.client

    async def _open_version(self, version: Version) -> None:
        await version.open(self._options, self._on_submit, Dag)

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            if self._loop is None:
                raise ClosedError("the graph is not open: use `async with aiodag.compile(...) as dag`")
            raise RuntimeError("a compiled graph can be used only on the event loop that opened it")

    def execute(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Copies the arguments, starts a request, and gives a future of its result. For a stream, the result is the
        list of its items.

        The request succeeds once every call has ended. The first error fails it at once, and cancels the rest of it.

        Cancelling the future cancels the request on every actor. Calls that have not started never do, coroutines are
        cancelled, and generators are closed. The request keeps its place in `max_inflight` until every actor has let go
        of it.

        Args:
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.

        Raises:
            TypeError: An input is missing or unknown. The call itself raises this.
            OverloadedError: The queue was full. The future raises this and the errors below.
            ActorDiedError: An actor that the request needs has died, and no retry is left.
            ClosedError: The `Dag` is closed. If it was never opened, the call itself raises this.
        """
        if asyncio.get_running_loop() is not self._loop:
            self._check_loop()
        return self._client.submit(self._client.new_request(), args, kwargs)

    async def submit(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Waits until fewer than `max_inflight` requests run, and then starts a request and gives its future.

        Await that future for the result, which is as for `execute`. Use this to slow a producer down.

        Args:
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.

        Raises:
            TypeError: An input is missing or unknown.
            ClosedError: The `Dag` is closed.
        """
        self._check_loop()
        self.plan.inputs.match(args, kwargs)
        client = None
        while client is not self._client:  # An update may come meanwhile.
            await (client := self._client).wait_for_room(lambda: client is not self._client)
        if self._client.table.is_closed:
            raise ClosedError("the graph is closed")
        return self.execute(*args, **kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Starts a request as `execute` does, and gives a `Stream` of its items.

        A graph that does not stream gives one item. Reading the stream raises the errors that a future would.

        Args:
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.
        """
        self._check_loop()
        return Stream(self._client, args, kwargs, None, self)

    def on_release(self, outcome: asyncio.Future[Any] | Stream, callback: Callable[[], object]) -> None:
        """Calls back once no actor holds a request any more, which may be at once.

        After a failure or a cancellation, that is later than the outcome, because a running `def` is not interrupted.

        Args:
            outcome: This is the request's future, or its stream.
            callback: It is called with no arguments.
        """
        request = outcome._request if isinstance(outcome, Stream) else getattr(outcome, "request", None)
        if not isinstance(request, Request):
            raise TypeError(f"on_release takes a future or a stream of a graph's, not {type(outcome).__name__}")
        if (request := request.latest()).phase is RELEASED:
            callback()
        else:
            self._check_loop()
            loop = self._client.loop
            request.on_release += (lambda _: loop.call_soon(callback),)

    def sequence(self) -> Sequence:
        """Gives a new `Sequence`, for use with `async with`."""
        self._check_loop()
        return Sequence(lambda: self._client, self)

    async def call(self, method: Method, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method on every replica of its actor, outside the graph and its limits. Gives a list with one result
        for each.

        It waits for a replica that is restarting. It is never retried.

        Args:
            method: This is a method of one of the graph's actors, such as `model.reset`.
            *args: The method gets these.
            **kwargs: The method gets these too.

        Raises:
            GraphError: The method does not belong to one of this graph's actors.
            ActorDiedError: A replica died during the call, or cannot start.
        """
        self._check_loop()
        if not isinstance(method, Method) or (name := self._name_of(method.actor)) is None:
            raise GraphError(f"call() takes a method of one of this graph's actors, not {method!r}")
        method.signature.bind(*args, **kwargs)
        if not self.is_open:
            raise ClosedError("the graph is closed")
        return await self._versions.current.controller.manage("call", name, method.name, args, kwargs)  # type: ignore[no-any-return]

    def _name_of(self, actor: object) -> str | None:
        names, controller = self.plan.all_actors, self._versions.current.controller
        if isinstance(actor, Actor):
            actor = names.get(actor) or (controller.name_of(actor) if isinstance(controller, LocalController) else None)
        return actor if isinstance(actor, str) and actor in names.values() else None

    async def scale(self, actor: Any, replicas: int | Autoscale) -> None:
        """Changes how many replicas an actor has, in every open graph that shares it. No request fails for that.

        It returns once the new replicas serve. When it removes replicas, it returns once they have finished their
        requests and sequences and have stopped. A new replica starts with the code and the arguments that the first one
        had.

        - If a replica cannot start, this raises the cause, and the count stays as it was. The count also stays if you
          cancel a call that adds replicas.
        - If calls overlap, the last one decides. A replica that is still draining is taken back before a new one is
          started.
        - On Ray, a replica that does not fit waits as a pending actor, which Ray's autoscaler sees. This gives up on it
          after ten minutes. A replica for which no node is large enough is refused at once.

        Args:
            actor: This is a declared actor, or its name in `stats()`.
            replicas: A number from 0 to 1,024 sets the count, and ends autoscaling. At 0 the actor stops, and the next
                request starts one replica. An `Autoscale` begins autoscaling.

        Raises:
            GraphError: The actor cannot have replicas. That holds for an actor in a collective, one with a tensor
                transport, an attached Ray actor, and one with `scalable=False`. It is also raised if an update with
                `overlap=False` stops the actor before its new replicas serve.
        """
        self._check_loop()
        if not isinstance(replicas, Autoscale):
            check_count("replicas", replicas, 0)
        while True:
            async with self._versions.changing:  # An update that has begun decides which actors there are.
                version = self._versions.current
            if not self.is_open:
                raise ClosedError("the graph is closed")
            if (name := self._name_of(actor)) is None:
                known = ", ".join(self.plan.all_actors.values()) or "none"
                guess = mistakes.guess(str(actor), self.plan.all_actors.values())
                raise GraphError(f"{actor!r} is not one of this graph's actors{guess}. It has these: {known}")
            try:
                await version.controller.manage("scale", name, replicas)
                return
            except ClosedError:
                if version is self._versions.current:
                    raise
                actor = name  # An update has replaced it meanwhile.
            except Exception as error:
                drop_own_frames(error)
                raise

    async def update(self, graph_or_flow: Any, *, overlap: bool = True, timeout: float | None = None) -> None:
        """Replaces what this `Dag` runs. No request fails for that, and none sees both versions.

        First the actors that have changed start beside the old ones, and pass their health checks. If that fails, this
        raises the cause, and the old version has served throughout. Then every request that has not started takes the
        new version. A request, a sequence or a call of a flow that has started ends on the old one. This returns when
        the old version has drained and stopped.

        An actor is kept, with its state, if it is the same declaration. It is also kept if its name, its options, its
        constructor's arguments and its code are unchanged. Its code is the file that defines its class, and every file
        of yours which that file imports, directly or through others. If it holds a graph, every actor of that graph
        must be unchanged too. In any doubt the actor is replaced. Data files are not compared.

        - The `Dag` keeps its options and its counters, and `max_inflight` holds for both versions together.
        - A replaced actor starts with as many replicas as its predecessor has, unless its `replicas` option has
          changed. On Ray, new actors wait for room as they do in `scale`.
        - An open sequence or an unread stream keeps the old version running. So do not await this in the task that
          holds one, unless you give a timeout.
        - The inputs may change, and a graph may become a flow. A queued request is matched to the new inputs, and gets
          the new defaults. If it no longer fits, it fails with `InvalidInputError`.
        - With `ordered=True`, requests queue while the old version drains, so that a kept actor still takes them in
          order.

        Args:
            graph_or_flow: This is the new version.
            overlap: Set it to false if the GPUs cannot hold both versions. Requests then queue while the old actors
                stop and the new ones start. The graph is not ready meanwhile, and `max_queued` still holds. If the new
                actors fail, the old ones are started again. An actor that another open graph shares is not stopped. A
                call of `scale` that is under way fails with a `GraphError`.
            timeout: What is left of the old version after this many seconds fails with `ClosedError`.

        Raises:
            GraphError: The new graph cannot work. It is also raised for a `Dag` that a flow or an actor was given.
            ClosedError: The `Dag` is closed, or was closed meanwhile.
        """
        self._check_loop()
        if self._borrowed is not None:
            raise GraphError(
                "this graph cannot be updated here. If a flow or an actor holds it, update what you compiled. "
                "Under `aiodag serve --workers`, send the server SIGHUP"
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise GraphError(f"timeout must be a number of seconds from 0, or None; not {timeout!r}")
        if isinstance(graph_or_flow, Dag) and self._options.ordered and not graph_or_flow.plan.ordered:
            raise GraphError("this graph is ordered, and the new one was compiled without ordered=True: pass its graph")
        try:
            await self._next_version(graph_or_flow).run(overlap, bool(self._options.ordered), timeout)
        except Exception as error:
            drop_own_frames(error)
            raise

    def _next_version(self, graph_or_flow: Any, borrowed: Borrowed | None = None) -> Update:
        options = self._options
        if dags.is_ray_graph(graph_or_flow):
            graph_or_flow, options = dags.convert(graph_or_flow), dataclasses.replace(options, ordered=True)
        is_compiled = isinstance(graph_or_flow, Dag)
        planned = graph_or_flow.plan if is_compiled else make_plan(graph_or_flow, ordered=bool(options.ordered))
        make = functools.partial(_make_version, planned, options, borrowed)
        return Update(self._versions, make, self._open_version, self._on_switch)

    def _on_switch(self, version: Version) -> None:
        self.plan, self._client = version.plan, version.client

    def stats(self) -> Stats:
        """Gives a `Stats` of the graph's load and health. The actors' figures are up to 0.2 s old."""
        if self._loop is None:
            return Stats.empty()
        version, table, now = self._versions.current, self._client.table, perf_counter()
        stats, clients = version.controller.actors_stats(version.prefix), list(version.clients())
        waiting = [*stats.waiting, *(each for client in clients for each in client.waiting(now))]
        is_ready = all(each.table.is_ready and not (each.table.is_closed or each.table.is_paused) for each in clients)
        return dataclasses.replace(
            stats,
            inflight=len(table.admitted) if table.shared is None else table.shared.admitted,
            queued=table.queued if table.shared is None else table.shared.queued,
            ready=is_ready and stats.ready,
            waiting=sorted(waiting, key=lambda each: -each.seconds),
            version=version.number,
        )

    async def record(self, seconds: float) -> dict[str, Any]:
        """Records what the actors do from now on. Saved as JSON, the result opens in Perfetto.

        A graph has one recording at a time. It keeps the last 100,000 slices of each actor, and shows all the graphs
        that use those actors. The tracks of different hosts agree as well as their clocks do.

        Args:
            seconds: It records for this long, which is at most 60.

        Raises:
            OverloadedError: The graph is being recorded already.
        """
        self._check_loop()
        if self._is_recording:
            raise OverloadedError("this graph is being recorded already")
        self._is_recording, version = True, self._versions.current
        try:
            return await version.controller.manage("record", version.prefix, seconds)  # type: ignore[no-any-return]
        finally:
            self._is_recording = False

    async def metrics(self) -> dict[str, list[Any]]:
        """Gives the metric families in each actor's prometheus-client registry, labelled by actor and replica."""
        self._check_loop()
        version = self._versions.current
        return await version.controller.manage("metrics", version.prefix)  # type: ignore[no-any-return]

    async def close(self, timeout: float | None = None) -> None:
        """Lets the admitted requests end, and then stops the actors that no other graph uses.

        It is safe to call it again. The calls of requests that were already cancelled get 5 s to end. A stream whose
        buffer is full fails with `ClosedError` if no task but the closing one could read it.

        Args:
            timeout: The requests that are left after this many seconds fail with `ClosedError`.
        """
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
            await self._versions.drain(closer)

    async def _stop(self, *, cancel: bool) -> None:
        if self._state is _State.OPENING:
            self._is_unwanted = True
        if self._state in (_OPEN, _State.DRAINING):
            self._check_loop()
            self._state = _State.STOPPING
            self._versions.abort(cancel=cancel)
            self._stopping = asyncio.create_task(self._release())
        if self._state is _State.STOPPING:
            await asyncio.shield(self._stopping)

    async def _release(self) -> None:
        try:
            await self._versions.close()
        finally:
            self._state = _State.CLOSED

    def __del__(self) -> None:
        if self._state is _OPEN and self._loop is not None:
            # The collector runs at any moment and on any thread, and the loop may have closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(_close_dropped, self)


def _make_version(plan: Plan, options: Options, borrowed: Borrowed | None, before: Version | None) -> Version:
    """Unless its actors are borrowed, the version keeps the unchanged ones of `before`, and has the next number."""
    if borrowed is not None:
        return Version(plan, borrowed.version, borrowed.controller, borrowed.prefix)
    open_graphs = functools.partial(open_held_graphs, Dag, options.retries)
    number, replaced = (before.number + 1, before.own_controller) if before else (1, None)
    return Version(plan, number, LocalController(plan, options.launcher, options.call_timeout, open_graphs, replaced))


def _close_dropped(dag: Dag) -> None:
    _closing.add(task := asyncio.create_task(dag.close()))
    task.add_done_callback(_closing.discard)
