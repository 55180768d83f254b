"""Actors as processes that descend from this one."""

import asyncio
import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from aiodag.channels.sockets import keep_private
from aiodag.launchers import gpus
from aiodag.launchers.base import Launcher, Process, Seat, warn_of_ray_options
from aiodag.launchers.environment import Environment, import_path
from aiodag.launchers.nursery import DESCRIPTORS
from aiodag.launchers.reaper import signal_group

_EXIT_SECONDS = 30

_gpus_in_use: dict[Process, gpus.Shares] = {}


class Nursery:
    """The process that forks the actors. It lasts as long as any of them."""

    def __init__(self) -> None:
        self.children = 0
        ours, theirs = socket.socketpair()
        self._requests = keep_private(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "aiodag.launchers", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path())},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches only the caller, which decides how its actors stop. Not a new session:
                # Linux schedules each as a group, and a process that polls yields only within its own.
                process_group=0,
            )

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def fork(self, descriptors: dict[str, int]) -> None:
        socket.send_fds(self._requests, [b"."], [descriptors[name] for name in DESCRIPTORS])
        self.children += 1

    def close_if_unused(self) -> None:
        if not self.children:
            self._requests.close()
            self._process.kill()
            self._process.wait()


class LocalProcess(Process):
    def __init__(
        self, nursery: Nursery, shares: gpus.Shares, environment: Environment, settings: dict[str, Any]
    ) -> None:
        if shares:
            variables = environment.variables | {"CUDA_VISIBLE_DEVICES": ",".join(shares)}
            environment = dataclasses.replace(environment, variables=variables)
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as childs_ends:
            on_failure.callback(nursery.close_if_unused)
            file = childs_ends.enter_context(tempfile.TemporaryFile())
            pickle.dump((environment, settings), file)
            file.seek(0)
            descriptors, ends = {"order": file.fileno(), "stdout": 1, "stderr": 2}, []
            for name in ("link", "lifeline", "report"):
                ours, theirs = socket.socketpair()
                ends.append(on_failure.enter_context(keep_private(ours)))
                descriptors[name] = childs_ends.enter_context(theirs).fileno()
            nursery.fork(descriptors)
            on_failure.pop_all()
        self.socket, self._lifeline, self._report = ends
        self._report.setblocking(False)
        self._reported = b""
        self._nursery = nursery
        _gpus_in_use[self] = shares

    def _read_report(self) -> tuple[list[int], bool]:
        """As much of the pid and the exit status as is known, and whether that is all there will be."""
        is_complete = False
        with contextlib.suppress(BlockingIOError):
            while data := self._report.recv(64):
                self._reported += data
            is_complete = True
        return list(map(int, self._reported.split())), is_complete

    def exit_reason(self) -> str | None:
        numbers, is_complete = self._read_report()
        if len(numbers) < 2:
            return "its process is gone" if is_complete else None
        if (status := numbers[1]) >= 0:
            return f"its process exited with status {status}"
        known = {each.value: each.name for each in signal.Signals}
        return f"its process was killed by {known.get(-status, f'signal {-status}')}"

    def watch(self, on_exit: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def on_report() -> None:
            numbers, is_complete = self._read_report()
            if is_complete or len(numbers) == 2:
                loop.remove_reader(self._report.fileno())
            if len(numbers) == 2:  # Otherwise it is the nursery that has died, which an actor survives.
                on_exit()

        loop.add_reader(self._report.fileno(), on_report)

    async def kill(self) -> None:
        asyncio.get_running_loop().remove_reader(self._report.fileno())
        if len(numbers := self._read_report()[0]) == 1:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(numbers[0], signal.SIGKILL)
        self._lifeline.close()  # One that is not born yet finds it cut.
        _gpus_in_use.pop(self, None)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_SECONDS):
                    while not self._read_report()[1]:  # The reaper ends what the actor had started.
                        await asyncio.sleep(0.002)
        finally:
            for pid in self._read_report()[0][:1]:
                signal_group(pid, signal.SIGKILL)  # In case the reaper could not.
            self._report.close()
            self._nursery.children -= 1
            self._nursery.close_if_unused()


class LocalLauncher(Launcher):
    def __init__(self) -> None:
        super().__init__()
        self._nursery: Nursery | None = None
        self._shares: dict[Seat, gpus.Shares] = {}

    async def prepare(self, seats: Sequence[Seat], *, is_restart: bool = False) -> None:
        if not is_restart:
            warn_of_ray_options(seats, "local")
            await self._read_environment(seats)
        if wanted := {seat: seat.actor._options.num_gpus for seat in seats if seat.actor._options.num_gpus}:
            taken = [*_gpus_in_use.values(), *self._shares.values()]
            self._shares |= gpus.share_out(gpus.visible_gpus(), taken, wanted, {seat: seat.name for seat in seats})

    def release(self, seats: Sequence[Seat]) -> None:
        for seat in seats:
            self._shares.pop(seat, None)

    async def start(self, seat: Seat) -> Process:
        if self._nursery is None or not self._nursery.is_open:
            self._nursery = Nursery()
        shares = self._shares.pop(seat, {})
        return LocalProcess(self._nursery, shares, self._environments[seat], self._settings(seat, bool(shares)))
