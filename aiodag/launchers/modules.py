"""Gives actors the user's own modules as they were at the first start, whatever their host's disk holds by then.

Installed packages are not sent.
"""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

_MOST_BYTES = 32 << 20
"""This limits the modules that the driver has not imported, but that lie beside those which it has."""


class Source(NamedTuple):
    file: str
    text: bytes


def collect() -> dict[str, Source]:
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    loaded = {}
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and file.endswith(".py"):  # noqa: SIM102
            if not (file.startswith(installed) or "site-packages" in file or name.partition(".")[0] == "aiodag"):
                loaded[name] = Path(file)
    sources: dict[str, Source] = {}
    room = _MOST_BYTES
    for name, path in [*loaded.items(), *_neighbours(loaded)]:
        if name not in sources and not name.startswith("__") and (name in loaded or room > 0):
            with contextlib.suppress(OSError):
                sources[name] = Source(str(path), path.read_bytes())
                room -= len(sources[name].text)
    for name in list(sources):
        while (name := name.rpartition(".")[0]) and name not in sources:  # A package with no __init__.py.
            sources[name] = Source(os.path.join(*name.split("."), "__init__.py"), b"")
    return sources


def _neighbours(loaded: dict[str, Path]) -> Iterator[tuple[str, Path]]:
    """Yields what a method could import later: the rest of each package, and what lies beside a script."""
    for name, path in loaded.items():
        if "." not in name and path.name == "__init__.py":
            yield from _package(name, path.parent)
    for folder in {path.parent for name, path in loaded.items() if "." not in name and path.name != "__init__.py"}:
        for path in [*folder.glob("*.py"), *folder.glob("*/__init__.py")]:
            name = path.parent.name if path.name == "__init__.py" else path.stem
            if name.isidentifier() and name not in sys.modules:
                spec = importlib.util.find_spec(name)
                if spec and spec.origin == str(path):
                    yield from _package(name, path.parent) if path.name == "__init__.py" else [(name, path)]


def _package(name: str, folder: Path) -> Iterator[tuple[str, Path]]:
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(str.isidentifier, folders)
        for path in (Path(parent, file) for file in files if file.endswith(".py")):
            yield ".".join([name, *path.relative_to(folder).with_suffix("").parts]).removesuffix(".__init__"), path


class Shipped(importlib.abc.MetaPathFinder):
    """A file that this host has, with the same text, is used instead, so that data beside it can be found."""

    def __init__(self, sources: dict[str, Source], on_drivers_disk: bool = False) -> None:
        self.sources = sources
        self._on_drivers_disk = on_drivers_disk

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        own = next(filter(None, others), None)
        if own and self._on_drivers_disk and not _is_same_path(own.origin, source.file):
            return own  # Another module of that name, which the actor has put on its path.
        with contextlib.suppress(OSError):
            if own and (Path(own.origin).read_bytes() if own.origin else b"") == source.text:
                return own
        folders = [os.path.dirname(source.file)] if source.file.endswith("__init__.py") else None
        return importlib.util.spec_from_file_location(
            name,
            source.file,
            loader=_Loader(name, source),
            submodule_search_locations=(own and own.submodule_search_locations) or folders,
        )


def _is_same_path(origin: str | None, file: str) -> bool:
    return origin is not None and os.path.realpath(origin) == os.path.realpath(file)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.file)
        self._text = source.text

    def get_code(self, fullname: str) -> CodeType:
        # For tracebacks. With no time of change, it is never checked against the disk.
        lines = importlib.util.decode_source(self._text).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._text), None, lines, self.path)
        return compile(self._text, self.path, "exec", dont_inherit=True)
