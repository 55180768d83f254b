"""Serves /metrics. Every label's values come from the plans, and none from a request."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import REGISTRY, CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from aiodag import hosting
from aiodag_server.http import front_ends
from aiodag_server.http.front_ends import ServiceMetrics
from aiodag_server.http.metrics import BOUNDS, LatencyHistogram, RequestMetrics
from aiodag_server.http.served import ServedGraph
from aiodag_server.http.service import Service

_GRAPH, _OUTCOME, _NODE, _ACTOR = ["graph"], ["graph", "outcome"], ["graph", "node"], ["graph", "actor"]
_FAMILIES: dict[str, tuple[Any, list[str], str]] = {
    "requests": (Counter, _OUTCOME, "HTTP requests that have ended"),
    "request_duration_seconds": (Histogram, _GRAPH, "From a request's headers to its last item or its result"),
    "first_item_seconds": (Histogram, _GRAPH, "From a request's headers to its stream's first item"),
    "requests_queued": (Gauge, _GRAPH, "Requests that wait to start"),
    "requests_inflight": (Gauge, _GRAPH, "Requests that run"),
    "graph_ready": (Gauge, _GRAPH, "Whether requests can start"),
    "graph_version": (Gauge, _GRAPH, "The version in service. It begins at 1, and grows with each update"),
    "front_ends": (Gauge, [], "Front-end processes that serve"),
    "node_calls": (Counter, _NODE, "Calls of the node's method, counting each entry of a batch"),
    "node_errors": (Counter, _NODE, "Calls that raised"),
    "node_run_seconds": (Counter, _NODE, "Time inside the method"),
    "node_wait_seconds": (Counter, _NODE, "Time that calls had their arguments and waited for the actor"),
    "node_batches": (Counter, _NODE, "Batches run. Calls over batches is their mean size"),
    "node_queued": (Gauge, _NODE, "Calls that have their arguments and wait for the actor"),
    "actor_busy_seconds": (Counter, _ACTOR, "Time spent computing, averaged over replicas. Its rate is the busy share"),
    "actor_restarts": (Counter, _ACTOR, "Restarts of all replicas"),
    "actor_replicas_up": (Gauge, _ACTOR, "Replicas that take calls"),
    "actor_replicas_wanted": (Gauge, _ACTOR, "Replicas that it should have, by its declaration or by scaling"),
    "edge_bytes": (Counter, ["graph", "source", "receiver", "transport"], "Bytes of the values sent along an edge"),
}


def add_route(router: APIRouter, service: Service) -> None:
    if not service.settings.metrics:
        return

    @router.get("/metrics", summary="Metrics for Prometheus", response_class=Response)
    async def metrics(request: Request) -> Response:
        """Gives the metrics in Prometheus's format. `--no-metrics` removes this route."""
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        gathered = await service.gather_metrics(with_families=True)
        # The default registry has the process's own metrics, and any that flows keep.
        own = REGISTRY.collect() if front_ends.others is None else _by_front_end(gathered.families)
        others = _merged(own, await _actors_families(service.graphs))
        families = [*_graphs_families(await service.stats(), gathered), *others]
        return Response(encode(_Collected(families)), headers={"content-type": media_type})


def _by_front_end(families: list[tuple[int, Metric]]) -> Iterable[Metric]:
    joined: dict[str, Metric] = {}
    for index, family in families:
        samples = [each._replace(labels={"front_end": str(index)} | each.labels) for each in family.samples]
        first = joined.setdefault(family.name, family)
        first.samples = samples if first is family else first.samples + samples
    return joined.values()


class _Collected(CollectorRegistry):
    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


async def _actors_families(graphs: Mapping[str, ServedGraph]) -> list[Metric]:
    """An actor that several graphs share counts once, under the first of them."""
    running = [served for served in graphs.values() if served.dag.is_open]
    found, seen = [], set()
    for served, by_name in zip(running, await asyncio.gather(*(each.dag.metrics() for each in running)), strict=True):
        for actor, name in served.dag.plan.all_actors.items():
            for family in by_name.get(name, ()) if actor not in seen else ():
                family.samples = [each._replace(labels={"graph": served.name} | each.labels) for each in family.samples]
                found.append(family)
            seen.add(actor)
    return found


def _merged(own: Iterable[Metric], actors: list[Metric]) -> list[Metric]:
    """The server imports the actors' modules too. Its copy of a metric of theirs is left out, unless it is used."""
    families = {family.name: family for family in own}
    for name in {family.name for family in actors} & families.keys():
        if not any(each.value for each in families[name].samples if not each.name.endswith("_created")):
            del families[name]
    for family in actors:
        if (first := families.setdefault(family.name, family)) is not family and first.type == family.type:
            first.samples += family.samples
    return list(families.values())


def _graphs_families(stats: Mapping[str, hosting.Stats], gathered: ServiceMetrics) -> list[Metric]:
    families = {name: kind(f"aiodag_{name}", text, labels=labels) for name, (kind, labels, text) in _FAMILIES.items()}
    for graph in [name for name in stats if name in gathered.requests]:
        for name, labels, *value in _samples(stats[graph], gathered.requests[graph]):
            families[name].add_metric([graph, *labels], *value)
    families["front_ends"].add_metric([], gathered.front_ends)
    return list(families.values())


def _samples(stats: hosting.Stats, metrics: RequestMetrics) -> Iterator[tuple[Any, ...]]:
    """Yield each sample as its family's name, the labels that follow the graph's, and its value."""
    for outcome, count in metrics.outcomes().items():
        yield "requests", [outcome], count
    yield "request_duration_seconds", [], _buckets(metrics.latency), metrics.latency.seconds
    yield "first_item_seconds", [], _buckets(metrics.first_item), metrics.first_item.seconds
    yield "requests_queued", [], stats.queued
    yield "requests_inflight", [], stats.inflight
    yield "graph_ready", [], stats.ready
    yield "graph_version", [], stats.version
    for name, node in stats.nodes.items():
        yield "node_calls", [name], node.calls
        yield "node_errors", [name], node.errors
        yield "node_run_seconds", [name], node.seconds
        yield "node_wait_seconds", [name], node.wait_seconds
        yield "node_batches", [name], node.batches
        yield "node_queued", [name], node.queued
    for name, actor in stats.actors.items():
        yield "actor_busy_seconds", [name], actor.busy_seconds
        yield "actor_restarts", [name], actor.restarts
        yield "actor_replicas_up", [name], actor.ready_replicas
        yield "actor_replicas_wanted", [name], actor.wanted_replicas
    for edge in stats.edges:
        yield "edge_bytes", [edge.source, edge.receiver, edge.transport], edge.bytes


def _buckets(times: LatencyHistogram) -> list[tuple[str, int]]:
    return list(zip([*map(floatToGoString, BOUNDS), "+Inf"], itertools.accumulate(times.counts), strict=True))
