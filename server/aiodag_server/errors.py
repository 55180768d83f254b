"""Says how the command reports an error: by its message alone, or with the user's own frames."""

import traceback

from aiodag import mistakes


class UsageError(Exception):
    """The command line is at fault, so the message is all that the user needs."""


def report_of(error: BaseException) -> str:
    """An error without a frame of the user's is aiodag's own fault, and keeps its whole traceback."""
    if type(error.__cause__).__name__ == "RemoteTraceback":
        return "\n".join([str(error.__cause__).strip(), *getattr(error, "__notes__", [])[-1:]])
    return (mistakes.users_traceback(error) or "".join(traceback.format_exception(error))).rstrip()
