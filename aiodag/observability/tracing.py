"""Makes OpenTelemetry spans for the calls of a request that was made inside a sampled span."""

from __future__ import annotations

import logging
import pickle
import sys

from aiodag.protocol.messages import Span


def is_configured() -> bool:
    """The API is not imported here, because a program that has set an SDK up has imported it already."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return False
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def current_parent() -> bytes | None:
    from opentelemetry import trace

    context = trace.get_current_span().get_span_context()
    if not context.trace_flags.sampled:
        return None
    return pickle.dumps((context.trace_id, context.span_id, int(context.trace_flags), context.trace_state.to_header()))


def export(actor: str, facts: Span) -> None:
    try:
        _export(actor, facts)
    except Exception:  # A sampler may raise, and that must not pass for a fault of the link.
        logging.getLogger("aiodag").exception("a span could not be made")


def _export(actor: str, facts: Span) -> None:
    from opentelemetry import trace

    trace_id, span_id, flags, state = pickle.loads(facts.parent)
    parent = trace.SpanContext(trace_id, span_id, False, trace.TraceFlags(flags), trace.TraceState.from_header([state]))
    span = trace.get_tracer("aiodag").start_span(
        facts.node,
        trace.set_span_in_context(trace.NonRecordingSpan(parent)),
        attributes={"aiodag.actor": actor, "aiodag.wait_seconds": facts.wait_seconds},
        start_time=facts.start_ns,
    )
    if facts.batch_size is not None:
        span.set_attribute("aiodag.batch_size", facts.batch_size)
    if facts.error is not None:
        span.set_attribute("error.type", facts.error)
        span.set_status(trace.StatusCode.ERROR)
    span.end(facts.end_ns)
