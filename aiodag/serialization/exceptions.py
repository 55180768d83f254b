"""Pickles an exception without its class's own constructor.

Python's way calls the class with the exception's `args`. That fails, or rewords the message, for any class whose
constructor takes other arguments than it passes on.
"""

import types
from typing import Any


def _is_builtin(kind: type, method: str) -> bool:
    return not isinstance(getattr(kind, method), types.FunctionType)


def reduce_exception(error: Any) -> Any:
    kind = type(error)
    if not (_is_builtin(kind, "__reduce__") and _is_builtin(kind, "__reduce_ex__")):
        return NotImplemented  # The class says how.
    if _is_builtin(kind, "__init__") and _is_builtin(kind, "__new__"):
        return NotImplemented
    _, arguments, *attributes = error.__reduce__()
    state = error.__getstate__()
    slots = state[1] if isinstance(state, tuple) else {}
    return rebuild_exception, (kind, arguments), {**next(iter(attributes), {}), **slots, "args": error.args}


def rebuild_exception(kind: type, arguments: tuple[Any, ...]) -> Any:
    """The built-in base still gets the arguments, from which it fills fields such as `errno`."""
    bases = (each for each in kind.__mro__ if issubclass(each, BaseException))
    base: Any = next(each for each in bases if _is_builtin(each, "__init__") and _is_builtin(each, "__new__"))
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error
