"""A local actor's process: `python -m aiodag.worker NAME SETTINGS`. The name is there for `ps` to show."""

import fcntl
import json
import os
import signal
import socket
import sys
import threading

from aiodag.channels.sockets import keep_private
from aiodag.worker.process import run_worker


def die_with_parent(lifeline: socket.socket) -> None:
    """Nothing is ever sent on `lifeline`, so it stirs only when the parent's end closes."""
    if sys.platform == "linux":
        # The kernel does it, because a method that holds the GIL would keep a thread from acting.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    else:

        def watch() -> None:
            lifeline.recv(1)
            os.killpg(0, signal.SIGKILL)

        threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    settings = json.loads(sys.argv.pop())
    lifeline = keep_private(socket.socket(fileno=settings.pop("lifeline")))
    die_with_parent(lifeline)
    run_worker(socket.socket(fileno=settings.pop("link")), **settings)
