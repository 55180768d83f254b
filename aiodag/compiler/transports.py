"""Gives each edge between two actors the transport that its source's hints ask for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from aiodag.compiler.edges import same_key
from aiodag.compiler.program import CLIENT, Call, Edge
from aiodag.errors import GraphError
from aiodag.graph.actors import Actor


def choose_transports(edges: Sequence[Edge], calls: Sequence[Call], actors: Mapping[Actor, str]) -> tuple[Edge, ...]:
    by_place = list(actors.items())
    chosen = []
    for edge in edges:
        if edge.sender != edge.receiver and CLIENT not in (edge.sender, edge.receiver):
            ends = dict([by_place[edge.sender], by_place[edge.receiver]])
            edge = dataclasses.replace(edge, transport=_transport(edge, calls[edge.source - 1], ends))
        chosen.append(edge)
    return tuple(chosen)


def _overlap(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(map(same_key, first, second))


def _transport(edge: Edge, source: Call, ends: Mapping[Actor, str]) -> str:
    asked = {hint.type.transport for hint in source.hints if any(_overlap(hint.path, path) for path in edge.paths)}
    named = sorted(asked - {"auto"})
    between = f"{source.name} to {list(ends.values())[1]}"
    if len(named) > 1:
        raise GraphError(f"the parts that go from {between} travel together, but their hints say {' and '.join(named)}")
    without_gpu = [name for actor, name in ends.items() if not actor._options.num_gpus]
    replicated = [name for actor, name in ends.items() if actor._options.has_replicas]
    if not named:
        return "auto" if asked and not without_gpu and not replicated else "shm"
    (transport,) = named
    if transport in ("nccl", "cuda_ipc") and without_gpu:
        raise GraphError(
            f'transport="{transport}" from {between} needs a GPU at both ends, but {without_gpu[0]} has num_gpus=0. '
            'Without GPUs, use "gloo", "shm" or "auto"'
        )
    if transport != "shm" and replicated:
        raise GraphError(
            f'transport="{transport}" from {between} joins two fixed processes, but {replicated[0]} has replicas. '
            'Use "shm" or "auto"'
        )
    return transport
