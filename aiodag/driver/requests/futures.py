"""`dag.execute` returns a ResultFuture. It stands apart because a compiled class cannot derive from asyncio's."""

import asyncio
from typing import Any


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
