"""Actors as objects in this process. Each has a thread and a loop, so that it behaves as it would elsewhere."""

import socket
import sys
import threading
from collections.abc import Sequence

import uvloop

from aiodag.errors import GraphError
from aiodag.graph.actors import Actor
from aiodag.launchers.base import Launcher, Process, Seat
from aiodag.worker.worker import Worker


class InlineProcess(Process):
    def __init__(self, actor: Actor, name: str) -> None:
        self.socket, theirs = socket.socketpair()
        torch = sys.modules.get("torch")
        has_gpu = bool(actor._options.num_gpus and torch and torch.cuda.is_available())

        async def serve() -> None:
            await Worker(theirs, poll_window=0, has_gpu=has_gpu, blueprint=actor._blueprint).serve()

        self._thread = threading.Thread(target=lambda: uvloop.run(serve()), name=f"aiodag {name}", daemon=True)
        self._thread.start()

    def exit_reason(self) -> str | None:
        return None if self._thread.is_alive() else "its thread ended"

    async def kill(self) -> None:
        """A thread cannot be killed. It ends by itself once its method returns and it finds the link closed."""
        await self.wait(0.1)


class InlineLauncher(Launcher):
    shares_memory = True

    def __init__(self) -> None:
        self.poll_window = 0  # Polling would only keep the GIL from the actors.

    async def prepare(self, seats: Sequence[Seat], *, is_restart: bool = False) -> None:
        """Resources are ignored."""
        for seat in seats:
            if seat.actor._options.ranks > 1:
                raise GraphError(
                    f"{seat.actor} has ranks, and torch.distributed has one default group per process: "
                    'use launcher="local"'
                )

    async def start(self, seat: Seat) -> Process:
        return InlineProcess(seat.actor, seat.name)
