"""The options of `aiodag.compile`."""

from dataclasses import dataclass

from aiodag import launchers
from aiodag.errors import GraphError


@dataclass(frozen=True)
class Options:
    launcher: str = "auto"
    max_inflight: int | None = None
    max_queued: int | None = None
    retries: int = 0

    def __post_init__(self) -> None:
        launchers.check_name(self.launcher)
        for name, least in (("max_inflight", 1), ("max_queued", 0)):
            limit = getattr(self, name)
            if limit is not None and not (type(limit) is int and limit >= least):
                raise GraphError(f"{name} must be a whole number from {least}, or None; not {limit!r}")
        if self.retries != 0:
            raise GraphError("in this version a lost request is not run again, so retries must be 0")
