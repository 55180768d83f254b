"""Finds what `module:name` or `file.py:name` refers to."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from aiodag_server.errors import UsageError


def load_target(target: str) -> dict[str, Any]:
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise UsageError(f"a TARGET is module:name or file.py:name, not {target!r}")
    module = _import_file(Path(source)) if source.endswith(".py") else _import(source, Path.cwd())
    if not hasattr(module, name):
        raise UsageError(f"{source} has nothing named {name!r}")
    found = getattr(module, name)
    return dict(found) if isinstance(found, Mapping) else {name: found}


def _import_file(path: Path) -> ModuleType:
    """Import it by its own name, because that is how the actors' processes will import it."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    module = None if "." in path.stem else _import(path.stem, path.absolute().parent)
    if module is None or not path.samefile(getattr(module, "__file__", None) or path.parent):
        raise UsageError(f"{path} cannot be imported as {path.stem!r}, which means another module: rename it")
    return module


def _import(name: str, folder: Path) -> ModuleType:
    if name.startswith("."):
        raise UsageError(f"{name!r} is neither a module's name nor a .py file")
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # It is one of the module's own imports, and the traceback shows which.
        raise UsageError(f"there is no module {name!r} in {folder} or among the installed packages") from None
