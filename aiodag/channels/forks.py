"""Gives a forked child its own copy of the received values that lie in shared memory.

Otherwise its writes would reach the parent, and it would see other values once the parent had let go of these.
The copies are made before the fork, because right after it the parent may change or free the originals.
"""

import mmap
import os
import threading

from aiodag.channels.mapping import PrivateCopy

Region = tuple[mmap.mmap, int, int]
"""A mapping, an offset in it and a size."""

shared_values: set[Region] = set()
"""Where each such value lies, while it is alive in this process."""

_copies: dict[int, dict[Region, PrivateCopy]] = {}
"""By the thread that is forking."""


def _copy_values() -> None:
    copies = _copies[threading.get_ident()] = {}
    for region in shared_values.copy():
        copies[region] = PrivateCopy(*region)


def _discard_copies() -> None:
    for copy in _copies.pop(threading.get_ident(), {}).values():
        copy.discard()


def _use_copies() -> None:
    copies = _copies.get(threading.get_ident(), {})
    while shared_values:
        region = shared_values.pop()
        # Another thread may have received a value between the copying and the fork.
        (copies.pop(region, None) or PrivateCopy(*region)).replace_original()
    _discard_copies()


os.register_at_fork(before=_copy_values, after_in_parent=_discard_copies, after_in_child=_use_copies)
