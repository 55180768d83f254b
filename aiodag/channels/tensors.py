"""Pickles a tensor as its raw bytes. torch's own way writes an archive, and copies a view's whole storage."""

import pickle
from contextvars import ContextVar
from typing import Any

has_gpu: ContextVar[bool] = ContextVar("aiodag_has_gpu", default=False)
"""Whether CUDA tensors that arrive here go to the GPU. Only actors that were given one set it."""


def reduce_tensor(tensor: Any, torch: Any) -> Any:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return (tensor.detach() if tensor.requires_grad else tensor).__reduce_ex__(5)
    dense = tensor.detach().cpu()
    if dense.is_conj() or dense.is_neg():
        dense = dense.resolve_conj().resolve_neg()
    count = dense.numel()
    data = None
    if count:
        # `as_strided`, because one element counts as contiguous whatever its stride.
        data = pickle.PickleBuffer(dense.contiguous().as_strided((count,), (1,)).view(torch.uint8).numpy())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _rebuild_tensor, (data, dtype, tuple(tensor.shape), tensor.is_cuda)


def _rebuild_tensor(data: Any, dtype_name: str, shape: tuple[int, ...], was_on_gpu: bool) -> Any:
    import torch

    dtype = getattr(torch, dtype_name)
    if data is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.frombuffer(data, dtype=dtype)
        if len(shape) != 1:
            tensor = tensor.view(shape)
    return tensor.cuda() if was_on_gpu and has_gpu.get() else tensor
