"""Hints say how tensors travel between actors, and what they must look like."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.skipping import SKIP

TRANSPORTS = ("auto", "nccl", "gloo", "cuda_ipc", "shm")


@dataclasses.dataclass(frozen=True)
class TorchTensorType:
    """Says how tensors travel between actors, and what they must look like. Pass it to `node.with_type_hint`.

    It covers every tensor in the value, or in each item of a stream. It looks inside lists, tuples, dicts and
    dataclasses. A tensor that does not match is a `NodeError`, or on an input an `InvalidInputError`.
    """

    shape: Sequence[int | None] | None = None
    """Each tensor must have this shape. None or -1 stands for any length, which may change from request to request."""
    dtype: Any = None
    """Each tensor must have this torch dtype."""
    transport: str = "auto"
    """This says how the tensors travel between actors.

    - `"auto"` takes CUDA IPC on one GPU, NCCL between GPUs, and otherwise the host's memory.
    - `"nccl"` goes from GPU to GPU. Both actors need `num_gpus`, and a GPU each.
    - `"cuda_ipc"` goes through memory on the one GPU that both actors share.
    - `"gloo"` carries CPU tensors by the same code as NCCL.
    - `"shm"` goes through the host's memory.

    Tensors on the other kind of device go through the host's memory, as the rest of the value does. So does everything
    to or from the driver, or an actor with replicas. Inside one actor, a value stays where it is.
    """

    def __post_init__(self) -> None:
        if self.transport not in TRANSPORTS:
            raise GraphError(f"transport must be one of {', '.join(TRANSPORTS)}; not {self.transport!r}")
        if self.shape is not None:
            if not isinstance(self.shape, list | tuple) or not all(map(_is_length, self.shape)):
                raise GraphError(f"shape must be a tuple of lengths, with None for any; not {self.shape!r}")
            object.__setattr__(self, "shape", tuple(self.shape))
        if self.dtype is not None and not isinstance(self.dtype, getattr(sys.modules.get("torch"), "dtype", ())):
            raise GraphError(f"dtype must be one of torch's, such as torch.float16; not {self.dtype!r}")


def _is_length(length: Any) -> bool:
    return length is None or (type(length) is int and length >= -1)


@dataclasses.dataclass(frozen=True)
class Hint:
    """A hint gives the type of the part of a source's value that `path` leads to."""

    path: tuple[Any, ...]
    type: TorchTensorType

    @property
    def checks(self) -> bool:
        return self.type.shape is not None or self.type.dtype is not None

    def mismatch(self, value: Any) -> str | None:
        """Says what was found and what was expected, if they differ."""
        for key in self.path:
            value = value[key]
        if value is SKIP:
            return None
        tensors = list(_tensors_in(value))
        shape, dtype = self.type.shape, self.type.dtype
        expected = ", ".join(
            f"{name} {each}" for name, each in (("shape", shape), ("dtype", dtype)) if each is not None
        )
        if not tensors:
            return f"{type(value).__name__}, but its hint says a tensor of {expected}"
        for tensor in tensors:
            if dtype not in (None, tensor.dtype) or not (shape is None or _fits(tensor.shape, shape)):
                return f"a tensor of shape {tuple(tensor.shape)}, dtype {tensor.dtype}, but its hint says {expected}"
        return None


def _fits(actual: Sequence[int], shape: Sequence[int | None]) -> bool:
    return len(actual) == len(shape) and all(want in (None, -1, have) for have, want in zip(actual, shape, strict=True))


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
