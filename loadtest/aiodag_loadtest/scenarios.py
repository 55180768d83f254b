"""A scenario file is TOML whose keys are the command's flags."""

import difflib
import json
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from aiodag_loadtest.plan import UsageError
from aiodag_loadtest.uploads import split_file_flag


def read_scenario(path: Path, flags: Collection[str]) -> dict[str, Any]:
    """Gives the flags' values as they would be typed, so that they are checked as typed ones are."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"--scenario {path}: {error}") from None
    values: dict[str, Any] = {}
    for flag, value in settings.items():
        if flag not in flags:
            guesses = "".join(f"; did you mean `{each}`?" for each in difflib.get_close_matches(flag, flags, 1))
            raise UsageError(f"--scenario {path}: `{flag}` is not a flag{guesses}")
        if flag == "header":
            values[flag] = [str(each) for each in (value if isinstance(value, list) else [value])]
        elif flag == "file":
            files = map(split_file_flag, map(str, value if isinstance(value, list) else [value]))
            values[flag] = [f"{name}={path.parent / file}" if name else str(path.parent / file) for name, file in files]
        elif flag == "shape" and isinstance(value, list):
            values[flag] = ",".join(map(str, value))
        elif flag == "inputs":
            values[flag] = str(path.parent / str(value))
        else:
            values[flag] = value if isinstance(value, str) else json.dumps(value, default=str)
    return values
