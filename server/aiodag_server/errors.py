"""The command reports this error without a traceback."""


class UsageError(Exception):
    """The command line is at fault, so the message is all that the user needs."""
