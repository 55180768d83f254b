"""Lets an old version of a graph go on with its own classes after their modules have been imported anew.

Values travel by the names of their classes, and those names now lead to the new classes.
"""

from __future__ import annotations

import contextvars
import functools
import importlib
import inspect
import io
import pickle
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

Modules = Mapping[str, ModuleType]

pinned_modules: contextvars.ContextVar[Modules | None] = contextvars.ContextVar("aiodag_modules", default=None)
"""While it is set, values are unpickled with the classes of these modules."""
superseded: weakref.WeakSet[type] = weakref.WeakSet()
"""These classes still travel by name, although their names lead to others here."""


def supersede(modules: Modules) -> None:
    owners: list[Any] = list(modules.values())
    for owner in owners:
        for each in list(vars(owner).values()):
            is_theirs = inspect.isclass(each) and each.__module__ in modules and each not in owners
            if is_theirs and _find(modules[each.__module__], each.__qualname__, None) is each:
                superseded.add(each)
                owners.append(each)


def _find(module: ModuleType, name: str, *default: Any) -> Any:
    return functools.reduce(lambda owner, part: getattr(owner, part, *default), name.split("."), module)


def find_class(module: str, name: str) -> Any:
    return _find((pinned_modules.get() or {}).get(module) or importlib.import_module(module), name)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return find_class(module, name)


def load_pinned(data: Any, buffers: Any = None) -> Any:
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()
