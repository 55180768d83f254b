"""Allocates GPU memory that two processes can map, straight from the CUDA driver.

torch's own sharing would not do. It fails under `expandable_segments` and `cudaMallocAsync`, makes the receiver wait
for an event of the sender's, and never frees memory whose receiver has died.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

_LAZY_ENABLE_PEER_ACCESS = 1
"""This is the only flag that cuIpcOpenMemHandle takes."""


class CudaDriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        _driver().cuGetErrorName(status, ctypes.pointer(name := ctypes.c_char_p()))
        raise CudaDriverError(f"{function} failed with {name.value.decode() if name.value else status}")


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """Gives the context that torch uses on that device."""
    _call("cuDeviceGet", ctypes.pointer(device := ctypes.c_int()), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.pointer(context := ctypes.c_void_p()), device)
    return context


@contextlib.contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(device.index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.pointer(ctypes.c_void_p()))


class SharedMemory:
    """Nothing frees it but `close`. Its owner must close it last."""

    def __init__(self, device: torch.device, size: int, handle: bytes | None = None) -> None:
        """With a `handle`, it maps another process's memory. Without one, it allocates its own."""
        self.size = size
        self._device = device
        self._is_own = handle is None
        self._pointer = pointer = ctypes.c_uint64()
        with _in_context(device):
            if handle is None:
                _call("cuMemAlloc_v2", ctypes.pointer(pointer), ctypes.c_size_t(size))
            else:
                theirs = _Handle.from_buffer_copy(handle)
                _call("cuIpcOpenMemHandle_v2", ctypes.pointer(pointer), theirs, _LAZY_ENABLE_PEER_ACCESS)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.handle = handle or self._export()
            self.bytes = self._as_tensor()
            on_failure.pop_all()

    def _export(self) -> bytes:
        with _in_context(self._device):
            _call("cuIpcGetMemHandle", ctypes.pointer(handle := _Handle()), self._pointer)
        return bytes(handle)

    def _as_tensor(self) -> torch.Tensor:
        interface = {"shape": (self.size,), "typestr": "|u1", "data": (self._pointer.value, False), "version": 2}
        with torch.inference_mode(False):  # An inference tensor could not be written to outside that mode.
            tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)
        if tensor.data_ptr() != self._pointer.value:
            raise CudaDriverError("torch copied the shared memory instead of viewing it")
        return tensor

    def close(self) -> None:
        """No kernel may still use it. It may wait for the whole device."""
        with _in_context(self._device):
            _call("cuMemFree_v2" if self._is_own else "cuIpcCloseMemHandle", self._pointer)
