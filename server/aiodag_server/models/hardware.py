"""What a model's actors get of this machine."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_MOST_THREADS = 16
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    device: str
    dtype: torch.dtype
    num_gpus: float
    """For each actor."""
    cores: int
    """For all of them."""


def choose_hardware(config: Any, dtype: str, actors: int) -> Hardware:
    """`actors` counts those of every model that shares the GPUs."""
    gpus = torch.cuda.device_count()
    own_dtype = config.dtype if gpus and config.dtype else torch.float32
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Hardware(
        device="cuda" if gpus else "cpu",
        dtype=own_dtype if dtype == "auto" else getattr(torch, dtype),
        num_gpus=1 / math.ceil(actors / gpus) if gpus else 0,
        cores=1 if gpus else min(cores, _MOST_THREADS),
    )


def host_memory() -> int:
    """In bytes: the machine's, or its container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
