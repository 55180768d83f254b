"""Reads the limits that a container or a systemd unit puts on this process, from cgroups of either version."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """Return the quota in cores, which is infinite if there is none."""
    quotas = [*_values("", "cpu.max"), *_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in quotas), default=math.inf)


def memory_limit() -> float:
    """Return the limit in bytes, which is infinite if there is none."""
    limits = [*_values("", "memory.max"), *_values("memory", "memory.limit_in_bytes")]
    return min((limit for (limit,) in limits), default=math.inf)


def _values(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in those files, for each group that sets a limit. Version 2's paths name no controller."""
    own = Path(_group(controller).lstrip("/"))
    # A limit holds for the groups below it too. In a container, the mount's root may be the process's own group.
    for group in (own, *own.parents):
        with contextlib.suppress(OSError, ValueError):  # No limit is "max" or -1.
            numbers = [int(word) for file in files for word in (MOUNT / controller / group / file).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _group(controller: str) -> str:
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                return group
    return "/"
