"""These are aiodag's own errors. A method's own exceptions reach the driver as their own types."""


class AiodagError(Exception):
    """Every error of aiodag's derives from this one."""

    started = False
    """It says whether the request that failed with it had begun to run. If not, it is safe to send again."""


class GraphError(AiodagError):
    """The graph cannot work as it is written. Raised at bind or compile, never for one request."""


class NodeError(AiodagError):
    """A call failed in a way that cannot be raised in the driver as it is."""


class InvalidInputError(AiodagError):
    """The request is at fault. Methods raise it, and over HTTP its message goes out with a 422."""


class OverloadedError(AiodagError):
    """The queue was full. The request never started, so it is safe to send again."""


class ActorDiedError(AiodagError):
    """An actor that the request needs is gone."""


class CollectiveError(AiodagError):
    """Actors that had to act together did not."""


class ClosedError(AiodagError):
    """The graph, sequence or stream takes no more work."""
