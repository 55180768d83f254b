"""MessagePack as the client and the server speak it. Nothing here unpickles.

An array is extension type 1 and a tensor type 2. Each holds `[dtype, shape, row-major bytes]`.
"""

import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from aiodag.graph.skipping import SKIP

MEDIA_TYPE = "application/msgpack"
ARGUMENTS_HEADER = "aiodag-arguments"
"""With the value `split`, says that a request's body is `[args, kwargs]`."""
STREAM_HEADER = "aiodag-stream"
"""Says that a reply is a run of `{"item": ...}` maps, and then `{"end": true}` or `{"error": problem}`."""
RETRY_HEADER = "x-should-retry"
"""With the value `false`, says that a failed request may have run. OpenAI's SDK honours it too."""

_ARRAY = 1
_TENSOR = 2
_ARRAY_DTYPE = re.compile(r"[<>|][biufcSUMm]\d{1,9}(\[\w{1,9}\])?")
_decode_array = msgspec.msgpack.Decoder(tuple[str, list[int], memoryview]).decode


def simplify(value: Any) -> Any:
    """A value that msgspec cannot encode, in terms that it can."""
    if value is SKIP:
        return None
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return plain
    for builtin in (str, int, float, bytes):
        if isinstance(value, builtin):
            return builtin(value)  # type: ignore[arg-type]
    if hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, os.PathLike) or type(value).__module__.partition(".")[0] in ("pydantic", "ipaddress"):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent over HTTP")


def _encode_other(value: Any) -> Any:
    # A value of either library's types can exist only once that library has been imported.
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and isinstance(value, numpy.ndarray) and _ARRAY_DTYPE.fullmatch(value.dtype.str):
        return msgspec.msgpack.Ext(_ARRAY, encode([value.dtype.str, value.shape, value.tobytes()]))
    if torch and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
        data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data if flat.numel() else b""
        return msgspec.msgpack.Ext(_TENSOR, encode([str(value.dtype).removeprefix("torch."), tuple(value.shape), data]))
    return simplify(value)


def decode_extension(code: int, data: Any, check_size: Callable[[int], None] | None = None) -> Any:
    """`check_size` is told the bytes of its elements, and may raise."""
    if code not in (_ARRAY, _TENSOR):
        raise ValueError(f"extension type {code} is neither an array (1) nor a tensor (2)")
    name, shape, view = _decode_array(data)
    if check_size is not None:
        check_size(len(view))
    dtype = _array_dtype(name) if code == _ARRAY else _tensor_dtype(name)
    if len(shape) > 64 or not all(0 <= size < 2**40 for size in shape):
        raise ValueError("a shape has at most 64 sizes, none of them negative or above 2**40")
    if math.prod(shape) * dtype.itemsize != len(view):
        raise ValueError(f"{len(view)} bytes do not fill the shape {shape} of {name}")
    raw = bytearray(view)
    if code == _ARRAY:
        if (
            dtype.kind == "U"
            and sys.modules["numpy"].frombuffer(raw, f"{dtype.str[0]}u4").max(initial=0) > sys.maxunicode
        ):
            raise ValueError("an array of text holds a character beyond Unicode")
        return sys.modules["numpy"].frombuffer(raw, dtype).reshape(shape)
    torch = sys.modules["torch"]
    return torch.frombuffer(raw, dtype=dtype).view(shape) if raw else torch.empty(shape, dtype=dtype)


def _array_dtype(name: str) -> Any:
    import numpy

    if not _ARRAY_DTYPE.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is not an array's dtype, such as '<f4'")
    return numpy.dtype(name)


def _tensor_dtype(name: str) -> Any:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith("q"):
        raise ValueError(f"{name[:40]!r} is not a tensor's dtype, such as 'float32'")
    return dtype


encode = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
decode = msgspec.msgpack.Decoder(ext_hook=decode_extension).decode
