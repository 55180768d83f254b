"""A request that an actor makes to a graph that it holds belongs to the call that made it."""

from aiodag.driver.requests.request import Request
from aiodag.scheduling import inner_group
from aiodag.worker.engine.coroutine_ops import current_call


def adopt_into_call(request: Request) -> None:
    """It is cancelled with that call's request. A task that has outlived its call makes requests of its own."""
    if (current := current_call.get()) is None:
        return
    op, run, activity = current
    if activity not in op.tracker.activities:
        return
    request.name, cancel = run.name or run.id, request.cancel
    request.group = inner_group(run.group, run.id, bool(run.inner_requests))
    run.inner_requests += 1

    def on_release(_: Request) -> None:
        run.inner_requests -= 1
        run.cancellers = tuple(each for each in run.cancellers if each is not cancel)

    run.cancellers += (cancel,)
    request.on_release += (on_release,)
