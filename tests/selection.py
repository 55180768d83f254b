"""Which tests run, on which launchers, and beside which others. docs/development/testing.md gives the rules."""

import re

import pytest

from aiodag import native

QUICK_FOLDERS = ("runtime", "rings", "service")
SLOW_IMPORT = re.compile(
    r"^(from|import) (playwright|ray|(sentence_)?transformers|aiodag_server\.models|tests\.service\.tiny)\b", re.M
)
"""A file that needs a browser, Ray or a model is slow even to import, so it is told by its text."""
PARTS = {"service": "service", "project": "programs", "loadtest": "tensors", "tensors": "tensors", "gpu": "tensors"}
"""By folder. The others are `library`. What needs Ray is `ray`, and what needs a model or a browser is `models`."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the runtime and the service, on the local launcher")
    parser.addoption("--every-launcher", action="store_true", help="as if all tests were marked every_launcher")
    parser.addoption("--part", choices=["ray", "models", "library", *PARTS.values()], help="one of `make test`'s")


def pytest_ignore_collect(collection_path, config):
    """Importing the files that a run has no use for would take a good share of its time."""
    if not collection_path.match("test_*.py"):
        return None
    if config.getoption("quick"):
        return not _is_quick_file(collection_path) or None
    if (part := config.getoption("part")) == "ray":
        return _files_part(collection_path) == "models" or None
    return part not in (None, _files_part(collection_path)) or None


def pytest_sessionfinish(session, exitstatus):
    if (
        session.config.getoption("part") or "aiodag" in native.uncompiled
    ) and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK  # With -k, the tests may all be in another part.


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item, config)])
    items[:] = [item for item in items if _is_wanted(item, config)]


def _launcher(item):
    return item.callspec.params.get("launcher") if hasattr(item, "callspec") else None


def _is_quick_file(path):
    return path.parent.name in QUICK_FOLDERS and not SLOW_IMPORT.search(path.read_text())


def _is_wanted(item, config):
    is_local = _launcher(item) in (None, "local")
    if item.get_closest_marker("uncompiled") and "aiodag" not in native.uncompiled:
        return False
    if config.getoption("quick"):
        return is_local and not (item.get_closest_marker("slow") or "ray_cluster" in item.fixturenames)
    if config.getoption("part") not in (None, _part(item)):
        return False
    names_its_own = any("launcher" in mark.args[0] for mark in item.iter_markers("parametrize"))
    return is_local or names_its_own or item.get_closest_marker("every_launcher") or config.getoption("every_launcher")


def _files_part(path):
    if path.parent.name in ("service", "gpu") and SLOW_IMPORT.search(path.read_text()):
        return "models"
    return PARTS.get(path.parent.name, "library")


def _part(item):
    """The parts run side by side, as each often waits. Each keeps its order, in which tests share their actors.

    Only one part connects to Ray, so that in the others `launcher="auto"` is the local launcher.
    """
    part, needs_ray = _files_part(item.path), _launcher(item) == "ray" or "ray_cluster" in item.fixturenames
    return "ray" if needs_ray and part != "models" else part
