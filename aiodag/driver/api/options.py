"""Checks the options of `aiodag.compile`."""

from dataclasses import dataclass

from aiodag import launchers
from aiodag.errors import GraphError
from aiodag.graph.actors import check_call_timeout


@dataclass(frozen=True)
class Options:
    launcher: str = "auto"
    max_inflight: int | None = None
    max_queued: int | None = None
    retries: int = 0
    ordered: bool = False
    call_timeout: float | None = None
    """It holds for the actors that have none of their own."""

    def __post_init__(self) -> None:
        launchers.check_name(self.launcher)
        for name, least in (("max_inflight", 1), ("max_queued", 0)):
            limit = getattr(self, name)
            if limit is not None and not (type(limit) is int and limit >= least):
                raise GraphError(f"{name} must be a whole number from {least}, or None; not {limit!r}")
        if not (type(self.retries) is int and self.retries >= 0):
            raise GraphError(f"retries must be a whole number from 0, not {self.retries!r}")
        if self.retries and self.ordered:
            raise GraphError("ordered=True does not combine with retries: a retry would be out of order")
        check_call_timeout(self.call_timeout)
