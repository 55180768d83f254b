"""Launchers start, watch and stop the places that actors live in, and nothing else."""

import os
import sys

from aiodag.errors import GraphError
from aiodag.launchers.base import Launcher
from aiodag.launchers.inline import InlineLauncher
from aiodag.launchers.local import LocalLauncher
from aiodag.launchers.ray.launcher import RayLauncher

_LAUNCHERS: dict[str, type[Launcher]] = {"ray": RayLauncher, "local": LocalLauncher, "inline": InlineLauncher}


def check_name(name: str) -> None:
    if name != "auto" and name not in _LAUNCHERS:
        raise GraphError(f"launcher must be auto, {', '.join(_LAUNCHERS)}; not {name!r}")


def resolve_name(name: str) -> str:
    if name != "auto":
        return name
    ray = sys.modules.get("ray")
    return "ray" if os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()) else "local"


def make_launcher(name: str) -> Launcher:
    return _LAUNCHERS[name]()
