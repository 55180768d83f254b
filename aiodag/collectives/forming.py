"""Forms a graph's process groups on one actor, and has NCCL connect before the first request."""

from __future__ import annotations

import socket
from collections.abc import Mapping

import torch

from aiodag.collectives.devices import TransferStream
from aiodag.collectives.groups import GlooGroup, Group, NcclGroup, keep_nccl_on_loopback, open_store
from aiodag.collectives.operations import run_collective
from aiodag.compiler.placement import Placement
from aiodag.compiler.program import Program

Groups = dict[tuple[str, tuple[int, ...]], Group]
"""The key is the backend and the ranks' places. Every actor has them in one order, so none waits in a circle."""

_TRIAL_ELEMENTS = (1, 1 << 20)
"""These are sizes for each rank. NCCL picks an algorithm by the size, and connects for each on its first use."""


def form_groups(
    place: int, placement: Placement, listeners: list[socket.socket], streams: Mapping[str, TransferStream]
) -> Groups:
    """Blocks until the other ranks have come."""
    groups: Groups = {}
    for setup in placement.groups:
        if place in setup.places:
            rank, size = setup.places.index(place), len(setup.places)
            store = open_store((setup.addresses[0], setup.port), None if rank else listeners.pop(0))
            if "gloo" in setup.backends:
                groups["gloo", setup.places] = GlooGroup(store, rank, size, setup.addresses[rank])
            if "nccl" in setup.backends:
                if setup.is_local:
                    keep_nccl_on_loopback()
                groups["nccl", setup.places] = NcclGroup(store, rank, size, streams["cuda"])
    return groups


def warm_up(groups: Groups, program: Program, placement: Placement) -> None:
    """Runs each kind of NCCL operation that the graph has, so that no request sees connecting fail or hang."""
    pairs = {edge.ends for edge in program.edges if placement.transports.get(edge.number) == "nccl"}
    for (backend, places), group in groups.items():
        if backend != "nccl":
            continue
        collectives = (
            call.collective for call in program.calls if call.collective and call.collective_places == places
        )
        kinds = {collective.operation: collective for collective in collectives if collective.operation != "barrier"}
        with group.stream.running():
            for sender in (0, 1) if places in pairs else ():
                transfer = group.send if sender == group.rank else group.receive
                transfer(group.stream.empty([1]), 1 - group.rank)
            for operation in sorted(kinds):
                for elements in _TRIAL_ELEMENTS:
                    run_collective(kinds[operation], group, group.stream.empty([elements * group.size], torch.float32))
