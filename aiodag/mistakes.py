"""Helps a message say what to write, and a traceback show where."""

from __future__ import annotations

import difflib
import functools
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

_MOST_LISTED = 20
_PLUMBING = ("aiodag", "aiodag_server", "click", "cloudpickle", "typer", "uvloop")

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def guess(name: str, known: Iterable[str]) -> str:
    """Gives a question to append to a message, or nothing if no name is close."""
    by_lower = {each.lower(): each for each in known}
    return "".join(
        f" (did you mean {by_lower[e]!r}?)" for e in difflib.get_close_matches(name[:100].lower(), by_lower, 1)
    )


def candidates(name: str, known: Iterable[str]) -> str:
    """Gives the guess, and then all the names."""
    names = list(known)
    listed = ", ".join([*names[:_MOST_LISTED], *["..."] * (len(names) > _MOST_LISTED)])
    return guess(name, names) + (f"; these are: {listed}" if names else "")


def unknown_keyword(signature: inspect.Signature, keywords: Iterable[str]) -> str | None:
    """Python would first report the parameter that a misspelt keyword has left without a value."""
    parameters = signature.parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return None
    unknown = next((each for each in keywords if each not in parameters), None)
    return unknown and f"got an unexpected keyword argument {unknown!r}{guess(unknown, parameters)}"


def naming_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """A call with a misspelt keyword then lists the right ones."""
    signature, name = inspect.signature(function), function.__qualname__.removesuffix(".__init__")
    known = ", ".join(each for each in signature.parameters if each != "self")

    @functools.wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if mistake := unknown_keyword(signature, kwargs):
            raise TypeError(f"{name}() {mistake}; it takes {known}")
        return function(*args, **kwargs)

    return checked


def _is_plumbing(file: str) -> bool:
    """Compiled modules give paths that are relative to their package's parent."""
    folders = [path for name in _PLUMBING for path in (*getattr(sys.modules.get(name), "__path__", ()), name)]
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    is_command = os.path.basename(file) == "aiodag"
    return is_standard or is_command or file.startswith(("<frozen ", *(os.path.join(each, "") for each in folders)))


def users_traceback(error: BaseException) -> str | None:
    """Gives the traceback from the user's first frame on, or None if it has no frame of the user's."""
    report = traceback.TracebackException.from_exception(error)
    if all(_is_plumbing(each.filename) for each in report.stack) and not isinstance(error, SyntaxError):
        return None
    pending: list[Any] = [report]
    while pending:
        each = pending.pop()
        first = next((at for at, frame in enumerate(each.stack) if not _is_plumbing(frame.filename)), len(each.stack))
        each.stack[:] = [frame for frame in each.stack[first:] if not _is_hidden(frame.filename)]
        pending += filter(None, (each.__cause__, each.__context__, *(each.exceptions or ())))
    return "".join(report.format())


def _is_hidden(file: str) -> bool:
    """The standard library's frames below the user's do say something, as those of `json.loads` do."""
    return _is_plumbing(file) and not file.startswith(sysconfig.get_path("stdlib"))
