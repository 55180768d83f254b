"""The metrics that an actor's own code keeps in prometheus-client's default registry."""

import logging
import sys
from typing import Any

_BUILT_IN = ("process_", "python_gc_", "python_info")
"""What the library adds by itself. The same names stand for the server's process, and dashboards rely on that."""


def collect_metrics() -> list[Any]:
    # The library is not imported here: a metric can exist only once it has been.
    if (registry := getattr(sys.modules.get("prometheus_client"), "REGISTRY", None)) is None:
        return []
    try:
        return [family for family in registry.collect() if not family.name.startswith(_BUILT_IN)]
    except Exception:
        logging.getLogger("aiodag").exception("a Prometheus collector failed")
        return []
