"""`python -m aiodag.launchers SOCKET`: forks local actors' processes, and reports how each of them ends.

It has loaded the worker and nothing of the user's, and has no threads, so forking it is safe. Its children start at
once, and have their code at the same addresses. That makes a hop between two on one core a quarter quicker, because the
processor's predictions still hold after the switch.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
import threading
from typing import Any

from aiodag.channels.sockets import keep_private
from aiodag.worker.process import run_worker

DESCRIPTORS = ("order", "report", "link", "lifeline", "stdout", "stderr")
"""What comes with each request. `order` is a file of JSON, and `report` gets two lines: the pid and the exit status."""


def serve(requests: socket.socket) -> dict[str, int] | None:
    """Returns in each child, with its descriptors, and in the nursery once the caller is done with it."""
    reports: dict[int, int] = {}
    deaths, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    stirring = select.poll()
    for each in (requests, deaths):
        stirring.register(each, select.POLLIN)
    with requests, deaths, alarm:
        while True:
            if deaths.fileno() in dict(stirring.poll()):
                deaths.recv(4096)
                _reap(reports)
                continue
            if not (received := socket.recv_fds(requests, 1, len(DESCRIPTORS))[1]):
                return None
            descriptors = dict(zip(DESCRIPTORS, received, strict=True))
            report = descriptors.pop("report")
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for other in (report, *reports.values()):
                    os.close(other)
                os.setpgid(0, 0)
                return descriptors
            with contextlib.suppress(OSError):  # Here too, so that the group exists once its number is known.
                os.setpgid(pid, pid)
            reports[pid] = report
            _write(report, pid)
            for descriptor in descriptors.values():
                os.close(descriptor)


def _reap(reports: dict[int, int]) -> None:
    while reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        _write(report := reports.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))
        os.close(report)


def _write(report: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(report, b"%d\n" % number)


def become_actor(descriptors: dict[str, int]) -> None:
    """Takes on what a process started by the caller just now would have inherited."""
    lifeline = keep_private(socket.socket(fileno=descriptors["lifeline"]))
    _die_with_caller(lifeline)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(descriptors[name], number)
        os.close(descriptors[name])
    with open(descriptors["order"], "rb") as file:
        order: dict[str, Any] = json.load(file)
    os.environ.clear()
    os.environ.update(order["environment"])
    os.chdir(order["folder"])
    sys.path[:] = order["path"]
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as shown_by_top:
        shown_by_top.write(order["settings"]["name"])
    run_worker(socket.socket(fileno=descriptors["link"]), **order["settings"])
    lifeline.detach()  # It guards this process to its very end.


def _die_with_caller(lifeline: socket.socket) -> None:
    """Nothing is ever sent on `lifeline`, so it stirs only when the caller's end closes."""
    if sys.platform == "linux":
        # The kernel does it, because a method that holds the GIL would keep a thread from acting.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        if _has_stirred(lifeline):
            os.killpg(0, signal.SIGKILL)
    else:

        def watch() -> None:
            lifeline.recv(1)
            os.killpg(0, signal.SIGKILL)

        threading.Thread(target=watch, daemon=True).start()


def _has_stirred(lifeline: socket.socket) -> bool:
    stirring = select.poll()
    stirring.register(lifeline, select.POLLIN)
    return bool(stirring.poll(0))


def main() -> None:
    if descriptors := serve(socket.socket(fileno=int(sys.argv.pop()))):
        become_actor(descriptors)
