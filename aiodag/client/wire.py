"""The client and the server write MessagePack in this way. Nothing here unpickles.

An array is extension type 1 and a tensor type 2. Each holds `[dtype, shape, row-major bytes]`.
"""

import datetime
import io
import math
import os
import re
import struct
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from aiodag.graph.skipping import SKIP
from aiodag.serialization.tensors import is_dense, readable

MEDIA_TYPE = "application/msgpack"
ARGUMENTS_HEADER = "aiodag-arguments"
"""With the value `split`, it says that a request's body is `[args, kwargs]`."""
STREAM_HEADER = "aiodag-stream"
"""Says that a reply is a run of `{"item": ...}` maps, and then `{"end": true}` or `{"error": problem}`."""
PRIORITY_HEADER = "request-priority"
RETRY_HEADER = "x-should-retry"
"""With the value `false`, it says that a failed request may have run. OpenAI's SDK honours it too."""

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")
_ORIENTATION = 0x0112
_ARRAY = 1
_TENSOR = 2
_ARRAY_DTYPE = re.compile(r"[<>|][biufcSUMm]\d{1,9}(\[\w{1,9}\])?")
_decode_array = msgspec.msgpack.Decoder(tuple[str, list[int], memoryview]).decode


def _is(value: Any, module: str, name: str) -> bool:
    """A value of a library's type can exist only once that library has been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def has_rows(value: Any) -> bool:
    """Says whether it is an array or a tensor that JSON shows as the list of its rows."""
    if _is(value, "torch", "Tensor"):
        return type(value).__module__.startswith("torch") and is_dense(value, sys.modules["torch"]) and value.ndim > 0
    return _is(value, "numpy", "ndarray") and value.ndim > 0 and not _is(value, "numpy", "matrix")


def dense(tensor: Any) -> Any:
    """Gives its elements, on the CPU and safe to read."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.is_sparse:  # An index that is out of range would crash the process.
        tensor = torch.sparse_coo_tensor(tensor._indices(), tensor._values(), tensor.shape, check_invariants=True)
    tensor = readable(tensor) if is_dense(tensor, torch) else tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.cpu().to_dense().resolve_conj().resolve_neg()


def _labelled(table: Any) -> Any:
    """Converts a pandas Series or DataFrame. Labels that only count from 0 say nothing, so those rows are a list."""
    if table.ndim == 2:
        return _by_label(table.columns, [_labelled(column) for _, column in table.items()])
    values = table.astype(object).where(table.notna(), None).tolist()
    counts_from_zero = table.index.equals(sys.modules["pandas"].RangeIndex(len(table)))
    return values if counts_from_zero else _by_label(table.index, values)


def _by_label(labels: Any, values: list[Any]) -> dict[Any, Any]:
    if labels.nlevels > 1 or not labels.is_unique:
        raise TypeError("a pandas value with repeated or nested labels cannot be sent over HTTP: use reset_index()")
    keys = [str(each).lower() if isinstance(each, bool) else each for each in labels.tolist()]
    return dict(zip(keys, values, strict=True))


def _listed(array: Any) -> Any:
    """`tolist` alone would drop the names of fields, and turn times into bare numbers."""
    numpy = sys.modules["numpy"]
    if names := array.dtype.names:
        return [_listed(row) for row in array] if array.ndim else {name: array[name] for name in names}
    if array.dtype.kind in "mM" and numpy.datetime_data(array.dtype)[0] in ("ns", "ps", "fs", "as"):
        return numpy.where(numpy.isnat(array), None, array.astype(str)).tolist()
    return array.tolist()


def upright(image: Any) -> Any:
    """Gives a copy that is turned as its EXIF data says."""
    from PIL import ImageOps

    image.load()
    try:
        return ImageOps.exif_transpose(image)
    except (TypeError, ValueError, AttributeError, struct.error):  # Pillow cannot write a malformed tag back.
        bare = image.copy()
        bare.info.pop("exif", None)
        bare.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
        return ImageOps.exif_transpose(bare)


def as_png(image: Any) -> bytes:
    if image.getexif().get(_ORIENTATION, 1) != 1:  # The PNG has no such tag.
        image = upright(image)
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(file := io.BytesIO(), "PNG", compress_level=1)  # The default takes four times as long.
    return file.getvalue()


def simplify(value: Any, by_alias: bool = True) -> Any:
    """Converts a value that msgspec cannot encode into one that it can. What is masked or missing becomes None."""
    if value is SKIP or _is(value, "pandas.api.typing", "NAType") or _is(value, "pandas.api.typing", "NaTType"):
        return None
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=by_alias)
    if _is(value, "PIL.Image", "Image"):
        return as_png(value)
    if _is(value, "pandas", "Series") or _is(value, "pandas", "DataFrame"):
        return _labelled(value)
    if _is(value, "torch.masked", "MaskedTensor"):
        return sys.modules["numpy"].ma.array(value.get_data().numpy(force=True), mask=~value.get_mask().numpy())
    if _is(value, "torch", "Tensor"):
        return dense(value).tolist()
    if isinstance(value, datetime.date | datetime.timedelta):  # A subclass, such as pandas's.
        return value.isoformat()  # type: ignore[union-attr]
    is_numpys = _is(value, "numpy", "ndarray") or _is(value, "numpy", "generic")
    if hasattr(value, "tolist") and type(plain := _listed(value) if is_numpys else value.tolist()) is not type(value):
        return plain
    for builtin in (str, int, float, bytes):
        if isinstance(value, builtin):
            return builtin(value)  # type: ignore[arg-type]
    if hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, os.PathLike) or type(value).__module__.partition(".")[0] in ("pydantic", "ipaddress"):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent over HTTP")


def as_extension(value: Any) -> tuple[int, str, tuple[int, ...], memoryview] | None:
    """Gives the type, dtype, shape and bytes of an array or a tensor that is sent in binary."""
    is_array = _is(value, "numpy", "ndarray") and _ARRAY_DTYPE.fullmatch(value.dtype.str)
    if is_array and not (_is(value, "numpy.ma", "MaskedArray") and sys.modules["numpy.ma"].is_masked(value)):
        flat = sys.modules["numpy"].ascontiguousarray(value).reshape(-1)
        return _ARRAY, value.dtype.str, value.shape, memoryview(flat.view("u1") if flat.nbytes else b"")
    if _is(value, "torch", "Tensor") and not _is(value, "torch.masked", "MaskedTensor"):
        flat = dense(value).contiguous()
        data = flat.as_strided((flat.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy() if flat.numel() else b""
        return _TENSOR, str(flat.dtype).removeprefix("torch."), tuple(flat.shape), memoryview(data)
    return None


def _encode_other(value: Any, by_alias: bool = True) -> Any:
    if extension := as_extension(value):
        return msgspec.msgpack.Ext(extension[0], encode(extension[1:]))
    return simplify(value, by_alias)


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
encode_arguments = msgspec.msgpack.Encoder(enc_hook=lambda value: _encode_other(value, by_alias=False)).encode
"""A model's serialization aliases are for replies, and its validator need not know them."""
decode = msgspec.msgpack.Decoder(ext_hook=decode_extension).decode
