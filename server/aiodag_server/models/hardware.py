"""Decides what a model's actors get of the machines that they will run on."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import aiodag
from aiodag_server.models.cgroups import cpu_quota, memory_limit
from aiodag_server.models.cluster import ray_cluster
from aiodag_server.models.spreading import Share

_MOST_THREADS = 16


@dataclass(frozen=True)
class Hardware:
    """One actor gets this hardware."""

    device: str
    dtype: torch.dtype
    num_gpus: float
    cache_share: float
    """Its KV cache may take this share of its GPU's free memory."""
    threads: int
    threads_alone: int
    """While the other stages of its model have no work."""


@dataclass(frozen=True)
class Resources:
    gpus: int
    cores: int
    is_on_ray: bool


def find_resources(launcher: str) -> Resources:
    if cluster := ray_cluster(launcher):
        return Resources(cluster.gpus, cluster.cores or usable_cores(), is_on_ray=True)
    return Resources(torch.cuda.device_count(), usable_cores(), is_on_ray=False)


@dataclass(frozen=True)
class Allocation:
    """One model gets this much of the resources, when the models beside it are known."""

    resources: Resources
    shares: Sequence[Share]
    """Each of its actors has one share."""


def choose_hardware(
    config: Any, dtype: str, actors: int, stages: int = 1, allocation: Allocation | None = None
) -> list[Hardware]:
    """Return the hardware for each of this model's `stages` actors. `actors` counts those of every model."""
    # A model that is declared in Python is not told its launcher. On a machine with GPUs it may well be the local one.
    resources = allocation.resources if allocation else find_resources("local" if torch.cuda.device_count() else "auto")
    gpus = resources.gpus
    even = 1 / math.ceil(actors / gpus) if gpus else 0
    own_dtype = config.dtype if gpus and config.dtype else torch.float32
    cores, asked = 1 if gpus else resources.cores, _threads_asked_for()
    return [
        Hardware(
            device="cuda" if gpus else "cpu",
            dtype=own_dtype if dtype == "auto" else getattr(torch, dtype),
            num_gpus=share.num_gpus,
            cache_share=share.cache,
            threads=asked or _share(cores, 1, actors),
            threads_alone=asked or _share(cores, stages, actors),
        )
        for share in (allocation.shares if allocation else [Share(even, even)] * stages)
    ]


def avoid_cudnn_attention(hardware: Hardware) -> None:
    """It builds a plan for each new shape, which takes far longer than a pass, and nearly every pass has a new one."""
    if hardware.device == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


def _share(cores: int, parts: int, actors: int) -> int:
    return max(1, min(cores * parts // max(actors, parts), _MOST_THREADS))


def usable_cores() -> int:
    """A quota is rounded down, because one thread that is throttled holds up all the others."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota())))


def _threads_asked_for() -> int | None:
    if not (setting := os.environ.get("OMP_NUM_THREADS", "").strip()):
        return None
    outermost = setting.partition(",")[0].strip()  # The others are for nested parallel regions.
    if not (outermost.isdecimal() and int(outermost) > 0):
        raise aiodag.GraphError(f"OMP_NUM_THREADS must be a whole number from 1, not {setting!r}")
    return int(outermost)


def host_memory() -> int:
    """Return the machine's memory in bytes, or its container's if that is less."""
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_limit()))
