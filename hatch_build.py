"""Compiles the hot path with mypyc, and the ring from C.

hatchling runs this for a wheel or an editable install. `python hatch_build.py` brings a clone's build up to date.
"""

from __future__ import annotations

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
# Importing the package would need its dependencies, which a build environment lacks.
_native = runpy.run_path(str(ROOT / "aiodag/native.py"))
FOLDER, SUFFIX, MANIFEST = _native["FOLDER"], _native["SUFFIX"], _native["MANIFEST"]
SOURCES: dict[str, list[str]] = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["aiodag"]["compile"]
"""Each package's folder has the files in it that are compiled."""

# Other packages count as untyped, so the result is the same whichever of them are installed.
_MYPY_FLAGS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
# mypyc trusts mypy. Code that mypy wrongly takes for unreachable would be compiled into an error.
_MYPY_FLAGS += ["--warn-unreachable"]
_REAL_ERRORS = ["-Werror=int-conversion", "-Werror=incompatible-pointer-types"]


def _extensions(package: Path, sources: list[str], scratch: Path) -> list[Any]:
    from mypyc.build import mypycify
    from setuptools import Extension

    paths = [Path(package.name, each) for each in sources]
    python = [str(path) for path in paths if path.suffix == ".py"]
    extensions = mypycify(
        [*_MYPY_FLAGS, f"--cache-dir={scratch / 'mypy'}", *python],
        opt_level=os.environ.get("AIODAG_OPT_LEVEL", "2"),
        debug_level="0",
        target_dir=str(scratch / "c"),
        group_name=f"{package.name}.{FOLDER}.library",
    )
    for extension in extensions:  # A newer compiler's new warnings must not stop the build.
        extension.extra_compile_args = [*extension.extra_compile_args, "-Wno-error", *_REAL_ERRORS]
    for path in paths if sys.platform == "linux" else ():  # The ring needs memfd and futexes.
        if path.suffix == ".c":
            extensions.append(Extension(".".join(path.with_suffix("").parts), [str(path)]))
    return extensions


def _compile(name: str, output: Path, scratch: Path) -> None:
    """It runs in a process of its own, because mypyc takes its module names from the current folder."""
    from setuptools import Distribution

    package = ROOT / name
    fingerprint = _native["fingerprint"](package)
    os.chdir(package.parent)
    extensions = _extensions(package, SOURCES[name], scratch)
    command: Any = Distribution({"ext_modules": extensions}).get_command_obj("build_ext")
    command.build_lib, command.build_temp, command.parallel = str(scratch / "lib"), str(scratch / "objects"), True
    command.ensure_finalized()
    command.run()
    output.mkdir(parents=True, exist_ok=True)
    (output / MANIFEST).unlink(missing_ok=True)
    library, *modules = (each.name for each in extensions)
    for module, file in [(library, library.rpartition(".")[2]), *zip(modules, modules, strict=True)]:
        (output / f"{file}{SUFFIX}").unlink(missing_ok=True)  # A running process may have it mapped.
        shutil.copy(command.get_ext_fullpath(module), output / f"{file}{SUFFIX}")
    (output / MANIFEST).write_text(json.dumps({"fingerprint": fingerprint, "modules": modules}), "utf-8")


def _has_compiler() -> bool:
    """A compiler is of no use without Python's headers, so this builds the smallest extension that needs both."""
    from setuptools import Distribution, Extension
    from setuptools.errors import BaseError, CCompilerError

    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.c")).write_text("#include <Python.h>\n", "utf-8")
        command: Any = Distribution({"ext_modules": [Extension("probe", [str(source)])]}).get_command_obj("build_ext")
        command.build_lib = command.build_temp = folder
        command.ensure_finalized()
        try:
            command.run()
        except (BaseError, CCompilerError):
            return False
    return True


def build(outputs: dict[str, Path], scratch: Path) -> bool:
    """Compiles these packages side by side, each into its folder. Gives False if that is not wanted or possible."""
    if os.environ.get("AIODAG_COMPILED") == "0":
        return False
    if not _has_compiler():
        print("aiodag: no C compiler with Python's headers was found, so it will run uncompiled", file=sys.stderr)
        return False

    def run(name: str) -> None:
        print(f"aiodag: compiling {name}, which takes about a minute", file=sys.stderr)
        subprocess.run([sys.executable, __file__, name, outputs[name], scratch / Path(name).name], check=True)

    with ThreadPoolExecutor() as threads:
        list(threads.map(run, outputs))
    return True


def _is_current(name: str) -> bool:
    try:
        modules = _native["compiled_modules"](ROOT / name)
    except LookupError:
        return False
    wanted = {".".join([Path(name).name, *Path(each).with_suffix("").parts]) for each in SOURCES[name]}
    return set(modules) == wanted or sys.platform != "linux"


def build_in_place() -> None:
    """The generated C is kept in `build/`, so an edit that does not change it needs no C compilation."""
    if stale := {name: ROOT / name / FOLDER for name in SOURCES if not _is_current(name)}:
        build(stale, ROOT / "build")


class CompileHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp())
        outputs = {name: self._scratch / "wheel" / Path(name).name / FOLDER for name in SOURCES}
        try:
            if version == "editable":
                build_in_place()
            elif build(outputs, self._scratch):
                build_data["force_include"] |= {str(each): f"{each.parent.name}/{FOLDER}" for each in outputs.values()}
                build_data |= {"pure_python": False, "infer_tag": True}
        except subprocess.CalledProcessError:  # It has printed why. A new platform must not stop the install.
            print("aiodag: the compilation failed, so it will run uncompiled", file=sys.stderr)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)


if __name__ == "__main__":
    _compile(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])) if sys.argv[1:] else build_in_place()
