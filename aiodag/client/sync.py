"""`SyncClient` is `Client` for code that has no event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from ssl import SSLContext
from typing import Any, Self

from aiodag import errors
from aiodag.client.client import Client
from aiodag.client.sockets import is_live
from aiodag.concurrency import settle

_EXHAUSTED = object()


class SyncClient:
    """This is `Client` for code that has no event loop. Use it with `with`, from any thread.

    It reads a live input on a thread of its own, so that iterator may block.

    Args:
        url: This is the server's address, with any path prefix.
        api_key: It is sent as a bearer token.
        retry_budget: A refused request is sent again for this many seconds from the call. 0 turns that off.
        ssl: This is an `ssl.SSLContext` that trusts the server's certificate, or False to check nothing.
        timeout: A call, or the wait for a stream's next item, raises `TimeoutError` after this many seconds.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        retry_budget: float = 5.0,
        ssl: SSLContext | bool = True,
        timeout: float | None = None,
    ) -> None:
        self._client = Client(url, api_key, retry_budget=retry_budget, ssl=ssl)
        self._timeout = timeout
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()
        stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._client, stopping), name="aiodag client", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, stopping.set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes its connections. Calls that other threads still wait for are cancelled, and raise `ClosedError`."""
        with self._lock:
            self._stop()
        self._thread.join()

    def execute(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Gives the graph's result or, for a stream, the list of its items.

        Args:
            name: This is the graph's name.
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.
        """
        args, kwargs = _unblocked(args, kwargs)
        return self._run(lambda: self._client.execute(name, *args, **kwargs))

    def stream(self, name: str, /, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        """Yields the graph's items. The request is sent at the first read, and leaving early cancels it.

        One argument may be an iterator or an async iterable. It feeds a live input, over a WebSocket.

        Args:
            name: This is the graph's name.
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.
        """
        args, kwargs = _unblocked(args, kwargs)
        return self._items(self._client.stream(name, *args, **kwargs))

    def _items(self, items: AsyncGenerator[Any, None]) -> Generator[Any, None, None]:
        reading = asyncio.Lock()

        async def step(work: Callable[[], Any]) -> Any:
            async with reading:  # A read that Ctrl-C has cancelled may not have ended yet.
                return await work()

        try:
            while (item := self._run(lambda: step(lambda: anext(items, _EXHAUSTED)))) is not _EXHAUSTED:
                yield item
        finally:
            with contextlib.suppress(errors.ClosedError):
                closing = self._start(lambda: step(items.aclose))
                if threading.current_thread() is not self._thread:  # The collector may run there.
                    with contextlib.suppress(CancelledError):
                        closing.result()

    def _start(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Future[Any]:
        async def in_time() -> Any:
            async with asyncio.timeout(self._timeout):
                return await work()

        with self._lock:
            if not self._stop.alive:
                raise errors.ClosedError("the client is closed")
            return asyncio.run_coroutine_threadsafe(in_time(), self._loop)

    def _run(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        future = self._start(work)
        try:
            return future.result()
        except CancelledError:
            raise errors.ClosedError("the client was closed during the call") from None
        finally:
            future.cancel()


def _serve(loop: asyncio.AbstractEventLoop, client: Client, stopping: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stopping.wait())
        runner.run(_cancel_all_and_close(client))


async def _cancel_all_and_close(client: Client) -> None:
    calls = asyncio.all_tasks() - {asyncio.current_task()}
    for task in calls:
        task.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    await client.close()


def _unblocked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def unblocked(value: Any) -> Any:
        return _ThreadedItems(value) if is_live(value) and not isinstance(value, AsyncIterable) else value

    return tuple(map(unblocked, args)), {name: unblocked(each) for name, each in kwargs.items()}


class _ThreadedItems:
    """An iterable may block, as a microphone's does. So one thread reads and closes it, and results flow meanwhile."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self._items = iter(iterable)
        self._work: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._reading: Future[Any] | None = None

    def _run(self) -> None:
        while True:
            outcome, function = self._work.get()
            settle(outcome, function)
            if function == self._close:
                return

    def _call(self, function: Callable[[], Any]) -> Future[Any]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="aiodag live input", daemon=True)
            self._thread.start()
        (outcome := Future[Any]()).set_running_or_notify_cancel()
        self._work.put((outcome, function))
        return outcome

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._reading = self._call(lambda: next(self._items, _EXHAUSTED))
        if (item := await asyncio.wrap_future(self._reading)) is _EXHAUSTED:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        """A read cannot be interrupted. If one is under way, the close follows it, and nobody waits for that."""
        is_reading, closing = self._reading is not None and not self._reading.done(), self._call(self._close)
        if not is_reading:
            await asyncio.wrap_future(closing)

    def _close(self) -> None:
        for each in {id(each): each for each in (self._items, self._iterable)}.values():
            if callable(close := getattr(each, "close", None)):
                close()
