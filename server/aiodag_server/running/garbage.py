"""Decides when a server collects garbage: rarely while it serves, and in full once an old version has stopped."""

import asyncio
import functools
import gc
from collections.abc import Awaitable
from typing import Any

from fastapi.dependencies import models as dependency_models

_YOUNG_OBJECTS = 10_000
_CACHE = type(functools.cache(len))


def collect_rarely() -> None:
    """What has been loaded stays, and nearly all that a request makes is freed by counting."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def collecting_after(ending: Awaitable[Any]) -> Awaitable[Any]:
    """An old version's modules and plans form cycles, and a server may never come to a full collection by itself."""

    def collect(_: object) -> None:
        # FastAPI caches what it has learnt of each endpoint, and an endpoint leads to its whole version.
        for each in vars(dependency_models).values():
            if isinstance(each, _CACHE):
                each.cache_clear()
        gc.unfreeze()
        gc.collect()
        gc.freeze()

    (ended := asyncio.ensure_future(ending)).add_done_callback(collect)
    return ended
