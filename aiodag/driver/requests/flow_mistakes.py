"""Says what to write when a flow's body lacks an await, or uses one of its graphs in another wrong way."""

import dataclasses
import itertools
import re
import types
from typing import Any

from aiodag.compiler.plan import FlowPlan
from aiodag.driver.requests.futures import ResultFuture
from aiodag.errors import InvalidInputError, NodeError
from aiodag.serialization.failures import RemoteTraceback, summarize

_MOST_SEARCHED = 64
"""This many parts of a result are searched for a missing await."""
_MISTAKES = {
    "lacks an await": re.compile("ResultFuture|'coroutine' object|await wasn't used with future"),
    "misuses a graph": re.compile("'Stream' object|object Stream can't be used|'Dag' object is not callable"),
}
"""Python's messages name the type that was misused."""


def check_awaited(result: Any) -> None:
    parts = [result]
    for part in itertools.islice(parts, _MOST_SEARCHED):
        if (kind := type(part)) is ResultFuture or kind is types.CoroutineType:
            raise TypeError(f"its result holds a {kind.__name__!r} object")
        if kind is dict or kind is list or kind is tuple:
            parts += itertools.islice(part.values() if kind is dict else part, _MOST_SEARCHED // 4)
        elif dataclasses.is_dataclass(kind):
            parts.append(getattr(part, "__dict__", None))


def explain_misuse(plan: FlowPlan, cause: Exception) -> NodeError | None:
    """An actor's errors, and those that an inner flow has explained, pass as they are."""
    is_misuse = isinstance(cause, TypeError | AttributeError | RuntimeError | NodeError | InvalidInputError)
    if not is_misuse or isinstance(cause.__cause__, RemoteTraceback):
        return None
    text = summarize(cause)
    found = [mistake for mistake, pattern in _MISTAKES.items() if pattern.search(text)]
    if not found or found[0] in text:
        return None
    graph = next(iter(plan.graphs), "graph")
    error = NodeError(
        f"the flow {plan.name} {found[0]} ({cause}). Write `result = await {graph}.execute(...)`, "
        f"or `async for item in {graph}.stream(...)`"
    )
    error.__cause__ = cause
    return error
