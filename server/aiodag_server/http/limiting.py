"""Holds an app of the user's to the limits of `aiodag serve`, and lets its requests end before its lifespan does."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import math
from collections.abc import AsyncIterator
from time import perf_counter
from typing import Any

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import aiodag
from aiodag import hosting
from aiodag_server.errors import UsageError
from aiodag_server.http.access import PROBES, Guard, refuse_socket, route_path
from aiodag_server.http.context import REQUEST_PRIORITY, priority_in
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import problem_reply
from aiodag_server.settings import Settings

_POLL_SECONDS = 0.002
_DRAIN_CHECK_SECONDS = 0.02


class RequestGate:
    """At most `max_inflight` requests are inside the app, and at most `max_queued` wait, in all front ends together."""

    def __init__(self, settings: Settings, others: hosting.Others | None) -> None:
        self._settings = settings
        self._others = others
        self._running = 0
        self._waiting: list[tuple[hosting.Rank, asyncio.Event]] = []
        """They are sorted by rank."""

    def _publish(self) -> None:
        if self._others is not None:
            first = self._waiting[0][0] if self._waiting else hosting.LAST
            self._others.write(self._running, len(self._waiting), first, -math.inf, False)

    def _elsewhere(self) -> list[tuple[int, int, hosting.Rank]]:
        return list(self._others.read()) if self._others else []

    def _take(self, rank: hosting.Rank) -> bool:
        """Take a place if there is one. A place stays free for each front end that has an earlier request waiting."""
        with self._others or contextlib.nullcontext():
            taken = self._running + sum(running + (first < rank) for running, _, first in self._elsewhere())
            self._running += (has_room := taken < self._settings.max_inflight)
            self._publish()
        return has_room

    def _refusal(self) -> Problem:
        limits = f"max_inflight={self._settings.max_inflight}, max_queued={self._settings.max_queued}"
        return Problem(429, f"the queue is full ({limits})")

    async def enter(self, priority: int) -> None:
        """A full queue refuses the least urgent request of this front end."""
        if not self._waiting and self._take((priority, math.inf)):
            return
        if len(self._waiting) + sum(queued for _, queued, _ in self._elsewhere()) >= self._settings.max_queued:
            if not self._waiting or self._waiting[-1][0][0] <= priority:
                raise self._refusal()
            self._waiting.pop()[1].set()
        entry = ((priority, perf_counter()), asyncio.Event())
        bisect.insort(self._waiting, entry, key=lambda each: each[0])
        self._publish()
        try:
            while not (self._waiting and self._waiting[0] is entry and self._take(entry[0])):
                if entry not in self._waiting:
                    raise self._refusal()
                entry[1].clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if self._others and self._waiting[0] is entry else None):
                        await entry[1].wait()
        finally:
            with contextlib.suppress(ValueError):
                self._waiting.remove(entry)
            self._wake_first()

    def leave(self) -> None:
        self._running -= 1
        self._wake_first()

    def _wake_first(self) -> None:
        self._publish()
        if self._waiting:
            self._waiting[0][1].set()


class LimitedApp:
    def __init__(self, app: Any, settings: Settings, gate: RequestGate) -> None:
        self._app = app
        self._settings = settings
        self._gate = gate
        self._state: dict[str, Any] | None = None
        """The app's lifespan has given this. It is None until that has started."""
        self._requests = 0
        self._stop_at = math.inf
        self._entry: ASGIApp = self._serve
        if settings.api_key is not None:
            self._entry = Guard(settings.api_key).middleware(self._entry, lambda _: problem_reply)
        if settings.cors_origins:
            self._entry = CORSMiddleware(self._entry, settings.cors_origins, allow_methods=("*",), allow_headers=("*",))
        if settings.admin_key is not None:
            raise UsageError("--admin-key adds no route to an app of yours: give admin_key to create_app or router")
        app.state.aiodag_settings = settings  # `respond` looks for them.

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._app.router.lifespan_context(self._app) as state:
            self._state = dict(state or {})
            yield

    def stop_soon(self) -> None:
        """The server is stopping, so it takes no more requests, and those that it has get only `drain_timeout`."""
        self._stop_at = perf_counter() + self._settings.drain_timeout

    async def drain(self) -> None:
        await asyncio.sleep(_DRAIN_CHECK_SECONDS)  # A request that has just been read is not counted yet.
        while self._requests and perf_counter() < self._stop_at:
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._entry(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = _LimitedRequest(self._settings, receive, send)
        self._requests += 1
        try:
            if self._state is None or self._stop_at < math.inf:
                raise Problem(503, f"the server is {'starting' if self._state is None else 'stopping'}")
            scope["state"] = self._state.copy()
            request.check_size(int((headers := dict(scope["headers"])).get(b"content-length", 0)))
            if REQUEST_PRIORITY in headers:  # Each request has a task, and so a context, of its own.
                aiodag.priority.set(priority_in(headers[REQUEST_PRIORITY]))
            await request.run(self._app, scope, None if route_path(scope) in PROBES else self._gate)
        except Problem as problem:
            if scope["type"] == "websocket" and request.has_answered:
                with contextlib.suppress(OSError, RuntimeError):  # It has closed meanwhile.
                    await send({"type": "websocket.close", "code": 1008, "reason": str(problem)[:100]})
            elif scope["type"] == "websocket":
                await refuse_socket(scope, send, problem_reply(problem))
            elif request.has_answered:
                raise
            else:
                await problem_reply(problem)(scope, receive, send)
        finally:
            self._requests -= 1


class _LimitedRequest:
    """It watches one request's messages. If the body breaks a limit, the client is told so, whatever the app says."""

    def __init__(self, settings: Settings, receive: Receive, send: Send) -> None:
        self.has_answered = False
        self._settings = settings
        self._receive = receive
        self._send = send
        self._size = 0
        self._body_seconds: float | None = settings.body_timeout
        """This much time is left for waiting on the body. It is None once that has ended."""
        self._problem: Problem | None = None

    def check_size(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            raise Problem(413, f"the body is larger than the limit of {self._settings.max_body_bytes} bytes")

    async def run(self, app: ASGIApp, scope: Scope, gate: RequestGate | None) -> None:
        try:
            async with asyncio.timeout(self._settings.timeout) as self._deadline:
                if gate is not None:
                    await gate.enter(aiodag.priority.get())
                try:
                    await app(scope, self._limited_receive, self._limited_send)
                finally:
                    if gate is not None:
                        gate.leave()
        except TimeoutError:
            if not self._deadline.expired():
                raise
            raise Problem(504, f"the request did not end within {self._settings.timeout:g} s", started=True) from None
        except Exception:
            if self._problem is None:
                raise
        if self._problem is not None:
            raise self._problem

    async def _limited_receive(self) -> Message:
        if self._body_seconds is None:
            return await self._receive()
        started = perf_counter()
        try:
            async with asyncio.timeout(self._body_seconds):
                message = await self._receive()
            self._size += len(message.get("body", b""))
            self.check_size(self._size)
        except (TimeoutError, Problem) as error:
            late = Problem(408, f"the body did not arrive within {self._settings.body_timeout:g} s")
            self._problem = error if isinstance(error, Problem) else late
            raise HTTPException(self._problem.status) from None
        self._body_seconds = self._body_seconds - (perf_counter() - started) if message.get("more_body") else None
        return message

    async def _limited_send(self, message: Message) -> None:
        if self._problem is None or self.has_answered:
            self.has_answered = True
            if (
                message["type"] == "http.response.body"
                and not message.get("more_body")
                and not self._deadline.expired()
            ):
                self._deadline.reschedule(None)  # Background tasks follow the reply, and are not the client's wait.
            await self._send(message)
