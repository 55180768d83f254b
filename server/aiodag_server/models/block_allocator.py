"""Hands out room in the KV cache, in blocks of one token.

A sequence reserves all that it could need before it starts, so none runs out later.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator


class BlockAllocator:
    def __init__(self) -> None:
        self.total: int | None = None
        self.used = 0
        self.holders = 0
        self._waiters: deque[asyncio.Event] = deque()

    @contextlib.asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[None]:
        """Sequences are served in order, so short ones cannot starve a long one. `tokens` must be within `total`."""
        assert self.total is not None
        self._waiters.append(turn := asyncio.Event())
        try:
            while self._waiters[0] is not turn or self.used + tokens > self.total:
                await turn.wait()
                turn.clear()
        finally:
            self._waiters.remove(turn)
            self._wake_first()
        self.used += tokens
        self.holders += 1
        try:
            yield
        finally:
            self.used -= tokens
            self.holders -= 1
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiters:
            self._waiters[0].set()
