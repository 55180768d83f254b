"""The CUDA driver's shared memory, as files in memory."""

import ctypes
import mmap
import os

import torch

from tests.gpu.stand_in import streams
from tests.gpu.stand_in.tensors import spoil, wrap

_INVALID_HANDLE = 400

_mappings = {}
"""By address: the bytes, and the descriptor if they are this process's own."""


class Driver:
    """Each function gives a status, of which 0 and None are success."""

    def cuGetErrorName(self, status, name):
        name.contents.value = b"CUDA_ERROR_INVALID_HANDLE"

    def cuDeviceGet(self, device, index):
        device.contents.value = index

    def cuDevicePrimaryCtxRetain(self, context, device):
        context.contents.value = 1 + device.value

    def cuCtxPushCurrent_v2(self, context):
        streams.check()

    def cuCtxPopCurrent_v2(self, context):
        pass

    def cuMemAlloc_v2(self, pointer, size):
        os.ftruncate(descriptor := os.memfd_create("stand-in"), size.value)
        self._map(pointer, descriptor, descriptor)

    def cuIpcGetMemHandle(self, handle, pointer):
        path = f"/proc/{os.getpid()}/fd/{_mappings[pointer.value][1]}".encode()
        ctypes.memmove(handle, path, len(path))

    def cuIpcOpenMemHandle_v2(self, pointer, handle, flags):
        try:
            with open(bytes(handle).rstrip(b"\0"), "r+b") as file:
                return self._map(pointer, file.fileno(), None)
        except OSError:
            return _INVALID_HANDLE

    def _map(self, pointer, descriptor, own):
        with torch.inference_mode(False):
            memory = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
        _mappings[memory.data_ptr()] = (memory, own)
        pointer.contents.value = memory.data_ptr()

    def cuIpcCloseMemHandle(self, pointer):
        del _mappings[pointer.value]

    def cuMemFree_v2(self, pointer):
        memory, descriptor = _mappings.pop(pointer.value)
        spoil(memory)
        os.close(descriptor)


def install():
    load, as_tensor = ctypes.CDLL.__init__, torch.as_tensor

    def load_or_stand_in(library, name, *args, **kwargs):
        if name != "libcuda.so.1":
            return load(library, name, *args, **kwargs)
        return vars(library).update({each: getattr(Driver(), each) for each in vars(Driver) if each.startswith("cu")})

    def view_or_convert(data, **options):
        if isinstance(data, torch.Tensor) or not hasattr(data, "__cuda_array_interface__"):
            return as_tensor(data, **options)
        return wrap(_mappings[data.__cuda_array_interface__["data"][0]][0], streams.index_of(options["device"]))

    ctypes.CDLL.__init__, torch.as_tensor = load_or_stand_in, view_or_convert
