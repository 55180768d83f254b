"""Keeps sockets out of forked children."""

import os
import socket
import weakref

_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_private(sock: socket.socket) -> socket.socket:
    """A closed socket is how a peer learns of a death, so no child of this process may hold it open."""
    sock.set_inheritable(False)
    _private.add(sock)
    return sock


def _close_private_sockets() -> None:
    for sock in list(_private):
        sock.close()


os.register_at_fork(after_in_child=_close_private_sockets)
