"""Pickles a tensor as its raw bytes. torch's own way writes an archive, and copies a view's whole storage."""

import ctypes
import functools
import pickle
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

has_gpu: ContextVar[bool] = ContextVar("aiodag_has_gpu", default=False)
"""It says whether CUDA tensors that arrive here go to the GPU. Only actors that were given one set it."""


class Memory(ctypes.c_ubyte * (sys.maxsize >> 1)):  # type: ignore[misc]
    """Exports the bytes from an address on, and keeps their owner alive.

    `Tensor.numpy()` is slower, lacks bfloat16, and forbids the tensor to be resized ever after.
    """

    __slots__ = ("owner",)


class Carried(bytearray):
    """This empty buffer holds a tensor's place in a pickle, while the tensor takes another transport."""

    tensor: Any


def is_dense(tensor: Any, torch: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def readable(tensor: Any) -> Any:
    """Makes a dense tensor safe to read through its address. Reading memory that it lacks would crash the process."""
    if tensor._is_zerotensor():  # Autograd's gradient that is known to be zero has no memory.
        return tensor.new_zeros(tensor.shape)
    if count := tensor.numel():
        if not tensor.is_contiguous():
            count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        # Sharded training frees the storage of tensors that it keeps.
        if (tensor.storage_offset() + count) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise ValueError("the tensor's storage has been freed or shrunk")
        if not tensor.data_ptr():
            raise ValueError("the tensor has no memory: it only stands for another, inside one of torch's transforms")
    return tensor


def reduce_tensor(tensor: Any, torch: Any, is_carried: Callable[[Any], bool] | None) -> Any:
    if not is_dense(tensor, torch):
        return (tensor.detach() if tensor.requires_grad else tensor).__reduce_ex__(5)
    tensor = readable(tensor)
    if is_carried is not None and is_carried(tensor) and tensor.numel():
        carried = Carried()
        carried.tensor = tensor
        return rebuild_carried, (pickle.PickleBuffer(carried), dtype_name(tensor.dtype), tuple(tensor.shape))
    data = pickle.PickleBuffer(host_bytes(tensor)) if tensor.numel() else None
    return rebuild_tensor, (data, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.is_cuda)


def host_bytes(tensor: Any) -> memoryview:
    """The tensor must be readable, and not empty. If it is on the host and in order, this gives its own memory."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    memory = Memory.from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory)[: tensor.nbytes]


def reduce_subclassed(tensor: Any, torch: Any) -> Any:
    # A subclass that overrides dispatch has no memory of its own. It wraps tensors, which are pickled in their turn.
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and is_dense(tensor, torch):
        tensor = readable(tensor)
    return (tensor.detach() if tensor.requires_grad else tensor).__reduce_ex__(5)


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def rebuild_carried(tensor_bytes: Any, name: str, shape: tuple[int, ...]) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(tensor_bytes, torch.Tensor):  # The GPU had no room to share them, so they took the link.
        return rebuild_tensor(tensor_bytes, name, shape, True)
    return tensor_bytes.view(getattr(torch, name)).view(shape)


def rebuild_tensor(data: Any, name: str, shape: tuple[int, ...], was_on_gpu: bool) -> Any:
    import torch

    dtype = getattr(torch, name)
    if data is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.frombuffer(data, dtype=dtype)
        if len(shape) != 1:
            tensor = tensor.view(shape)
    return tensor.cuda() if was_on_gpu and has_gpu.get() else tensor
