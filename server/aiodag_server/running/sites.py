"""A site is what one process serves: graphs by name, or an app of the user's. It can be replaced while it serves."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from starlette.types import ASGIApp

import aiodag
from aiodag import hosting
from aiodag_server.app import App
from aiodag_server.errors import UsageError
from aiodag_server.http import front_ends
from aiodag_server.http.limiting import LimitedApp, RequestGate
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.service import Service
from aiodag_server.running.roles import FrontEndRole, Role
from aiodag_server.running.targets import Loaded
from aiodag_server.settings import Settings


class Staged(NamedTuple):
    """The next version runs beside the one in service. One of these must be called."""

    switch: Callable[[], Awaitable[Any]]
    """It switches before it returns. What it gives ends when the old version has stopped."""
    discard: Callable[[], Awaitable[Any]]


class Site(abc.ABC):
    app: ASGIApp

    @property
    @abc.abstractmethod
    def dags(self) -> list[aiodag.Dag]: ...

    @property
    def graphs(self) -> list[ServedGraph]:
        return []

    @abc.abstractmethod
    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Leaving it lets the admitted requests end."""

    @abc.abstractmethod
    async def stage(self, loaded: Loaded) -> Staged: ...


def make_site(loaded: Loaded, settings: Settings, role: Role) -> Site:
    return GraphSite(loaded, settings, role) if loaded.app is None else AppSite(loaded, settings, role)


class GraphSite(Site):
    def __init__(self, loaded: Loaded, settings: Settings, role: Role) -> None:
        self._service = Service(loaded.graphs, settings, loaded.aliases)
        self._things = loaded.graphs
        self._role = role
        self._closings: set[asyncio.Future[Any]] = set()
        self.app = App(self._service)

    @property
    def graphs(self) -> list[ServedGraph]:
        return list(self._service.graphs.values())

    @property
    def dags(self) -> list[aiodag.Dag]:
        return list(dict.fromkeys(each.dag for each in self.graphs))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._before_opening()
        try:
            async with self._service.running():
                self._after_opening()
                yield
        finally:
            for closing in self._closings:
                closing.cancel()
            await asyncio.gather(*self._closings, return_exceptions=True)

    # These two are methods because the frame of `running` lasts, and its variables would keep a version alive.
    def _before_opening(self) -> None:
        for name, served in self._service.graphs.items():
            self._role.before_opening(name, served.dag, [])

    def _after_opening(self) -> None:
        for name, served in self._service.graphs.items():
            self._role.after_opening(name, served.dag)

    async def stage(self, loaded: Loaded) -> Staged:
        if loaded.app is not None:
            raise UsageError("the TARGET was graphs, and is an app now: that takes a restart")
        before, graphs, updates = self._service.graphs, {}, []
        async with contextlib.AsyncExitStack() as on_failure:
            for name, thing in Service.checked(loaded.graphs).items():
                served = before.get(name)
                if served is not None and thing is self._things[name]:
                    self._role.after_opening(name, served.dag)
                elif served is None or isinstance(thing, aiodag.Dag) or isinstance(self._things[name], aiodag.Dag):
                    # The new code may refer to a compiled graph of its own, so that very object has to be opened.
                    served = await self._open_beside(name, thing, served, on_failure)
                else:
                    updates.append(update := await self._role.stage(name, served.dag, thing))
                    on_failure.push_async_callback(update.discard)
                    served.interface_of(update.new.plan)  # It could raise.
                graphs[name] = served
            return Staged(functools.partial(self._switch, loaded, graphs, updates), on_failure.pop_all().aclose)

    async def _open_beside(
        self, name: str, thing: Any, old: ServedGraph | None, on_failure: contextlib.AsyncExitStack
    ) -> ServedGraph:
        served = self._service.make_served(name, thing)
        served.metrics = old.metrics if old else served.metrics
        if not served.dag.is_open:
            self._role.before_opening(name, served.dag, [*([old.dag] if old else ()), *self.dags])
            await served.dag
            on_failure.push_async_callback(served.dag.close, 0)
        self._role.after_opening(name, served.dag)
        return served

    def _switch(self, loaded: Loaded, graphs: dict[str, ServedGraph], updates: list[hosting.Update]) -> Awaitable[Any]:
        endings: list[Awaitable[Any]] = [asyncio.shield(each.switch()) for each in updates]
        before = self.graphs
        self._service.graphs, self._things = graphs, loaded.graphs
        for each in before:
            if each.dag not in self.dags:
                each.successor = graphs.get(each.name)
                endings.append(each.dag.close())
        for each in self.graphs:
            _ = each.interface  # Otherwise it would keep the old version alive until its next request.
        if self.graphs != before:  # The routes follow an update by themselves, and FastAPI caches each app's.
            self.app = App(self._service)
        self._closings.add(ending := asyncio.gather(*endings))
        ending.add_done_callback(self._closings.discard)
        return ending


class _Lifespan:
    """One task runs all of an app's lifespan, as under any other server."""

    def __init__(self, app: LimitedApp, role: Role, predecessors: list[aiodag.Dag]) -> None:
        self.app = app
        self.dags: list[aiodag.Dag] = []
        self.stopping = asyncio.Event()
        self._role = role
        self._predecessors = predecessors
        self._started = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def _on_opening(self, dag: aiodag.Dag) -> None:
        self.dags.append(dag)
        self._role.before_opening(None, dag, self._predecessors)

    async def _run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            with hosting.on_opening(self._on_opening):
                await stack.enter_async_context(self.app.lifespan())
            self._predecessors = []
            for dag in [each for each in self.dags if each.is_open]:
                self._role.after_opening(None, dag)
            self._started.set()
            await self.stopping.wait()
            await self.app.drain()
        await asyncio.gather(*(each.close(0) for each in self.dags))

    async def start(self) -> None:
        waiting = asyncio.create_task(self._started.wait())
        try:
            await asyncio.wait([self.task, waiting], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            await asyncio.wait([self.task])
            raise
        finally:
            waiting.cancel()
        if self.task.done():
            await asyncio.gather(*(each.close(0) for each in self.dags))
            self.task.result()

    async def stop(self) -> None:
        self.stopping.set()
        await self.task


class AppSite(Site):
    """A new import gives a new app, whose lifespan starts beside the old one's and keeps its unchanged actors."""

    def __init__(self, loaded: Loaded, settings: Settings, role: Role) -> None:
        self._settings = settings
        self._role = role
        self._gate = RequestGate(settings, role.counts.of_app() if isinstance(role, FrontEndRole) else None)
        self.app = self._first = LimitedApp(loaded.app, settings, self._gate)
        self._lifespans: list[_Lifespan] = []
        """The last is in service."""

    @property
    def dags(self) -> list[aiodag.Dag]:
        return self._lifespans[-1].dags if self._lifespans else []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await (first := _Lifespan(self._first, self._role, [])).start()
        self._lifespans = [first]
        del first, self._first
        try:
            yield
        finally:
            for each in self._lifespans:
                each.app.stop_soon()
            await asyncio.gather(*(each.stop() for each in self._lifespans))

    async def stage(self, loaded: Loaded) -> Staged:
        if loaded.app is None:
            raise UsageError("the TARGET was an app, and is graphs now: that takes a restart")
        front_ends.inherited_metrics = front_ends.request_metrics()
        await (new := _Lifespan(LimitedApp(loaded.app, self._settings, self._gate), self._role, self.dags)).start()

        def switch() -> Awaitable[Any]:
            old, self.app = self._lifespans[-1], new.app
            self._lifespans.append(new)
            old.stopping.set()
            old.task.add_done_callback(self._forget_ended)
            return asyncio.shield(old.task)

        return Staged(switch, new.stop)

    def _forget_ended(self, _: object) -> None:
        self._lifespans = [*(each for each in self._lifespans[:-1] if not each.task.done()), self._lifespans[-1]]
