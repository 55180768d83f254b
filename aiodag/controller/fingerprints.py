"""Tells whether a new declaration would build the same actor as one that is running. In doubt, it says no."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from aiodag.graph.actors import Actor, Blueprint
from aiodag.graph.flows import Flow
from aiodag.launchers.modules import Source
from aiodag.serialization.picklers import ValuePickler, reduce_code

_DYNAMIC_IMPORTS = (b"import_module", b"__import__")


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    """It is of the class, the constructor's arguments and the plans of the graphs among them."""
    modules: Mapping[str, object]
    """These hold the classes and functions that were pickled by name. Each has its file's size and time."""
    actors: tuple[Actor, ...]
    """The arguments refer to these, in this order."""


class _Hasher(ValuePickler):
    is_carried = None

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.modules: set[str] = set()
        self.actors: list[Actor] = []
        super().__init__(SimpleNamespace(write=self.hash.update), 5, self._add_buffer)

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.hash.update(hashlib.sha256(buffer.raw()).digest())

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Actor):
            self.actors.append(obj)
            return int, (len(self.actors),)
        if type(obj) is CodeType:  # Its file's name is left out, which differs for each run of a notebook's cell.
            return NotImplemented
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, Flow):
            self.modules.add(getattr(obj.function, "__module__", "__main__"))
        else:
            self.modules.add((obj if isinstance(obj, type | FunctionType) else type(obj)).__module__)
        # A script's class is read anew, because it may have been changed since it was last sent as a value.
        return reduce_code(self, obj) if isinstance(obj, type) else super().reducer_override(obj)


def fingerprint_of(blueprint: Blueprint) -> Fingerprint | None:
    """Gives None if the arguments cannot be pickled, which only the inline launcher allows."""
    hasher = _Hasher()
    try:
        hasher.dump(blueprint)
    except Exception:
        return None
    return Fingerprint(hasher.hash.digest(), {name: _stamp(name) for name in hasher.modules}, tuple(hasher.actors))


def _stamp(module: str) -> object:
    try:
        status = os.stat(vars(sys.modules[module])["__file__"])
    except (KeyError, OSError, TypeError):
        return None
    return status.st_size, status.st_mtime_ns


def is_same(
    old: Fingerprint, old_sources: Mapping[str, Source], new: Fingerprint, new_sources: Mapping[str, Source]
) -> bool:
    """An actor's code is the user's modules that its blueprint names, and all of the user's that those import."""
    if old.digest != new.digest or old.modules.keys() != new.modules.keys():
        return False
    installed = new.modules.keys() - new_sources.keys() - {"__main__"}
    if any(old.modules[name] != new.modules[name] for name in installed):
        return False
    unread, seen = list(new.modules), set(new.modules)
    while unread:
        name = unread.pop()
        if (source := new_sources.get(name)) != old_sources.get(name):
            return False
        if source is not None:
            is_dynamic = any(word in source.text for word in _DYNAMIC_IMPORTS)
            try:
                found = {*(old_sources if is_dynamic else ()), *_imports(name, source)} - seen
            except (SyntaxError, ValueError, ImportError):
                return False
            unread += found
            seen |= found
    return True


def _imports(module: str, source: Source) -> Iterator[str]:
    """Yields its package, and the name of whatever it may import, inside its functions too."""
    parent = module.rpartition(".")[0]
    yield parent
    package = module if source.file.endswith("__init__.py") else parent
    for node in ast.walk(ast.parse(source.text)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{base}.{each.name}" for each in node.names)
