"""An actor inherits the driver's environment. It is read once, so that a restarted replica equals the others."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from aiodag.launchers import modules


def import_path() -> list[str]:
    return [os.path.abspath(each) for each in sys.path]


@dataclass(frozen=True)
class Environment:
    variables: dict[str, str]
    folder: str
    import_path: list[str]
    sources: dict[str, modules.Source]

    @classmethod
    def current(cls) -> Environment:
        """Blocks while it reads the user's modules."""
        return cls(dict(os.environ), os.getcwd(), import_path(), modules.collect())
