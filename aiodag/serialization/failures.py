"""Carries an exception to the driver, as its own type wherever that is possible and safe."""

import contextlib
import pickle
import traceback
from collections.abc import Iterable

from aiodag.errors import NodeError
from aiodag.mistakes import users_traceback
from aiodag.serialization.values import Packer, unpack


class RemoteTraceback(Exception):
    """An exception from an actor has this as its cause, to show its traceback there."""


def drop_own_frames(error: BaseException) -> None:
    """An error from an actor has its traceback as its cause. The frames that have carried it here say nothing."""
    if isinstance(error.__cause__, RemoteTraceback):
        error.__traceback__ = None


def can_be_raised(error: BaseException) -> bool:
    """The others would end the user's iteration, task or process instead of failing one request."""
    if type(error) is RuntimeError and str(error).endswith((" raised StopIteration", " raised StopAsyncIteration")):
        return False  # What Python makes of those when they leave a generator or a coroutine.
    return isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration)


def summarize(error: BaseException) -> str:
    name = type(error).__name__
    try:
        # A file's name may hold lone surrogates, which no message could carry.
        return f"{name}: {error}".removesuffix(": ").encode(errors="backslashreplace").decode()
    except Exception:
        return name


def pack_failure(error: BaseException, where: str) -> bytes:
    original = None
    if can_be_raised(error):
        with contextlib.suppress(Exception):  # It then arrives as a NodeError.
            original = Packer().snapshot((error, error.args))
    shown = users_traceback(error) or "".join(traceback.format_exception(error))
    return pickle.dumps((where, summarize(error), shown, original))


def unpack_failure(payload: bytes) -> Exception:
    where, summary, remote_traceback, original = pickle.loads(payload)
    error: Exception = NodeError(f"{where} raised {summary}")
    if original is not None:
        try:
            rebuilt, args = unpack(original)
            # A class's own `__reduce__` may pass the arguments through __init__ again, which may reword them.
            rebuilt.args = args
            rebuilt.add_note(f"raised in {where}")
            error = rebuilt
        except Exception:
            pass  # Its class cannot be imported or rebuilt here.
    error.__cause__ = RemoteTraceback("\n" + remote_traceback.rstrip())
    return error


def unsendable(what: str, parts: Iterable[object], cause: Exception) -> NodeError:
    """Gives the error for values that could not be packed."""
    types = ", ".join(type(part).__name__ for part in parts)
    error = NodeError(f"{what} ({types}) cannot be pickled: {summarize(cause)}")
    error.__cause__ = cause
    return error


def unreadable(source: str, cause: Exception) -> NodeError:
    """Gives the error for a value that could not be unpacked."""
    error = NodeError(f"the value from {source} cannot be unpickled: {summarize(cause)}")
    error.__cause__ = cause
    return error
