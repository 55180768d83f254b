"""A sequence's requests run one at a time, and share their states."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Self

from aiodag.driver.api.streams import Stream
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.phases import SequenceState

_numbers = itertools.count(-1, -1)
"""A state's owner is a sequence's number or a request's id, so the two must not collide."""


class Sequence:
    """This is a series of requests that share their `aiodag.State` objects. `Dag.sequence` makes it.

    Its requests run one at a time, in order, and on the same replicas. They are never retried. After one fails or is
    cancelled, or its stream is left early, the states may disagree. So later requests raise `ClosedError`. A request
    that is refused with `OverloadedError` never ran, and changes nothing.

    Leaving its `async with` lets its requests end. Leaving by an exception, or in the middle of reading a stream,
    cancels them.
    """

    def __init__(self, current_client: Callable[[], BaseClient], dag: object) -> None:
        self._dag = dag  # This keeps the Dag open, which closes once nothing refers to it.
        self._current_client = current_client
        self._loop = asyncio.get_running_loop()
        self._state = SequenceState(next(_numbers))

    @property
    def _client(self) -> BaseClient:
        """A sequence stays on the version that its first request has started on."""
        if self._state.workers is None and self._state.current is None:
            self._state.client = self._current_client()
        return self._state.client  # type: ignore[no-any-return]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        current, client = self._state.current, self._client
        client.table.end_sequence(self._state)
        if current is not None and (error_type is not None or current.reader is asyncio.current_task()):
            for request in [*reversed(self._state.backlog), current]:
                request.cancel()
        client.perform()

    def execute(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Does what `Dag.execute` does, after the sequence's earlier requests.

        Args:
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.

        Raises:
            ClosedError: The sequence has ended, or an earlier request of it has failed.
            ActorDiedError: A replica that held its states has died.
        """
        return (client := self._client).submit(client.new_request(), args, kwargs, self._state)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Does what `Dag.stream` does, after the sequence's earlier requests.

        Args:
            *args: These are the graph's positional inputs.
            **kwargs: These are its keyword inputs.
        """
        return Stream(self._client, args, kwargs, self._state, self._dag)

    def __del__(self) -> None:
        """Ends a sequence that is dropped while open. Otherwise it would hold its replicas and its version for ever."""
        if self._state.client is not None and not self._state.has_ended:
            # The collector runs at any moment and on any thread, and the loop may have closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(_end, self._state)


def _end(state: SequenceState) -> None:
    state.client.table.end_sequence(state)
    state.client.perform()
