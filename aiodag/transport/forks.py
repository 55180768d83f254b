"""Gives a forked child its own copy of the received values that lie in shared memory.

Otherwise its writes would reach the parent, and it would see other values once the parent had let go of these.
The copy is made before the fork, because right after it the parent may change or free the original. The parent keeps
the copy while the value lives, so that all its children share one. It cannot switch to the copy itself, because another
of its threads may be writing to the original.
"""

import mmap
import os

from aiodag.transport.mapping import PrivateCopy

Region = tuple[mmap.mmap, int, int]
"""A region is a mapping, an offset in it and a size."""

shared_values: dict[Region, list[PrivateCopy]] = {}
"""It says where each such value lies while it is alive in this process, and holds its copy once there is one."""


def _copy_values() -> None:
    for region, copies in shared_values.copy().items():
        if copies:
            copies[0].refresh()
        else:
            copies.append(PrivateCopy(*region))


def _use_copies() -> None:
    while shared_values:
        region, copies = shared_values.popitem()
        # Another thread may have received a value between the copying and the fork.
        (copies[0] if copies else PrivateCopy(*region)).replace_original()


os.register_at_fork(before=_copy_values, after_in_child=_use_copies)
