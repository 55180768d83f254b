"""Keeps one replica of an actor running. It has one worker for each rank, and those live and die together."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import logging
from collections.abc import Awaitable, Callable

from aiodag.concurrency import all_or_none
from aiodag.controller import backoff, connections
from aiodag.controller.workers import Context, State, WorkerHandle
from aiodag.errors import ActorDiedError
from aiodag.launchers.base import GoneForGoodError, WorkerSpec
from aiodag.serialization.failures import summarize

logger = logging.getLogger("aiodag")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
"""The pause after a death is short, because a request may have caused it, and the others should not pay for that."""
_STEADY_SECONDS = 10.0
"""A replica that has lived this long is restarted after the shortest pause again."""
UNHEALTHY_SECONDS = 10.0
"""A replica that has failed its health check gets this long to finish its requests and sequences."""


class Start(enum.Enum):
    """It says how a replica's first start goes."""

    PREPARED = enum.auto()
    """The launcher has prepared it together with the rest of its graph. If it fails, it is lost."""
    ONCE = enum.auto()
    """It is added to a running actor by a caller, who gets the error if it fails."""
    PERSISTENT = enum.auto()
    """Nobody waits for it, so it is tried again as a restart is."""


class Replica:
    """Its reconcile loop goes round STARTING, READY, DRAINING and STOPPED for as long as the replica is wanted.

    A restart, a change of scale and an update all come down to this loop.
    """

    def __init__(
        self,
        specs: list[WorkerSpec],
        context: Context,
        start: Start,
        on_change: Callable[[Replica], None],
        vacate: Callable[[WorkerHandle], Awaitable[None]],
        before_build: Callable[[WorkerHandle], Awaitable[None]] | None,
    ) -> None:
        """`on_change` is called when it becomes ready, begins to drain, goes down, begins an outage or is lost."""
        self.name = specs[0].name.removesuffix(" rank 0")
        self.index = specs[0].replica
        self.start = start
        self.state = State.STARTING
        self.workers: list[WorkerHandle] = []
        self.pid: int | None = None
        self.loss: str | None = None
        """If the replica will not come back, this says why."""
        self.outage: str | None = None
        """If it is lost, or its starts keep failing, this says why nobody should wait for it."""
        self.restarts = 0
        self.start_seconds = 0.0
        self._specs = specs
        self._busy_before = 0.0
        self._context = context
        self._on_change, self._vacate, self._before_build = on_change, vacate, before_build
        self._start_error: Exception | None = None
        self._changed, self._draining = asyncio.Event(), asyncio.Event()
        self._vacating: asyncio.Task[None] | None = None
        """While it drains, this task waits for the clients' requests and sequences to leave."""
        self._health_failure: str | None = None
        self._is_wanted = True
        self._is_prepared = start is Start.PREPARED
        self.life = asyncio.create_task(self._reconcile(), name=f"aiodag actor {self.name}")
        self.life.add_done_callback(lambda _: context.launcher.release(specs))
        self.life.add_done_callback(lambda _: self._lose(f"the actor {self.name} was stopped"))

    @property
    def leader(self) -> WorkerHandle | None:
        """Gives the worker that takes its new requests, while it is ready."""
        return self.workers[0] if self.state is State.READY else None

    @property
    def worker(self) -> WorkerHandle | None:
        """Gives the same worker as `leader`, but also while it drains."""
        return self.workers[0] if self.state is State.READY or self._vacating is not None else None

    @property
    def is_first_start(self) -> bool:
        """Says whether it is one of the replicas that its actor began with, and has never been ready."""
        return self.start is Start.PREPARED and self.pid is None

    @property
    def is_tentative(self) -> bool:
        """Says whether a call of `scale` has added it and it has never been ready, so that it may be taken back."""
        return self.start is Start.ONCE and not self.pid

    @property
    def busy_seconds(self) -> float:
        return self._busy_before + sum(worker.busy_seconds for worker in self.workers[:1])

    async def started(self) -> None:
        while self.state is not State.READY:
            if self.outage is not None:
                raise self._start_error or ActorDiedError(self.outage)
            await self._changed.wait()

    def stop(self) -> None:
        """`life` ends once nothing of it is left. It does not wait for requests."""
        self._is_wanted = False
        if self.worker is not None:
            self._drain()
        elif self.state is not State.DRAINING:
            self.life.cancel()

    def retire(self) -> None:
        """It gets no new requests, and stops once it has finished its requests and sequences."""
        if self.worker is None:
            self.stop()
            return
        self._is_wanted = False
        if self.state is State.READY:
            self._begin_to_vacate(None)

    def reinstate(self) -> bool:
        """Undoes `retire`, unless it is too late."""
        if self._vacating is None or self._health_failure is not None:
            return False
        self._stop_vacating()
        self.state, self._is_wanted = State.READY, True
        self._wake_waiters()  # Its set tells the watchers, once it has listed the replica again.
        return True

    def _on_unhealthy(self, cause: str) -> None:
        if self.worker is not None and self._health_failure is None:
            self._health_failure = f"the actor {self.name} failed its health check with {cause}"
            logger.warning("%s; it takes no new requests", self._health_failure)
            self._stop_vacating()
            self._begin_to_vacate(UNHEALTHY_SECONDS)

    def _begin_to_vacate(self, timeout: float | None) -> None:
        async def wait() -> None:
            try:
                async with asyncio.timeout(timeout):
                    await self._vacate(self.workers[0])
            except TimeoutError:
                for worker in self.workers:
                    worker.kill(self._health_failure or "")
            self._drain()

        self.state, self._vacating = State.DRAINING, asyncio.create_task(wait(), name=f"aiodag draining {self.name}")
        self._announce()

    def _stop_vacating(self) -> None:
        if self._vacating is not None:
            self._vacating.cancel()
            self._vacating = None

    def _drain(self) -> None:
        self._stop_vacating()
        self.state = State.DRAINING
        self._draining.set()

    async def _reconcile(self) -> None:
        loop = asyncio.get_running_loop()
        pause, failed_starts = _FIRST_PAUSE, 0
        while True:
            self.state, born = State.STARTING, loop.time()
            try:
                await self._start()
                self.state, self.start_seconds, failed_starts = State.READY, loop.time() - born, 0
                self._announce()
                await self._draining.wait()
            except Exception as error:
                failed_starts += 1
                self._on_failed_start(error, failed_starts)
            finally:
                self._drain()
                await self._stop_workers()
                self.state = State.STOPPED
            if self._health_failure is not None and self._is_wanted and self.loss is None and not self._may_restart():
                self._give_up(self._health_failure)
            self._health_failure = None
            self._announce()
            # `asyncio.run` cancels every task as it ends, and `_stop_workers` lets no cancellation through.
            if not self._is_wanted or self.loss is not None or self.life.cancelling():
                return
            if loop.time() - born > _STEADY_SECONDS:
                pause = _FIRST_PAUSE
            await asyncio.sleep(backoff.pause_after(failed_starts) if failed_starts else pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self.restarts += 1

    async def _start(self) -> None:
        self._draining.clear()
        if self.restarts or not self._is_prepared:
            await self._context.launcher.prepare(self._specs, is_restart=self._is_prepared)
            self._is_prepared = True
        self._busy_before = self.busy_seconds
        self.workers = workers = [
            WorkerHandle(spec, self._context, self._on_death, self._on_unhealthy) for spec in self._specs
        ]
        await all_or_none(map(connections.greet, workers))
        if self._before_build is not None:
            await self._before_build(workers[0])
        with contextlib.ExitStack() as tickets:
            setups = await connections.join_ranks(workers, tickets)
            await all_or_none(worker.build(setup) for worker, setup in zip(workers, setups, strict=True))
        if death := next((worker.death for worker in workers if worker.death), None):
            raise ActorDiedError(death)
        if self.outage is not None:
            logger.warning("the actor %s is back", self.name)
        self.pid, self.outage = workers[0].pid, None

    def _on_failed_start(self, error: Exception, count: int) -> None:
        cause = f"the actor {self.name} failed to {'restart' if self.pid else 'start'}: {summarize(error)}"
        if not self.restarts and self.start is not Start.PERSISTENT:
            self._start_error = error
            self._lose(cause)
        elif isinstance(error, GoneForGoodError) or not self._may_restart():
            self._give_up(cause)
        else:
            logger.error("%s; the next try is in %g s", cause, backoff.pause_after(count))
            if count >= backoff.TRIES_BEFORE_OUTAGE:
                self.outage = cause
                self._announce()

    def _may_restart(self) -> bool:
        limit = self._specs[0].actor._options.max_restarts
        return limit is None or limit < 0 or self.restarts < limit

    def _on_death(self, worker: WorkerHandle) -> None:
        if self.worker is None or self.life.cancelling():
            return
        assert worker.death is not None
        self._drain()
        for each in self.workers:
            each.kill(worker.death)
        if not self._is_wanted:
            logger.warning("%s, while it was being retired", worker.death)
            self._announce()
        elif self._may_restart():
            logger.warning("%s; it will be restarted", worker.death)
            self._announce()
        else:
            self._give_up(worker.death)

    def _give_up(self, cause: str) -> None:
        logger.error("%s; it has no restarts left, so it is lost for good", cause)
        self._lose(cause)

    def _lose(self, cause: str) -> None:
        if self.loss is None:
            self.loss = self.outage = cause
            self._announce()

    def _announce(self) -> None:
        self._wake_waiters()
        self._on_change(self)

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _stop_workers(self) -> None:
        for worker in self.workers:
            worker.stop()
        while lives := [
            task for worker in self.workers for task in (worker.life, *worker.dependants) if not task.done()
        ]:
            with contextlib.suppress(asyncio.CancelledError):  # `stop` has been noted, and they end soon.
                await asyncio.wait(lives)
