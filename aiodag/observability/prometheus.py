"""Collects the metrics that an actor's own code keeps with prometheus-client, and labels them with their origin."""

import logging
import sys
from typing import Any

_BUILT_IN = ("process_", "python_gc_", "python_info")
"""The library adds these by itself. The same names stand for the server's process, and dashboards rely on that."""


def collect_metrics() -> list[Any]:
    # The library is not imported here: a metric can exist only once it has been.
    if (registry := getattr(sys.modules.get("prometheus_client"), "REGISTRY", None)) is None:
        return []
    try:
        return [family for family in registry.collect() if not family.name.startswith(_BUILT_IN)]
    except Exception:
        logging.getLogger("aiodag").exception("a Prometheus collector failed")
        return []


def add_labels(families: list[Any], labels: dict[str, str]) -> list[Any]:
    """A label of the user's that has the same name is renamed, as Prometheus does."""

    def joined(own: dict[str, str]) -> dict[str, str]:
        return {f"exported_{key}" if key in labels else key: value for key, value in own.items()} | labels

    for family in families:
        family.samples = [each._replace(labels=joined(each.labels)) for each in family.samples]
    return families
