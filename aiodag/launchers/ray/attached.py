"""Starts a worker on a thread of a Ray actor that exists already. Ray's core worker is used only here."""

from __future__ import annotations

import asyncio
import sys
import threading
from typing import Any

import uvloop

from aiodag.launchers.ray.exit_watcher import watching_exit
from aiodag.launchers.ray.host import Location, accept_controller, listen
from aiodag.ray_interop.actors import AttachedActor, call_in
from aiodag.worker.host.attached import AttachedInvoker
from aiodag.worker.host.gpu_health import current_device
from aiodag.worker.host.worker import Worker


def start_worker(actor: AttachedActor, drivers_node: str | None, poll_seconds: float) -> Any:
    """Gives a reference to the worker's Location."""
    return call_in(actor._handle, _start_thread, drivers_node, poll_seconds, bool(actor._options.num_gpus))


def _start_thread(instance: Any, drivers_node: str | None, poll_seconds: float, has_gpu: bool) -> Location:
    listener, location = listen(drivers_node)
    device = current_device()

    async def serve(sock: Any) -> None:
        if device:  # A new thread starts on device 0, whichever the actor's constructor chose.
            sys.modules["torch"].cuda.set_device(device)
        with watching_exit(sock):
            await Worker(
                sock, poll_seconds=poll_seconds, has_gpu=has_gpu, invoker=AttachedInvoker(instance, _loop_of)
            ).serve()

    threading.Thread(
        target=lambda: uvloop.run(serve(accept_controller(listener))), name="aiodag worker", daemon=True
    ).start()
    return location


def _loop_of(method: Any) -> asyncio.AbstractEventLoop:
    """Finds Ray's loop for this coroutine. Each concurrency group has one, and `__ray_call__` runs on none."""
    import ray

    unlisted = ray._raylet.PythonFunctionDescriptor("", "")
    group = getattr(method, "__ray_concurrency_group__", None) or ""
    return ray._private.worker.global_worker.core_worker.get_event_loop(unlisted, group)[0]  # type: ignore[no-any-return]
