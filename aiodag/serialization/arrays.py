"""Pickles a NumPy array of numbers as its raw bytes. NumPy's own way spends most of its time on the dtype."""

import pickle
from typing import Any


def is_plain(array: Any) -> bool:
    """Says whether its bytes, its shape and its dtype's name are all that is needed to make it again."""
    dtype = array.dtype
    # `isbuiltin` rules out fields, metadata, a foreign byte order and dtypes that other libraries define.
    return bool(array.flags.c_contiguous and dtype.isbuiltin == 1 and dtype.kind in "biufc")


def reduce_array(array: Any) -> Any:
    if not array.flags.writeable:
        array = array.copy()  # Or the receiver's would be read-only too.
    if is_plain(array):
        return rebuild_array, (pickle.PickleBuffer(array), array.dtype.str, array.shape)
    return array.__reduce_ex__(5)


def rebuild_array(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy

    return numpy.frombuffer(data, dtype).reshape(shape)
