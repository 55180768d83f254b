"""Forgets the user's modules, so that a TARGET can be imported again in a process that goes on serving."""

import contextlib
import importlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType

from prometheus_client import REGISTRY
from prometheus_client.metrics import MetricWrapperBase

_OWN = ("aiodag", "aiodag_server", "aiodag_loadtest", "__main__")


def user_modules(folder: str, package: str) -> dict[str, ModuleType]:
    """Gives the loaded modules of the TARGET's package, and those under its folder that are not installed there."""
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    found = {}
    for name, module in sys.modules.copy().items():
        known, top = getattr(module, "__dict__", {}), name.partition(".")[0]
        # A package without an __init__.py has no file, and would keep its old submodules as attributes.
        file = known.get("__file__") or os.path.join(next(iter(known.get("__path__") or [""])), "__init__.py")
        if isinstance(file, str) and file.endswith(".py") and top not in _OWN:
            is_local = file.startswith(os.path.join(folder, "")) and not file.startswith(installed)
            if top == package or (is_local and "site-packages" not in file):
                found[name] = module
    return found


@contextlib.contextmanager
def replacing(old: dict[str, ModuleType], folder: str, package: str) -> Iterator[None]:
    """Inside, these modules are gone. If that ends with an error, they are back, and whatever replaced them is gone."""
    kept, unregistered = _forget(old)
    importlib.invalidate_caches()
    try:
        yield
    except BaseException:
        _forget(user_modules(folder, package))
        for each in _registered() - kept:  # A module that failed halfway has registered these.
            REGISTRY.unregister(each)
        sys.modules.update(old)
        for each in unregistered:
            REGISTRY.register(each)
        raise


def _registered() -> set[MetricWrapperBase]:
    return {each for each in REGISTRY._collector_to_names if isinstance(each, MetricWrapperBase)}


def _forget(modules: dict[str, ModuleType]) -> tuple[set[MetricWrapperBase], set[MetricWrapperBase]]:
    """Gives the Prometheus metrics that stay, and those that these modules had, which a new import would repeat."""
    values = [value for module in modules.values() for value in list(vars(module).values())]
    values += [each for value in values if isinstance(value, type) for each in vars(value).values()]
    theirs = {each for each in values if isinstance(each, MetricWrapperBase)} & _registered()
    for each in theirs:
        REGISTRY.unregister(each)
    for name, module in modules.items():
        sys.modules.pop(name, None)
        # Cached bytecode is checked by size and whole seconds, so it could hide a small and quick edit.
        with contextlib.suppress(OSError, KeyError, TypeError):
            os.unlink(importlib.util.cache_from_source(vars(module)["__file__"]))
    return _registered(), theirs
