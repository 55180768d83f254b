"""Runs actors as processes that descend from this one."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from aiodag.compiler.placement import Affinity, Tie
from aiodag.launchers import gpus
from aiodag.launchers.base import Launcher, Process, Ties, WorkerSpec, warn_of_ray_options
from aiodag.launchers.environment import Environment, import_path
from aiodag.launchers.fork_server import DESCRIPTORS
from aiodag.launchers.reaper import signal_group
from aiodag.transport.sockets import keep_private

_EXIT_SECONDS = 30

_gpus_in_use: weakref.WeakKeyDictionary[WorkerSpec, gpus.Shares] = weakref.WeakKeyDictionary()
"""A spec keeps its GPUs through its restarts, so that its transports still fit afterwards."""


class ForkServer:
    """This process forks the actors. It lasts as long as any of them."""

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
                # Ctrl-C then reaches only the driver, which decides how its actors stop. A new session would not
                # do: Linux schedules each as a group, and a process that polls yields only within its own.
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
    def __init__(self, fork_server: ForkServer, environment: Environment, settings: dict[str, Any]) -> None:
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as childs_ends:
            on_failure.callback(fork_server.close_if_unused)
            file = childs_ends.enter_context(tempfile.TemporaryFile())
            pickle.dump((environment, settings), file)
            file.seek(0)
            descriptors, ends = {"settings": file.fileno(), "stdout": 1, "stderr": 2}, []
            for name in ("link", "parent_death_pipe", "report"):
                ours, theirs = socket.socketpair()
                ends.append(on_failure.enter_context(keep_private(ours)))
                descriptors[name] = childs_ends.enter_context(theirs).fileno()
            fork_server.fork(descriptors)
            on_failure.pop_all()
        self.socket, self._parent_death_pipe, self._report = ends
        self._report.setblocking(False)
        self._reported = b""
        self._fork_server = fork_server

    def _read_report(self) -> tuple[list[int], bool]:
        """Gives as much of the pid and the exit status as is known, and whether that is all there will be."""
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
            if len(numbers) == 2:  # Otherwise it is the fork server that has died, which an actor survives.
                on_exit()

        loop.add_reader(self._report.fileno(), on_report)

    async def kill(self) -> None:
        asyncio.get_running_loop().remove_reader(self._report.fileno())
        if len(numbers := self._read_report()[0]) == 1:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(numbers[0], signal.SIGKILL)
        self._parent_death_pipe.close()  # A process that has yet to be forked will find it closed.
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_SECONDS):
                    while not self._read_report()[1]:  # The reaper ends what the actor had started.
                        await asyncio.sleep(0.002)
        finally:
            for pid in self._read_report()[0][:1]:
                signal_group(pid, signal.SIGKILL)  # In case the reaper could not.
            self._report.close()
            self._fork_server.children -= 1
            self._fork_server.close_if_unused()


class LocalLauncher(Launcher):
    def __init__(self) -> None:
        super().__init__()
        self._fork_server: ForkServer | None = None

    async def prepare(self, specs: Sequence[WorkerSpec], ties: Ties = (), *, is_restart: bool = False) -> None:
        if is_restart:
            return
        warn_of_ray_options(specs, "local")
        if wanted := {spec: spec.actor._options.num_gpus for spec in specs if spec.actor._options.num_gpus}:
            visible, order = gpus.visible_gpus()
            taken = dict(_gpus_in_use)
            names = {spec: spec.name for spec in wanted}
            given = gpus.share_out(visible, taken, wanted, names, _between_specs(ties, [*taken, *wanted]))
            _gpus_in_use.update(given)
            for spec in specs:  # One that asked for no GPU sees none, or it could take another's memory.
                spec.template.environment = _with(spec.template.environment, order | {"CUDA_VISIBLE_DEVICES": ""})

    def release(self, specs: Sequence[WorkerSpec]) -> None:
        for spec in specs:
            _gpus_in_use.pop(spec, None)

    async def start(self, spec: WorkerSpec) -> Process:
        if self._fork_server is None or not self._fork_server.is_open:
            self._fork_server = ForkServer()
        environment = spec.template.environment
        if shares := _gpus_in_use.get(spec):
            environment = _with(environment, {"CUDA_VISIBLE_DEVICES": ",".join(shares)})
        return LocalProcess(self._fork_server, environment, self._settings(spec, bool(shares)))


def _with(environment: Environment, variables: dict[str, str]) -> Environment:
    return dataclasses.replace(environment, variables=environment.variables | variables)


def _between_specs(ties: Ties, specs: Sequence[WorkerSpec]) -> list[Tie[WorkerSpec]]:
    """Rank 0 has an actor's edges and collectives. The ranks of a replica are NCCL peers of each other too."""
    leaders = {spec.actor: spec for spec in specs if not spec.rank}
    between_actors = [tie for tie in ties if tie.one in leaders and tie.other in leaders]
    return [Tie(tie.affinity, leaders[tie.one], leaders[tie.other]) for tie in between_actors] + [
        Tie(Affinity.APART, one, other)
        for one, other in itertools.combinations([spec for spec in specs if spec.actor._options.ranks > 1], 2)
        if one.actor is other.actor and one.replica == other.replica
    ]
