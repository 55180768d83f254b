"""Actors as child processes of this one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from aiodag.channels.sockets import keep_private
from aiodag.launchers import gpus
from aiodag.launchers.base import Launcher, Process, Seat

_gpus_in_use: dict[Process, gpus.Shares] = {}


class LocalProcess(Process):
    def __init__(self, name: str, threads: int, shares: gpus.Shares, poll_window: float) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if shares:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(shares)
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as childs_ends:
            self.socket, link = socket.socketpair()
            on_failure.enter_context(self.socket)
            childs_ends.enter_context(link)
            self._lifeline, lifeline = socket.socketpair()
            on_failure.enter_context(keep_private(self._lifeline))
            childs_ends.enter_context(lifeline)
            descriptors = {"link": link.fileno(), "lifeline": lifeline.fileno()}
            settings = {
                **descriptors,
                "threads": threads,
                "poll_window": poll_window,
                "has_gpu": bool(shares),
            }
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "aiodag.worker", name, json.dumps(settings)],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=list(descriptors.values()),
                # Ctrl-C then reaches only the caller, which decides how its actors stop. Not a new session:
                # Linux schedules each as a group, and a process that polls yields only within its own.
                process_group=0,
            )
            on_failure.pop_all()
        _gpus_in_use[self] = shares

    def exit_reason(self) -> str | None:
        status = self._child.poll()
        if status is None:
            return None
        if status >= 0:
            return f"its process exited with status {status}"
        known = {each.value: each.name for each in signal.Signals}
        return f"its process was killed by {known.get(-status, f'signal {-status}')}"

    async def kill(self) -> None:
        # The whole group, so that what the actor started goes with it.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._lifeline.close()
        _gpus_in_use.pop(self, None)
        await self.wait(30)


class LocalLauncher(Launcher):
    def __init__(self) -> None:
        super().__init__()
        self._shares: dict[Seat, gpus.Shares] = {}

    async def prepare(self, seats: Sequence[Seat]) -> None:
        if wanted := {seat: seat.actor._options.num_gpus for seat in seats if seat.actor._options.num_gpus}:
            taken = [*_gpus_in_use.values(), *self._shares.values()]
            self._shares |= gpus.share_out(gpus.visible_gpus(), taken, wanted, {seat: seat.name for seat in seats})

    async def start(self, seat: Seat) -> Process:
        return LocalProcess(seat.name, seat.actor._options.threads, self._shares.pop(seat, {}), self.poll_window)
