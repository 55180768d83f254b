"""Remembers a batch's arguments, so that each call can be tried again as if the batch had not run."""

from __future__ import annotations

import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


def _kept(index: int) -> Any:
    """Only its name is used: it stands for `Snapshot._kept[index]` in a pickle."""


class Recorder(pickle.Pickler):
    """Takes snapshots. One serves a whole batch, because making a pickler costs more than using it.

    The pickle never leaves this process, so what cannot or need not be copied stays as it is.
    """

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self.kept: list[Any] = []
        super().__init__(types.SimpleNamespace(write=self._chunks.append), 5)

    def snapshot(self, value: Any) -> Snapshot:
        """Raises if the value holds an iterator that cannot be copied."""
        try:
            self.dump(value)
            # A large array is written as a view, which may be in column order.
            chunks = [each.raw() if type(each) is pickle.PickleBuffer else each for each in self._chunks]
            return Snapshot(value, b"".join(chunks), self.kept)
        finally:
            self.kept = []
            self._chunks.clear()
            self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        if value is _kept:
            return NotImplemented
        if _is_tensor(value):
            return self._keep(value.clone())  # On its own device, and in its place in autograd.
        if isinstance(value, _CODE):
            return self._keep(value)
        try:
            return value.__reduce_ex__(5)
        except Exception:
            if isinstance(value, Iterator):  # A generator or a file, which a try would use up.
                raise
            return self._keep(value)  # A lock or a connection.

    def _keep(self, value: Any) -> Any:
        self.kept.append(value)
        return _kept, (len(self.kept) - 1,)


class _Unpickler(pickle.Unpickler):
    kept: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.kept.__getitem__ if (module, name) == (__name__, "_kept") else super().find_class(module, name)


class Snapshot:
    def __init__(self, value: Any, pickled: bytes, kept: list[Any]) -> None:
        self.value = value
        self._pickle = pickled
        self._kept = kept

    def _is_current(self) -> bool:
        now = Recorder().snapshot(self.value)
        return now._pickle == self._pickle and all(map(_is_same, now._kept, self._kept))

    def restored(self, in_place: bool) -> Any:
        """Gives the object itself wherever possible, because the actor may hold it and expect the method's writes."""
        if self._is_current():
            return self.value
        unpickler = _Unpickler(io.BytesIO(self._pickle))
        unpickler.kept = [each.clone() if _is_tensor(each) else each for each in self._kept]
        copy = unpickler.load()
        return self.value if in_place and _overwrite(self.value, copy) else copy


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_same(one: Any, other: Any) -> bool:
    if _is_tensor(one) and _is_tensor(other):
        return one.dtype == other.dtype and bool(one.to_dense().equal(other.to_dense()))
    return one is other or (isinstance(one, types.MethodType) and one == other)


def _overwrite(target: Any, source: Any) -> bool:
    """Gives False for a type whose contents cannot be replaced."""
    if type(target) in (list, bytearray):
        target[:] = source
    elif type(target) in (dict, set):
        target.clear()
        target.update(source)
    elif type(target) is getattr(sys.modules.get("numpy"), "ndarray", None):
        if (target.shape, target.dtype) != (source.shape, source.dtype) or not target.flags.writeable:
            return False
        target[...] = source
    elif hasattr(target, "__dict__") and _has_only_attributes(type(target)):
        vars(target).clear()
        vars(target).update(vars(source))
    else:
        return False
    return True


def _has_only_attributes(kind: type) -> bool:
    """A class whose instances are larger than a plain object has slots or native fields too."""
    return kind is types.SimpleNamespace or kind.__basicsize__ == Snapshot.__basicsize__
