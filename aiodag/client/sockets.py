"""Sends a live input over a WebSocket, while the results come back over the same."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

import aiohttp

from aiodag import errors
from aiodag.client import wire
from aiodag.concurrency import close_iterable

_TURN_SECONDS = 0.001
_EXHAUSTED = object()
_SENT_WHOLE = (str, bytes, bytearray, memoryview, list, tuple, set, frozenset, Mapping)
_SIGNS_OF_A_VALUE = (
    "tolist",
    "keys",
    "model_dump",
    "__dataclass_fields__",
    "__attrs_attrs__",
    "__struct_fields__",
    "_value_",
)
"""Arrays, mappings, records and flags can be iterable too."""


def is_live(value: Any) -> bool:
    """Says whether it is an iterable that has no place in a body. A list has, and can stand for a stream there."""
    if isinstance(value, AsyncIterable | Iterator | range | deque):
        return True
    if isinstance(value, _SENT_WHOLE) or not isinstance(value, Iterable):
        return False
    return not any(hasattr(value, each) for each in _SIGNS_OF_A_VALUE)


def encode(value: Any, what: str) -> bytes:
    try:
        return wire.encode_arguments(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise errors.InvalidInputError(f"{what} cannot be sent: {error}") from error


class LiveArgument:
    """One task has the iterable from its first item to its close."""

    def __init__(self, key: int | str, iterable: Any) -> None:
        self.key = key
        self.error: Exception | None = None
        """The iterable has raised this."""
        self.streams = True
        """The server says whether the graph gives a stream, or one result."""
        self._iterable = iterable
        self._task: asyncio.Task[None] | None = None
        self._is_reading = self._is_wanted = False

    def start(self, socket: aiohttp.ClientWebSocketResponse[Any]) -> None:
        self._is_wanted = True
        self._task = asyncio.create_task(self._run(socket), name="aiodag live input")

    async def close(self) -> None:
        self._is_wanted = False
        if self._task is None:
            await close_iterable(self._iterable)
            return
        if self._is_reading:
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self, socket: aiohttp.ClientWebSocketResponse[Any]) -> None:
        opened = [self._iterable]
        try:
            self._is_reading = True
            await self._send(socket, opened)
        except Exception as error:
            self.error = error
            await socket.close(code=aiohttp.WSCloseCode.GOING_AWAY)
        finally:
            self._is_reading = False
            for each in reversed(opened):
                await close_iterable(each)

    async def _send(self, socket: aiohttp.ClientWebSocketResponse[Any], opened: list[Any]) -> None:
        iterable, is_async = self._iterable, isinstance(self._iterable, AsyncIterable)
        items: Any = aiter(iterable) if is_async else iter(iterable)
        opened += [items] if items is not iterable else []
        give_way_at = perf_counter() + _TURN_SECONDS
        while self._is_wanted:
            item = await anext(items, _EXHAUSTED) if is_async else next(items, _EXHAUSTED)
            data = None if item is _EXHAUSTED else encode(item, f"an item of {self.key!r}")
            try:
                await (socket.send_str("") if data is None else socket.send_bytes(data))
            except (OSError, aiohttp.ClientError):
                return  # The reader finds out why.
            if data is None:
                return
            if perf_counter() > give_way_at:
                await asyncio.sleep(0)
                give_way_at = perf_counter() + _TURN_SECONDS
