"""Sends one process's share of the load, and counts what comes of each request."""

import asyncio
import contextlib
import errno
import itertools
import random
import time
from collections.abc import Callable

import aiohttp

from aiodag_loadtest.arrivals import due_times
from aiodag_loadtest.metrics import Metrics
from aiodag_loadtest.plan import Plan
from aiodag_loadtest.replies import Failure, read_reply

# Shorter than servers' usual five seconds, or a request could go out on a connection that is being closed.
_KEEP_ALIVE = 2.0
_TIMER_STEP = 0.001
_LONGEST_BURST = 16
_EXAMPLE_LENGTH = 300
_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


class _Leaving(Exception):
    pass


def _leave() -> None:
    raise _Leaving


class _Items:
    """This times one stream's items. Gaps are handed on at once, so that a long stream takes no memory."""

    def __init__(self, on_gap: Callable[[float], None] | None) -> None:
        self.count = 0
        self.first = self.last = self.longest_gap = 0.0
        self._on_gap = on_gap

    def arrive(self) -> None:
        now = time.monotonic()
        if not self.count:
            self.first = now
        elif self._on_gap:
            self._on_gap(now - self.last)
            self.longest_gap = max(self.longest_gap, now - self.last)
        self.last = now
        self.count += 1


class Generator:
    def __init__(self, plan: Plan, process: int, start: float) -> None:
        """`start` is the warm-up's end on the monotonic clock, which all processes share."""
        self._target, self._load, self._limits = plan.target, plan.load, plan.objectives.limits
        self._process, self._start = process, start
        self._numbers = itertools.count(process, plan.load.processes)
        self._chance = random.Random(f"disconnects {plan.load.seed} {process}")
        self._metrics = Metrics()
        self._in_flight = 0
        self._session = aiohttp.ClientSession(
            # Any cap on connections would make requests wait here, and so close the loop.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            headers=plan.target.headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    def take_metrics(self) -> Metrics:
        """Gives what has happened since the last call."""
        taken, self._metrics = self._metrics, Metrics()
        return taken

    async def run(self) -> None:
        async with self._session, asyncio.TaskGroup() as tasks:
            await self._wait_until(self._start - self._load.warmup)
            if self._load.concurrency is None:
                await self._open_loop(tasks)
            else:
                for _ in range(self._process, self._load.concurrency, self._load.processes):
                    tasks.create_task(self._closed_loop())
        await self._wait_until(self._start + self._load.duration)

    async def _open_loop(self, tasks: asyncio.TaskGroup) -> None:
        for number, offset in enumerate(due_times(self._load, self._process)):
            due = self._start + offset
            if due > time.monotonic():
                await self._wait_until(due)
            elif number % _LONGEST_BURST == 0:
                # A generator that is behind must still read its replies, or requests would pile up in memory.
                await asyncio.sleep(0)
            self._in_flight += 1
            tasks.create_task(self._request(due))

    async def _closed_loop(self) -> None:
        while (now := time.monotonic()) < self._start + self._load.duration:
            self._in_flight += 1
            await self._request(now)
            await asyncio.sleep(0)  # A request can fail without ever yielding to the loop.

    async def _wait_until(self, moment: float) -> None:
        """The loop's timers count whole milliseconds, which would be most of a fast server's latency."""
        while (left := moment - time.monotonic()) > 0:
            if left < 2 * _TIMER_STEP and not self._in_flight:
                time.sleep(left)  # Exact, and there is no reply to keep waiting.
            else:
                await asyncio.sleep(max(left - _TIMER_STEP, _TIMER_STEP))

    async def _request(self, due: float) -> None:
        load, bodies = self._load, self._target.bodies
        body = bodies[next(self._numbers) % len(bodies)]
        leaves = self._chance.random() < load.disconnect
        measured = due >= self._start
        lag = time.monotonic() - due
        if measured:
            self._metrics.sent += 1
            if load.concurrency is None:
                self._metrics.durations["lag"].record(lag)
        items = _Items(self._record_gap if measured else None)
        try:
            if leaves:
                with contextlib.suppress(Failure, _Leaving):
                    await self._send_and_read(body, _leave, min(load.disconnect_after, load.timeout))
                self._metrics.disconnected += measured
            elif lag >= load.timeout:
                raise Failure("generator", "the load tester was more than --timeout behind its schedule")
            else:
                await self._send_and_read(body, items.arrive, load.timeout - lag)
                if measured:
                    self._record_success(due, items)
        except Failure as failure:
            if measured:
                self._record_failure(due, failure)
        finally:
            self._in_flight -= 1

    async def _send_and_read(self, body: bytes | None, on_item: Callable[[], None], timeout: float) -> None:
        target, response = self._target, None
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(target.method, target.url, data=body, allow_redirects=False) as response,
            ):
                await read_reply(response, on_item, target.needs_end_marker)
        except aiohttp.ClientConnectorError as error:
            raise Failure("generator" if error.errno in _OWN_LIMITS else "connect", str(error)) from None
        except TimeoutError:
            raise Failure("timeout", f"not finished {self._load.timeout:g} s after it was due") from None
        except aiohttp.ClientResponseError as error:
            raise Failure("bad_reply", error.message) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise Failure("connection_lost" if response is None else "cut_short", str(error)) from None

    def _record_gap(self, seconds: float) -> None:
        self._metrics.durations["gap"].record(seconds)

    def _record_success(self, due: float, items: _Items) -> None:
        metrics, now = self._metrics, time.monotonic()
        measures = {"latency": now - due}
        if items.count:
            measures["ttft"] = items.first - due
        if items.count > 1:
            measures["tpot"] = (now - items.first) / (items.count - 1)
        for name, seconds in measures.items():
            metrics.durations[name].record(seconds)
        metrics.succeeded += 1
        metrics.items += items.count
        metrics.first_success = min(metrics.first_success, now - self._start)
        metrics.last_success = now - self._start

        # A plain reply counts as its own first item, so a late one misses that limit too.
        judged = {"ttft": now - due, "tpot": 0.0, "gap": items.longest_gap} | measures
        if missed := [name for name, limit in self._limits.items() if judged[name] > limit]:
            metrics.over_limit.update(missed)
        else:
            metrics.good += 1

    def _record_failure(self, due: float, failure: Failure) -> None:
        metrics = self._metrics
        metrics.failures[failure.kind] += 1
        metrics.durations["failed_latency"].record(time.monotonic() - due)
        if failure.kind not in metrics.examples:
            printable = "".join(
                each if each.isprintable() else " " for each in self._target.redact(failure.detail)[:_EXAMPLE_LENGTH]
            )
            metrics.examples[failure.kind] = " ".join(printable.split())
