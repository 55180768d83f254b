"""A sequence: requests that run one at a time and share their states."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Sequence as Values
from typing import Any, Self

from aiodag.compiler.inputs import Inputs
from aiodag.driver.admission import Admission
from aiodag.driver.flows import OpenFlow
from aiodag.driver.graphs import OpenGraph
from aiodag.driver.requests import Request
from aiodag.driver.streams import Stream
from aiodag.errors import ClosedError

_BROKEN = "an earlier request of this sequence failed or was cancelled, so its states may disagree"

_numbers = itertools.count(-1, -1)
"""A state's owner is a sequence's number or a request's, so they must not collide."""


class Sequence:
    """Use it with `async with`. Leaving lets its requests end, unless it is by an exception or out of a stream."""

    def __init__(self, inputs: Inputs, target: OpenGraph | OpenFlow, admission: Admission, dag: object) -> None:
        self._dag = dag  # It closes once nothing refers to it.
        self._inputs = inputs
        self._target = target
        self._admission = admission
        self._number = next(_numbers)
        self._current: Request | None = None
        self._line: deque[Request] = deque()
        self._broken = False
        self._ended = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._ended = True
        if self._current is None:
            self._target.drop_states(self._number)
        elif error_type is not None or self._current.reader is asyncio.current_task():
            for request in [*reversed(self._line), self._current]:
                request.cancel()

    def execute(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        values = self._inputs.match(args, kwargs)
        request = self._target.new_request()
        future = request.open_future(asyncio.get_running_loop())
        self._enter(request, values)
        return future

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        values = self._inputs.match(args, kwargs)
        request = self._target.new_request()
        stream = Stream(request, self._dag)
        self._enter(request, values)
        return stream

    def _enter(self, request: Request, values: Values[Any]) -> None:
        if self._broken or self._ended:
            request.admission = self._admission
            request.fail(ClosedError(_BROKEN if self._broken else "the sequence has ended"))
            return
        if self._admission.refuses(hold=self._current is not None):
            # It does not join the sequence: nothing runs, so the states still agree.
            self._admission.enter(request, values, hold=True)
            return
        request.sequence = self._number
        request.on_failure = self._break
        request.on_release = (self._on_release,)
        if self._current is None:
            self._current = request
        else:
            self._line.append(request)
        self._admission.enter(request, values, hold=self._current is not request)

    def _break(self) -> None:
        self._broken = True

    def _on_release(self, request: Request) -> None:
        if request is not self._current:
            return
        self._current = None
        while self._line:
            following = self._line.popleft()
            if following.settled:
                while self._line:
                    self._line.popleft().fail(ClosedError(_BROKEN))
            elif request.succeeded:
                self._current = following
                self._admission.resume(following)
                return
            else:
                following.fail(ClosedError(_BROKEN))
        if self._ended:
            self._target.drop_states(self._number)
