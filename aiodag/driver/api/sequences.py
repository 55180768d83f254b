"""A sequence's requests run one at a time, and share their states."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any, Self

from aiodag.compiler.inputs import Inputs
from aiodag.driver.api.streams import Stream
from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.phases import SequenceState

_numbers = itertools.count(-1, -1)
"""A state's owner is a sequence's number or a request's id, so the two must not collide."""


class Sequence:
    """Use it with `async with`. Leaving lets its requests end, unless that is by an exception or out of a stream."""

    def __init__(self, inputs: Inputs, client: BaseClient, dag: object) -> None:
        self._dag = dag  # It closes once nothing refers to it.
        self._inputs = inputs
        self._client = client
        self._state = SequenceState(next(_numbers))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        current = self._state.current
        self._client.table.end_sequence(self._state)
        if current is not None and (error_type is not None or current.reader is asyncio.current_task()):
            for request in [*reversed(self._state.backlog), current]:
                request.cancel()
        self._client.perform()

    def execute(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        return self._client.submit(self._client.new_request(), self._inputs.match(args, kwargs), self._state)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        return Stream(self._client, self._inputs.match(args, kwargs), self._state, self._dag)
