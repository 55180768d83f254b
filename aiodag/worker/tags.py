"""A request's name and trace. They travel ahead of its values, and only if it has either."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from aiodag.channels import frames
from aiodag.logs import request_id
from aiodag.worker.figures import wall_clock_lead

if TYPE_CHECKING:
    from aiodag.worker.runs import Run
    from aiodag.worker.steps import Step


class Tag(NamedTuple):
    request_id: str | None
    parent: bytes | None
    """The caller's span, as the caller will need it back."""


class Span(NamedTuple):
    """The caller makes a span of it, so that actors need no SDK."""

    parent: bytes
    node: str
    start_ns: int
    end_ns: int
    wait_seconds: float
    batch_size: int | None
    error: str | None


@contextlib.contextmanager
def named_after(runs: Sequence[Run]) -> Iterator[None]:
    names = dict.fromkeys(run.tag.request_id for run in runs if run.tag and run.tag.request_id)
    token = request_id.set(",".join(names) or None)
    try:
        yield
    finally:
        request_id.reset(token)


def report_span(run: Run, step: Step, ready_at: float, started: float, batch_size: int | None = None) -> None:
    """Call it as the call ends."""
    if run.tag and run.tag.parent:
        lead = wall_clock_lead()
        start, end = int((started + lead) * 1e9), int((perf_counter() + lead) * 1e9)
        error = run.failure[1] if run.failure and run.failure[0] is step else None
        span = Span(run.tag.parent, step.call.name, start, end, started - ready_at, batch_size, error)
        run.graph.caller.send(frames.SPAN, payload=pickle.dumps(span))
