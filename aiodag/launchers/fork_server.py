"""`python -m aiodag.launchers SOCKET` forks local actors' processes, and reports how each of them ends.

It has loaded the worker and nothing of the user's, and has no threads, so forking it is safe. Its children start at
once, and have their code at the same addresses. That makes a hop between two on one core a quarter quicker, because the
processor's predictions still hold after the switch.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import select
import signal
import socket
import sys
import threading

from aiodag.errors import NodeError
from aiodag.launchers import signals
from aiodag.launchers.modules import Shipped
from aiodag.launchers.reaper import Reaper
from aiodag.transport.sockets import keep_private
from aiodag.worker.host.main import run_worker

DESCRIPTORS = ("settings", "report", "link", "parent_death_pipe", "stdout", "stderr")
"""These come with each request. `settings` is a file with the pickled Environment and settings."""


def serve(requests: socket.socket) -> dict[str, int] | None:
    """Gives each child its descriptors. In the fork server, it gives None once the driver and all actors are gone."""
    reaper = Reaper()
    deaths, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    events = select.poll()
    for each in (requests, deaths):
        events.register(each, select.POLLIN)
    has_driver = True
    with requests, deaths, wakeup:
        while has_driver or reaper.reports:
            ready = dict(events.poll(reaper.timeout_ms))
            if deaths.fileno() in ready:
                deaths.recv(4096)
            reaper.reap()
            if requests.fileno() not in ready:
                continue
            if not (received := socket.recv_fds(requests, 1, len(DESCRIPTORS))[1]):
                has_driver = False
                events.unregister(requests)
            elif descriptors := _fork(dict(zip(DESCRIPTORS, received, strict=True)), reaper):
                return descriptors
    return None


def _fork(descriptors: dict[str, int], reaper: Reaper) -> dict[str, int] | None:
    report = descriptors.pop("report")
    if not (pid := os.fork()):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in (report, *reaper.reports.values()):
            os.close(other)
        os.setpgid(0, 0)
        return descriptors
    with contextlib.suppress(OSError):  # Here too, so that the group exists once its number is known.
        os.setpgid(pid, pid)
    reaper.add(pid, report)
    for descriptor in descriptors.values():
        os.close(descriptor)
    return None


def become_actor(descriptors: dict[str, int]) -> None:
    """Takes on what a process started by the driver would have inherited, when the actor was first started."""
    parent_death_pipe = keep_private(socket.socket(fileno=descriptors["parent_death_pipe"]))
    _die_with_driver(parent_death_pipe)
    signals.restore_in_forked_children()
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(descriptors[name], number)
        os.close(descriptors[name])
    with open(descriptors["settings"], "rb") as file:
        environment, settings = pickle.load(file)
    os.environ.clear()
    os.environ.update(environment.variables)
    with contextlib.suppress(OSError):  # A newer release may have replaced it.
        os.chdir(environment.folder)
    sys.path[:] = environment.import_path
    sys.meta_path.insert(0, Shipped(environment.sources, on_drivers_disk=True))
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as shown_by_top:
        shown_by_top.write(settings["name"])
    if "PYTHONBREAKPOINT" not in os.environ:  # A remote debugger needs no terminal.
        sys.breakpointhook = _refuse_breakpoint
    run_worker(socket.socket(fileno=descriptors["link"]), **settings)
    parent_death_pipe.detach()  # It guards this process to its very end.


def _refuse_breakpoint(*_: object, **__: object) -> None:
    raise NodeError(
        "breakpoint() has no terminal in an actor's own process. "
        'Write aiodag.compile(graph, launcher="inline"), or aiodag serve --launcher inline'
    )


def _die_with_driver(parent_death_pipe: socket.socket) -> None:
    """Nothing is ever sent on `parent_death_pipe`, so it becomes readable only when the driver's end closes."""
    if sys.platform == "linux":
        # The kernel does it, because a method that holds the GIL would keep a thread from acting.
        fcntl.fcntl(parent_death_pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_death_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_death_pipe, fcntl.F_SETFL, os.O_ASYNC)
        if _is_readable(parent_death_pipe):
            signal.raise_signal(signal.SIGKILL)
    else:

        def watch() -> None:
            parent_death_pipe.recv(1)
            signal.raise_signal(signal.SIGKILL)

        threading.Thread(target=watch, daemon=True).start()


def _is_readable(parent_death_pipe: socket.socket) -> bool:
    events = select.poll()
    events.register(parent_death_pipe, select.POLLIN)
    return bool(events.poll(0))


def main() -> None:
    signals.ignore_stop_signals()
    if descriptors := serve(socket.socket(fileno=int(sys.argv.pop()))):
        become_actor(descriptors)
