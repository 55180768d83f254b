"""Maps shared memory without keeping a descriptor, and replaces parts of it with private memory. Linux only."""

import ctypes
import functools
import mmap
import os
from typing import Any

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MREMAP_MAYMOVE_FIXED = 3
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    libc.mremap.argtypes = [address, size, size, number, address]
    libc.munmap.argtypes = [address, size]
    libc.memcmp.argtypes = [address, address, size]
    libc.mmap.restype = libc.mremap.restype = address
    return libc


def _checked(address: int) -> int:
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def address_of(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(memory))


def map_shared(descriptor: int) -> mmap.mmap:
    """Maps the whole file. Before Python 3.13 `mmap.mmap` keeps a duplicate of a descriptor, so it is given none."""
    size = os.fstat(descriptor).st_size
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    _checked(_libc().mmap(address_of(memory), size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0))
    return memory


def new_shared_file(name: str, size: int) -> tuple[mmap.mmap, int]:
    """Gives its mapping and its descriptor. It cannot outlive its processes, and does not count against /dev/shm."""
    descriptor = os.memfd_create(name)
    try:
        os.ftruncate(descriptor, size)
        return map_shared(descriptor), descriptor
    except OSError:
        os.close(descriptor)
        raise


class PrivateCopy:
    """It copies some pages of a mapping. Forked children share the copy until one of them writes to it."""

    _copy = 0

    def __init__(self, memory: mmap.mmap, start: int, size: int) -> None:
        self._memory = memory  # It must stay mapped, whatever other threads do.
        self._original, self._size = address_of(memory) + start, size
        self._copy = _checked(_libc().mmap(None, size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
        self._unmap = _libc().munmap
        ctypes.memmove(self._copy, self._original, size)

    def refresh(self) -> None:
        if _libc().memcmp(self._copy, self._original, self._size):
            ctypes.memmove(self._copy, self._original, self._size)

    def replace_original(self) -> None:
        """Whatever points to the original pages finds the copy there from now on."""
        _checked(_libc().mremap(self._copy, self._size, self._size, _MREMAP_MAYMOVE_FIXED, self._original))
        self._copy = 0

    def __del__(self) -> None:
        if self._copy:
            self._unmap(self._copy, self._size)
