"""Counts what an engine's schedulers hold and have done, and shows that to Prometheus."""

import contextlib
from collections.abc import Iterator
from typing import Any

from aiodag_server.models.language.replica import Replica

_GAUGES = {
    "blocks": "Blocks of the KV cache",
    "used_blocks": "Blocks that running requests hold",
    "running": "Requests that hold blocks",
    "waiting": "Requests that wait for blocks or for their turn",
}
_COUNTERS = {"preemptions": "Requests that gave up their blocks", "reused_tokens": "Tokens that the cache stood in for"}


def counts_of(replica: Replica) -> dict[str, int]:
    scheduler = replica.scheduler
    return {
        "blocks": scheduler.allocator.total,
        "used_blocks": scheduler.allocator.used,
        "running": len(scheduler.running),
        "waiting": len(scheduler.waiting),
        "preemptions": scheduler.preemptions,
        "reused_tokens": scheduler.reused_tokens,
    }


class _Collector:
    """There is one for the process, because inline engines share a registry, in which a name can stand only once."""

    def __init__(self) -> None:
        self.engines: dict[int, list[Replica]] = {}
        self.is_registered = False

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        if counts := [counts_of(each) for replicas in list(self.engines.values()) for each in replicas]:
            for name, meaning in (_GAUGES | _COUNTERS).items():
                family = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
                yield family(f"aiodag_engine_{name}", meaning, sum(each[name] for each in counts))


_collector = _Collector()


@contextlib.contextmanager
def published(replicas: list[Replica]) -> Iterator[None]:
    """The list may be filled later."""
    from prometheus_client import REGISTRY

    if not _collector.is_registered:
        _collector.is_registered = True
        REGISTRY.register(_collector)
    _collector.engines[id(replicas)] = replicas
    try:
        yield
    finally:
        del _collector.engines[id(replicas)]
