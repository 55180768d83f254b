"""Reads a worker's status. The control thread does, because the question matters most while a `def` blocks the loop."""

from __future__ import annotations

from collections import Counter
from time import perf_counter

from aiodag.observability.waiting import Status
from aiodag.worker.engine.activity import Tracker
from aiodag.worker.engine.graphs import LoadedGraph
from aiodag.worker.engine.table import ACTIVE, HELD, WAITING


def read_status(tracker: Tracker, graph: LoadedGraph | None, asked: set[int]) -> Status:
    """`graph` is None while a `def` keeps the actor's thread from adding it."""
    status, now = Status(busy_seconds=tracker.busy_until_now()), perf_counter()
    # Running activities come last. So a batch that holds a stream's item overwrites what that stream's call says.
    for activity in sorted(tracker.activities.copy(), key=lambda each: each.since):
        label, since, waits = activity.label, activity.since, activity.waits
        if since and not waits:
            status.is_busy = True
            status.blocker = label.name if label.blocks_loop else status.blocker
            if label.call_timeout and now - since > label.call_timeout:
                status.overdue = f"{label.name} ran past its call_timeout of {label.call_timeout:g} s"
        if activity.run is not None and activity.run.id in asked:
            cause = waits[0] if waits else "its method to return" if since else activity.idle
            status.open_calls[activity.run.id, label.call] = cause
    if graph is not None:
        _add_graph(status, graph, asked)
    return status


def _add_graph(status: Status, graph: LoadedGraph, asked: set[int]) -> None:
    ops, queued = graph.ops, Counter[int]()
    status.started = dict.fromkeys(asked.intersection(graph.table.forgotten.copy()), len(ops))
    for run in graph.table.requests.copy().values():
        status.is_busy, cursor = True, run.cursor
        if run.id in asked:
            status.started[run.id] = cursor
        if run.phase is not ACTIVE:
            continue
        status.present += bool(run.running or run.turn is not WAITING)
        if run.turn is not WAITING and cursor < len(ops):
            queued[ops[cursor].call.number] += 1
        if run.turn is HELD:
            status.held.add(run.id)
        # Items count as queued, unless their call waits for its own reader.
        if (streams := run.streams) and not any(writer.full for writer in streams.writers.values()):
            for call in (each for each in graph.program.calls if each.maps):
                queued[call.number] += min(len(reader.entries) for reader in streams.readers[call.number])
    status.queued, status.sent_bytes = dict(queued), graph.sent_bytes.copy()
    status.calls = {op.call.number: (op.calls, op.errors, op.seconds, op.wait_seconds, op.batches) for op in ops}
