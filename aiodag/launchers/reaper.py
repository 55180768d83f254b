"""The fork server's reaper reports how each actor ended, and ends the processes that it left in its group.

Those get SIGTERM first, and SIGKILL only later. The resource trackers of `multiprocessing` and joblib ignore SIGTERM,
so they live long enough to remove the actor's shared memory and semaphores.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

_GRACE_SECONDS = 3.0
_CHECK_MILLISECONDS = 10
_PR_SET_CHILD_SUBREAPER = 36


def signal_group(group: int, number: int) -> bool:
    """Gives False if no process is left in it."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Reaper:
    def __init__(self) -> None:
        self.reports: dict[int, int] = {}
        """Each actor's pid has a socket, which is sent that pid and the exit status. It closes when the group ends."""
        self._deadlines: dict[int, float] = {}
        if sys.platform == "linux":
            # A container's first process may never collect orphans, whose group would then seem to live on.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    @property
    def timeout_ms(self) -> int | None:
        """Gives the time until `reap` is due, even if no child has ended."""
        return _CHECK_MILLISECONDS if self._deadlines else None

    def add(self, pid: int, report: int) -> None:
        self.reports[pid] = report
        self._tell(pid, pid)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (pid := ended[0]) in self.reports:
                    self._tell(pid, os.waitstatus_to_exitcode(ended[1]))
                    signal_group(pid, signal.SIGTERM)
                    self._deadlines[pid] = time.monotonic() + _GRACE_SECONDS
        for group, deadline in list(self._deadlines.items()):
            is_overdue = time.monotonic() > deadline
            if not signal_group(group, signal.SIGKILL if is_overdue else 0) or is_overdue:
                del self._deadlines[group]
                os.close(self.reports.pop(group))

    def _tell(self, pid: int, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self.reports[pid], b"%d\n" % number)
