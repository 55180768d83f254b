"""Loads a package's compiled modules in place of their source, but only if they were built from that very source.

The build puts them in the package's `_native` folder, where an ordinary import never looks. So after an edit the
source runs, and a stale build cannot hide it.
"""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import json
import logging
import os
import sys
import warnings
from pathlib import Path

FOLDER = "_native"
SUFFIX = importlib.machinery.EXTENSION_SUFFIXES[0]
MANIFEST = f"manifest{SUFFIX}.json"
"""It holds the source's fingerprint and the compiled modules' names. Each version of Python has its own."""

uncompiled: dict[str, str] = {}
"""It says, for each package that runs from its source, why it does."""


def fingerprint(package: Path) -> str:
    """Covers every source file, because compiled code relies on the constants and annotations of what it imports."""
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(package):
        folders[:] = sorted(set(folders) - {FOLDER, "__pycache__"})
        for path in (Path(parent, name) for name in sorted(files) if name.endswith((".py", ".pyi", ".c"))):
            if path.stem.isidentifier():  # An editor's lock file is no module.
                digest.update(b"%b\0%b\0" % (os.fsencode(path.relative_to(package)), path.read_bytes()))
    return digest.hexdigest()


def compiled_modules(package: Path) -> list[str]:
    """Raises LookupError, with the reason, if the package has no build that may be used."""
    try:
        manifest = json.loads((package / FOLDER / MANIFEST).read_bytes())
    except OSError:
        raise LookupError("it has no build for this Python: install it again where there is a C compiler") from None
    if manifest["fingerprint"] != fingerprint(package):
        raise LookupError("its source has changed since it was compiled, so run `make setup`")
    return list(manifest["modules"])


class _Finder:
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._files[name]) if name in self._files else None


def activate(init_file: str) -> None:
    """A package's `__init__` calls this before it imports anything of its own."""
    package = Path(init_file).parent
    if os.environ.get("AIODAG_COMPILED") == "0":
        uncompiled[package.name] = "AIODAG_COMPILED is 0"
        return
    try:
        modules = compiled_modules(package)
    except LookupError as reason:
        uncompiled[package.name] = str(reason)
        if (package / FOLDER / MANIFEST).exists() and "aiodag.launchers" not in sys.orig_argv:
            logging.getLogger("aiodag").warning("%s runs uncompiled, because %s", package.name, reason)
    else:
        # mypyc's coroutines pass a cancellation on in this way, and from Python 3.12 the user's line is blamed for it.
        warnings.filterwarnings("ignore", r"the \(type, exc, tb\) signature of throw", DeprecationWarning)
        sys.meta_path.insert(0, _Finder({name: str(package / FOLDER / f"{name}{SUFFIX}") for name in modules}))


def describe() -> str:
    """Says which form of the library is in use, and what carries its frames between the processes of one host."""
    has_rings = any(isinstance(each, _Finder) and each.find_spec("aiodag.transport._ring") for each in sys.meta_path)
    transport = "shared-memory rings" if has_rings else "sockets"
    if not uncompiled:
        return f"compiled, over {transport}"
    form = "uncompiled" if "aiodag" in uncompiled else "compiled but for its server"
    return f"{form}, over {transport}, because {next(iter(uncompiled.values()))}"
