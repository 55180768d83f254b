"""Moves the requests that have not started from one version's client to the next one's."""

from __future__ import annotations

from aiodag.driver.requests.client import BaseClient
from aiodag.driver.requests.live import LiveInput
from aiodag.driver.requests.phases import SequenceState
from aiodag.driver.requests.request import Moved, Request
from aiodag.errors import ClosedError, InvalidInputError
from aiodag.serialization.failures import summarize


def move_unstarted(source: BaseClient, target: BaseClient) -> None:
    """They keep their order, and are not refused for the length of the queue, in which they had a place already."""
    broken: set[SequenceState | None] = set()
    for old in source.table.withdraw_unstarted():
        new, sequence = _make_successor(old, target), old.sequence
        if sequence is not None:
            sequence.client = target
        try:
            if sequence is not None and sequence in broken:
                raise ClosedError(sequence.refusal)
            old.user_context.run(_capture, old, new, target, sequence)
        except Exception as error:
            broken.add(sequence)
            if sequence is not None:
                target.table.break_sequence(sequence)
            target.table.fail(new, error.with_traceback(None))
        else:
            target.table.submit(new, sequence)
        old.discard()
        target.perform()
    source.perform()


def _make_successor(old: Request, target: BaseClient) -> Request:
    """Gives a new request, to which the user's future or stream now leads."""
    new = old.successor = target.new_request()
    new.number, new.name, new.since = next(target.table.ids), old.name, old.since
    new.priority, new.group = old.priority, old.group
    new.on_release, new.creator, new.reader = old.on_release, old.creator, old.reader
    new.future, old.future = old.future, None
    if new.future is not None:
        new.future.request = new
    if old.inbox is not None:
        new.open_stream()
        old.inbox.end(Moved)
    return new


def _capture(old: Request, new: Request, target: BaseClient, sequence: SequenceState | None) -> None:
    try:
        args, kwargs = old.arguments()
        values = target.inputs.match(args, kwargs)
        for each, value in zip(target.inputs, values, strict=True):
            if isinstance(value, LiveInput) and not each.is_live:
                raise TypeError(f"{each.name} was a stream when the request was made")
    except Exception as error:
        cause = str(error) if isinstance(error, TypeError) else summarize(error)
        raise InvalidInputError(
            f"the graph was updated while the request waited, and it no longer fits: {cause}"
        ) from None
    if target.has_live_inputs:
        values = target.take_live_inputs(new, values)
        old.live_inputs = {at: each for at, each in old.live_inputs.items() if each not in new.live_inputs.values()}
    new.capture(values, sequence)
    new.detach()
    new.keep_arguments(values, len(args), tuple(kwargs))
