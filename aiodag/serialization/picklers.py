"""These picklers know what plain pickle gets wrong or does slowly: a script's code, exceptions, tensors and arrays."""

from __future__ import annotations

import functools
import io
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID, _get_or_create_tracker_id

from aiodag.serialization import arrays, exceptions, reloading, tensors

_CachedFunction: Any = type(functools.cache(len))
_PUBLIC_VARIABLES = {"aiodag_priority": "aiodag:priority", "aiodag_request_id": "aiodag:request_id"}


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle sends a cached function by name, even from a script, where no other process can find it.
        if type(obj) is _CachedFunction and obj.__module__ == "__main__":
            return _cache_again, (obj.__wrapped__, obj.cache_parameters())
        if type(obj) is types.CodeType:  # cloudpickle drops the file's name, without which a traceback has no lines.
            make, arguments = self.dispatch_table[types.CodeType](obj)
            return make, tuple(obj.co_filename if type(e) is str and e == "<dynamic-code>" else e for e in arguments)
        if type(obj) is ContextVar and (name := _PUBLIC_VARIABLES.get(obj.name)):  # A script has imported it by name.
            return pkgutil.resolve_name, (name,)
        if isinstance(obj, BaseException):
            return exceptions.reduce_exception(obj)
        return super().reducer_override(obj)


reduce_code = _CodePickler.reducer_override


def _cache_again(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def pickle_with_code(value: Any) -> bytes:
    """Pickle a value as it is, along with any classes and functions that only this process can import."""
    with io.BytesIO() as file:
        _CodePickler(file).dump(value)
        return file.getvalue()


class ValuePickler(_CodePickler):
    is_carried: Callable[[Any], bool] | None

    def reducer_override(self, obj: Any) -> Any:
        if obj is tensors.rebuild_tensor or obj is tensors.rebuild_carried or obj is arrays.rebuild_array:
            return NotImplemented
        # Neither library is imported here: a value of its types can exist only once it has been.
        kind = type(obj)
        if (torch := sys.modules.get("torch")) and isinstance(obj, getattr(torch, "Tensor", ())):
            if kind is torch.Tensor or kind is torch.nn.Parameter:
                return tensors.reduce_tensor(obj, torch, self.is_carried)
            return tensors.reduce_subclassed(obj, torch)
        if (numpy := sys.modules.get("numpy")) and kind is getattr(numpy, "ndarray", None):
            return arrays.reduce_array(obj)
        if not isinstance(obj, type):
            return super().reducer_override(obj)
        if obj in reloading.superseded:
            return reloading.find_class, (obj.__module__, obj.__qualname__)
        if obj not in _class_pickles:
            if super().reducer_override(obj) is NotImplemented:
                return NotImplemented
            _class_pickles[obj] = (_get_or_create_tracker_id(obj), pickle_with_code(obj))
        return _load_class, _class_pickles[obj]


_class_pickles: weakref.WeakKeyDictionary[type, tuple[str, bytes]] = weakref.WeakKeyDictionary()


def _load_class(tracker_id: str, pickled: bytes) -> Any:
    """Load a class from a script or a notebook, unless this process has it.

    cloudpickle alone would rebuild it for every value, and overwrite the original's attributes each time.
    """
    return _DYNAMIC_CLASS_TRACKER_BY_ID.get(tracker_id) or pickle.loads(pickled)
