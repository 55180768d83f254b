"""Tensors that claim to be on a GPU. Their memory is the host's, and their operations go to a stream."""

import functools

import torch
import torch.distributed.tensor  # Or each actor would spend a second on importing it at its first tensor.
from torch.utils._pytree import tree_leaves, tree_map_only

from aiodag.serialization import picklers, tensors
from tests.gpu.stand_in import streams

aten = torch.ops.aten


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cuda", self.gpu)

    def cpu(self):
        streams.current_stream(self.gpu).synchronize()
        return self.memory.clone()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        self.memory.untyped_storage().may_be_reused = False

    def __repr__(self):
        return f"on {self.device}: {self.cpu()}"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        (gpu, *_) = (each.gpu for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        stream, first = streams.current_stream(gpu), args[0]
        if operator is aten.copy_.default and not isinstance(args[1], cls):
            args = (first, args[1].clone())  # CUDA has read the host's memory by the time that it returns.
        args, kwargs = tree_map_only(cls, lambda each: each.memory, (args, kwargs or {}))
        run = functools.partial(operator, *args, **kwargs)
        if operator.is_view:
            return tree_map_only(torch.Tensor, lambda view: wrap(view, gpu), run())
        memories = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        assert not (stream.is_default and any(getattr(each, "may_be_reused", False) for each in memories))
        if operator is aten._local_scalar_dense.default or (operator._schema.is_mutable and not first.is_cuda):
            stream.synchronize()
            return run()
        if operator._schema.is_mutable:
            stream.launch(run)
            return first
        zeros, keywords = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        output = spoil(operator(*zeros, **keywords).contiguous())
        stream.launch(lambda: output.copy_(run()))
        return wrap(output, gpu)


def wrap(memory, gpu):
    tensor = torch.Tensor._make_subclass(DeviceTensor, memory)
    tensor.memory, tensor.gpu = memory, gpu
    return tensor


def spoil(memory):
    memory.view(-1).view(torch.uint8).fill_(0x7B)
    return memory


def _upload(tensor, device=None):
    if tensor.is_cuda:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=f"cuda:{streams.index_of(device)}").copy_(tensor)


def _with_devices(name):
    make = getattr(torch, name)

    def factory(*args, device=None, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return make(*args, device=device, **kwargs)
        (stream := streams.current_stream(device)).record_event()
        tensor = make(*args, **kwargs)
        tensor.untyped_storage().may_be_reused = name == "empty" and not stream.is_default
        return wrap(spoil(tensor), streams.index_of(device)) if name == "empty" else _upload(tensor, device)

    return factory


def install():
    for name in ("empty", "zeros", "ones", "full", "tensor"):
        setattr(torch, name, _with_devices(name))
    torch.Tensor.cuda = _upload
    reduce = picklers.ValuePickler.reducer_override

    def reduce_as_a_plain_tensor(pickler, obj):
        is_ours = type(obj) is DeviceTensor
        return tensors.reduce_tensor(obj, torch, pickler.is_carried) if is_ours else reduce(pickler, obj)

    picklers.ValuePickler.reducer_override = reduce_as_a_plain_tensor
