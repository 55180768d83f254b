"""Keeps local actors running through a signal that is meant for the whole service.

systemd and Slurm signal every process of a service. Only the driver may act on that, because its requests need the
actors while they drain. The actors still end with the driver, however it ends.
"""

import os
import signal
import threading
from typing import Any

_STOP_SIGNALS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
"""Each signal is listed with its usual handler."""


def _ignore(*_: object) -> None:
    """This is a handler, because programs that an actor runs would inherit SIG_IGN."""


def ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)


def restore_in_forked_children() -> None:
    """This lets `multiprocessing` terminate them. The signals are blocked until then, or one could be lost."""
    before = threading.local()

    def block() -> None:
        before.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, before.mask)

    def restore() -> None:
        for number, default in _STOP_SIGNALS.items():
            if signal.getsignal(number) is _ignore:
                signal.signal(number, default)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
