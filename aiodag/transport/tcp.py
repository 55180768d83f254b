"""A link between hosts has to notice that the other end is unreachable.

Only the other host's kernel is asked, never its process, so a busy actor cannot be taken for a dead one.
"""

import contextlib
import socket
import struct
import sys

CUT_SECONDS = 5
"""A host may leave packets unanswered for this long."""

_INFO = struct.Struct("=BBBB52xI")
"""It reads Linux's tcp_info: state, ca_state, retransmits, probes, and milliseconds since the last acknowledgement."""
_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": CUT_SECONDS - 1, "TCP_SYNCNT": 2}


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def tune(sock: socket.socket) -> None:
    """The kernel then closes a link that is cut while it is idle, and gives up connecting after 7 s."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _OPTIONS.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_unanswered(sock: socket.socket) -> bool:
    """This is for a link with data on its way, which the kernel would go on sending for a quarter of an hour.

    TCP_USER_TIMEOUT would shorten that, but also closes a link whose reader is merely too busy to read.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
            _, _, retransmits, probes, silence = _INFO.unpack(info)
            return bool(max(retransmits, probes) >= 2 and silence > CUT_SECONDS * 1000)
    return False
