"""`dag.stream` returns a Stream."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.phases import SequenceState
from aiodag.driver.requests.request import Moved, Request
from aiodag.errors import ClosedError
from aiodag.graph.skipping import SKIP


class Stream:
    """This is an async iterator of a request's items. It ends without an error only if the whole request succeeded.

    - A producer runs at most 64 items, or 8 MB, ahead of its slowest reader. Other requests are not held up.
    - Closing the stream, dropping it or cancelling a read cancels the request. So does leaving the `async with` of its
      graph or its sequence.
    - A `break` alone cancels nothing while a variable still holds the stream. Use `contextlib.aclosing` then.
    - An error in a call that feeds this stream arrives after the items before it, unless one of them takes more than a
      second longer. Any other error arrives at once.
    """

    _over = True

    def __init__(
        self,
        client: BaseClient,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        sequence: SequenceState | None,
        dag: object,
    ) -> None:
        self._dag = dag  # This keeps the Dag open, which closes once nothing refers to it.
        self._loop = client.loop
        self._request = request = client.new_request()
        self._interrupted = False
        request.creator = asyncio.current_task()
        request.open_stream()
        self._reader = request.items_reader
        client.submit(request, args, kwargs, sequence)
        self._over = False

    def _follow(self) -> None:
        """An update may have moved the request before it started."""
        self._request = self._request.latest()
        self._reader = self._request.items_reader

    def read_ready(self) -> list[Any]:
        """Gives the items that have arrived, and does not wait. The stream's end or error is left for `anext`."""
        if self._request.successor is not None:
            self._follow()
        return [parts[0] for parts in self._reader.take_all() if parts[0] is not SKIP]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._interrupted:
            raise ClosedError("the stream was cancelled during an earlier read")
        self._request.reader = asyncio.current_task(self._loop)
        if (entries := self._reader.entries) and entries[0].item[0] is not SKIP:
            return self._reader.take()[0]
        try:
            while True:
                try:
                    if (item := (await self._reader.read())[0]) is not SKIP:
                        return item
                except Moved:
                    self._follow()
                    self._request.reader = asyncio.current_task(self._loop)
        except asyncio.CancelledError:
            self._interrupted = True
            self._leave()
            raise
        except Exception:
            self._over = True
            raise

    async def aclose(self) -> None:
        """Cancels the request, unless it has ended."""
        self._leave()

    def _leave(self) -> None:
        self._follow()
        if not self._over:
            self._over = True
            _abandon(self._request)
        self._reader.leave()

    def __del__(self) -> None:
        if not self._over:
            # The collector runs at any moment and on any thread, and the loop may have closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(_abandon, self._request)


def _abandon(request: Request) -> None:
    (request := request.latest()).cancel()
    # The sequence breaks even if the actors had finished, so that the outcome does not depend on who was quicker.
    if request.sequence is not None:
        request.sequence.client.table.break_sequence(request.sequence)
    request.items_reader.leave()
