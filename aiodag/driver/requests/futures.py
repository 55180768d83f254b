"""`dag.execute` returns a ResultFuture. It stands apart because a compiled class cannot derive from asyncio's."""

import asyncio
import warnings
from contextvars import ContextVar
from typing import Any

running_flow: ContextVar[Any] = ContextVar("aiodag_flow", default=None)
"""In a flow's body, it holds that call's request."""


class ResultFuture(asyncio.Future[Any]):
    """Its cancellation reaches its request at once, and not on the loop's next turn."""

    __slots__ = ("may_move", "request")
    request: Any
    may_move: bool
    """It is true if the request had to wait, so that an update may move it to another version."""

    def cancel(self, msg: Any | None = None) -> bool:
        if is_cancelled := super().cancel(msg):
            self.request.cancel()
        return is_cancelled

    def __str__(self) -> str:
        """This text could pass for the result, as in a prompt. It is no error, because a flow may just log it."""
        if running_flow.get() is not None:
            advice = "To use its result, write `result = await graph.execute(...)`"
            warnings.warn(f"a flow has turned a ResultFuture into text. {advice}", RuntimeWarning, stacklevel=2)
        return repr(self)
