"""The error that the command reports without a traceback."""


class UsageError(Exception):
    """The command line is at fault, so the message is all that the user needs."""
