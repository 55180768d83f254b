"""Keeps one replica of an actor running. It has one worker for each rank, and those live and die together."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence

from aiodag.concurrency import all_or_none
from aiodag.controller import backoff, connections
from aiodag.controller.workers import Context, State, WorkerHandle
from aiodag.errors import ActorDiedError, GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import GoneForGoodError, Launcher, WorkerSpec
from aiodag.serialization.failures import summarize
from aiodag.serialization.picklers import pickle_with_code

logger = logging.getLogger("aiodag")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
"""The pause after a death is short, because a request may have caused it, and the others should not pay for that."""
_STEADY_SECONDS = 10.0
"""A replica that has lived this long is restarted after the shortest pause again."""


def specs_for(actor: Actor, name: str, launcher: Launcher) -> list[list[WorkerSpec]]:
    """Gives them by replica and rank."""
    options = actor._options
    try:
        blueprint = pickle_with_code(actor._blueprint) if launcher.needs_blueprint(actor) else None
    except Exception as error:
        what = f"the class or the constructor's arguments of {name}"
        raise GraphError(f"{what} cannot be pickled: {summarize(error)}") from error
    replicas = [f"{name}[{index}]" for index in range(options.replicas)] if options.replicas > 1 else [name]
    return [
        [
            WorkerSpec(actor, f"{label} rank {n}" if options.ranks > 1 else label, index, n, blueprint=blueprint)
            for n in range(options.ranks)
        ]
        for index, label in enumerate(replicas)
    ]


class Replica:
    """Its reconcile loop goes round STARTING, READY, DRAINING and STOPPED for as long as the replica is wanted."""

    def __init__(self, specs: list[WorkerSpec], context: Context) -> None:
        """The launcher must have prepared the specs."""
        self.name = specs[0].name.removesuffix(" rank 0")
        self.state = State.STARTING
        self.workers: list[WorkerHandle] = []
        self.pid: int | None = None
        self.loss: str | None = None
        """If the replica will not come back, this says why."""
        self.outage: str | None = None
        """If it is lost, or its starts keep failing, this says why nobody should wait for it."""
        self.restarts = 0
        self.start_seconds = 0.0
        self.watchers: dict[Callable[[Replica], None], None] = {}
        """They are called, in their order, when it becomes ready, goes down, begins an outage or is lost."""
        self._specs = specs
        self._busy_before = 0.0
        self._context = context
        self._start_error: Exception | None = None
        self._changed, self._draining = asyncio.Event(), asyncio.Event()
        self._is_wanted = True
        self.life = asyncio.create_task(self._reconcile(), name=f"aiodag actor {self.name}")
        self.life.add_done_callback(lambda _: context.launcher.release(specs))
        self.life.add_done_callback(lambda _: self._lose(f"the actor {self.name} was stopped"))

    @property
    def leader(self) -> WorkerHandle | None:
        """Gives the worker that takes its calls, while it is ready."""
        return self.workers[0] if self.state is State.READY else None

    @property
    def busy_seconds(self) -> float:
        return self._busy_before + sum(worker.busy_seconds for worker in self.workers[:1])

    async def started(self) -> None:
        while self.state is not State.READY:
            if self.outage is not None:
                raise self._start_error or ActorDiedError(self.outage)
            await self._changed.wait()

    def stop(self) -> None:
        """`life` ends once nothing of it is left."""
        self._is_wanted = False
        if self.state is State.READY:
            self._drain()
        else:
            self.life.cancel()

    def _drain(self) -> None:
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
                self.state = State.DRAINING
                await self._stop_workers()
                self.state = State.STOPPED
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
        if self.restarts:
            await self._context.launcher.prepare(self._specs, is_restart=True)
        self._busy_before = self.busy_seconds
        self.workers = workers = [WorkerHandle(spec, self._context, self._on_death) for spec in self._specs]
        await all_or_none(map(connections.greet, workers))
        with contextlib.ExitStack() as tickets:
            setups = await connections.join_ranks(workers, tickets)
            await all_or_none(worker.build(setup) for worker, setup in zip(workers, setups, strict=True))
        if death := next((worker.death for worker in workers if worker.death), None):
            raise ActorDiedError(death)
        if self.outage is not None:
            logger.warning("the actor %s is back", self.name)
        self.pid, self.outage = workers[0].pid, None

    def _on_failed_start(self, error: Exception, count: int) -> None:
        cause = f"the actor {self.name} failed to restart: {summarize(error)}"
        if not self.restarts:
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
        if self.state is not State.READY or self.life.cancelling():
            return
        assert worker.death is not None
        self._drain()
        for each in self.workers:
            each.kill(worker.death)
        if self._may_restart():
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
        self._changed.set()
        self._changed.clear()
        for watcher in list(self.watchers):
            watcher(self)

    async def _stop_workers(self) -> None:
        for worker in self.workers:
            worker.stop()
        while lives := [worker.life for worker in self.workers if not worker.life.done()]:
            with contextlib.suppress(asyncio.CancelledError):  # `stop` has been noted, and they end soon.
                await asyncio.wait(lives)


Directory = Mapping[Actor, tuple[str, Sequence[Replica]]]
"""A directory gives each actor of a graph or a flow its name there, and its replicas."""
