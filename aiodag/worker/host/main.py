"""Runs a worker that has this process to itself."""

import os
import socket
import sys

from aiodag.worker.host.actor_loop import run_actor_loop
from aiodag.worker.host.output import label_output
from aiodag.worker.host.worker import Worker


def run_worker(
    sock: socket.socket, *, name: str, log_format: str, log_level: str, threads: int, poll_seconds: float, has_gpu: bool
) -> None:
    label_output(name, log_format, log_level)
    # Set before the actor's module is imported, so that an actor without torch need not load it.
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = str(threads)
    # After each parallel region, idle OpenMP threads would spin for milliseconds on cores that the next actor needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)

    async def serve() -> None:
        await Worker(sock, poll_seconds=poll_seconds, has_gpu=has_gpu, owns_process=True).serve()

    run_actor_loop(serve())
