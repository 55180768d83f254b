"""These are aiodag's own errors. A method's own exceptions reach the driver as their own types."""


class AiodagError(Exception):
    """Every error of aiodag's derives from this one.

    A method's own exception is not wrapped in one. It arrives as its own type, with a note that names the node, and
    with the remote traceback as its cause.
    """

    started = False
    """It says whether the request that failed with it had begun to run. If not, it is safe to send again."""


class GraphError(AiodagError):
    """The graph cannot work as it is written, or a call names a graph or an actor that does not exist."""


class NodeError(AiodagError):
    """A call failed in a way that cannot be raised in the caller as it is.

    Its result or its exception does not pickle, or the exception is `StopIteration` or `CancelledError`. A result that
    does not fit its batch or its type hint is one too.
    """


class InvalidInputError(AiodagError):
    """The request is at fault. Raise it in a method, and an HTTP client gets its message with a 422."""


class OverloadedError(AiodagError):
    """The queue was full. The request never started, so it is safe to send again."""


class ActorDiedError(AiodagError):
    """An actor that the request needs has died. The message says which, and why."""


class CollectiveError(AiodagError):
    """A collective, a barrier or a transfer between GPUs failed. The message says which actors disagreed or were
    missing.
    """


class ClosedError(AiodagError):
    """The graph, sequence or stream takes no more work."""
