"""Decides what a model's actors get of the machines that they will run on."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

import aiodag
from aiodag_server.models.cgroups import cpu_quota, memory_limit
from aiodag_server.models.cluster import ray_cluster
from aiodag_server.models.spreading import Share, spare_share

Device = Literal["auto", "cpu", "cuda"]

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
    """It uses this many threads while the other stages of its model have no work."""

    @property
    def options(self) -> dict[str, Any]:
        return {"num_gpus": self.num_gpus, "threads": self.threads}


@dataclass(frozen=True)
class Resources:
    gpus: int
    cores: int
    is_on_ray: bool


def find_resources(launcher: str, device: Device = "auto") -> Resources:
    if device not in get_args(Device):
        raise aiodag.GraphError(f"device must be one of {', '.join(get_args(Device))}; not {device!r}")
    cluster = ray_cluster(launcher)
    gpus = 0 if device == "cpu" else cluster.gpus if cluster else torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise aiodag.GraphError(
            f"the device is cuda, but {'the Ray cluster' if cluster else 'this machine'} has no GPU"
        )
    return Resources(gpus, (cluster and cluster.cores) or usable_cores(), is_on_ray=cluster is not None)


@dataclass(frozen=True)
class Allocation:
    """One model gets this much of the resources, when the models beside it are known."""

    resources: Resources
    shares: Sequence[Share]
    """Each of its stages has one share, which holds for each of that stage's processes."""


def choose_hardware(
    config: Any,
    dtype: str,
    actors: int,
    stages: int = 1,
    allocation: Allocation | None = None,
    *,
    device: Device = "auto",
    options: Mapping[str, Any] | None = None,
    most_gpus: float = 1.0,
    is_alone: bool = False,
) -> list[Hardware]:
    """Return the hardware for each of this model's `stages`. `actors` counts the processes of every model.

    The actor options `num_gpus` and `threads` are followed. `is_alone` says that no other models are known.
    """
    options = options or {}
    if (num_gpus := options.get("num_gpus")) == 0:
        device = "cpu"
    # A model that is declared in Python is not told its launcher. On a machine with GPUs it may well be the local one.
    launcher = "local" if torch.cuda.device_count() else "auto"
    resources = allocation.resources if allocation else find_resources(launcher, device)
    gpus = resources.gpus or bool(num_gpus)
    on_each = math.ceil(actors / gpus) if gpus else math.inf
    spare = spare_share(on_each) if is_alone else 0  # Other models may yet be declared.
    share = Share(num_gpus or min(most_gpus, (1 - spare) / on_each), min(1, num_gpus or 1 / on_each))
    cores, asked = 1 if gpus else resources.cores, options.get("threads", _threads_asked_for())
    return [
        Hardware(
            device="cuda" if gpus else "cpu",
            dtype=_dtype(dtype, config.dtype if gpus and config.dtype else torch.float32),
            num_gpus=each.num_gpus,
            cache_share=each.cache,
            threads=_share(cores, 1, actors) if asked is None else asked,
            threads_alone=_share(cores, stages, actors) if asked is None else asked,
        )
        for each in (allocation.shares if allocation else [share] * stages)
    ]


def _dtype(name: str, own: torch.dtype) -> torch.dtype:
    if not isinstance(dtype := own if name == "auto" else getattr(torch, str(name), None), torch.dtype):
        raise aiodag.GraphError(f"dtype must be auto, float32, bfloat16 or float16; not {name!r}")
    return dtype


def avoid_cudnn_attention(hardware: Hardware) -> None:
    """cuDNN builds a plan for each new shape, which takes far longer than a pass. Nearly every shape is new."""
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
