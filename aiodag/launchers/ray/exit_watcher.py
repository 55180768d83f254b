"""A small process runs beside each Ray actor. It breaks the actor's link to the driver when the actor ends.

The kernel closes that link by itself, unless native code has forked a child that holds a copy. Ray would not notice
the death either, because it too waits for a socket to close. This file runs as a script, and loads nothing of aiodag.
"""

import contextlib
import os
import select
import socket
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def watching_exit(link: socket.socket) -> Iterator[None]:
    import subprocess

    try:
        process = os.pidfd_open(os.getpid())
    except (AttributeError, OSError):  # It takes Linux 5.3.
        yield
        return
    descriptors = (process, link.fileno())
    command = [sys.executable, "-I", "-S", __file__, *map(str, descriptors)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors) as watcher:
        os.close(process)
        try:
            yield
        finally:
            watcher.kill()


def _watch(process: int, link: int) -> None:
    ending = select.poll()
    ending.register(process, select.POLLIN)
    ending.poll()
    with contextlib.suppress(OSError):
        socket.socket(fileno=link).shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
