"""In a front end of `aiodag serve --workers`, the routes reach the rest of the service through this."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, Protocol

from aiodag_server.http.metrics import RequestMetrics


class ServiceMetrics(NamedTuple):
    requests: dict[str, RequestMetrics]
    """They are by the graphs' names."""
    families: list[tuple[int, Any]]
    """These are the metrics in the front ends' own Prometheus registries, each with its front end's index."""
    front_ends: int = 1


class FrontEnds(Protocol):
    @property
    def counts(self) -> Any:
        """Gives the SharedCounts."""

    async def gather(self, with_families: bool) -> ServiceMetrics:
        """Gives the metrics of all the front ends together, those that have died included."""


others: FrontEnds | None = None
"""It is set once, before the TARGET is imported, so that a service which the user's app makes finds it too."""
services: weakref.WeakSet[Any] = weakref.WeakSet()
"""These are the services that run in this process."""
inherited_metrics: dict[str, RequestMetrics] = {}
"""While an app is reloaded, its new graphs take the metrics of the old ones from here, by name."""


def request_metrics() -> dict[str, RequestMetrics]:
    graphs = [each for service in services for each in service.graphs.values()]
    return {each.name: each.metrics for each in graphs if each.metrics is not None}
