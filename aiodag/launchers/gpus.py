"""Shares this machine's GPUs out among local actors, without loading torch."""

import functools
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TypeVar

from aiodag.errors import GraphError

Key = TypeVar("Key")
Shares = dict[str, Fraction]
"""How much of each GPU, by the name that CUDA_VISIBLE_DEVICES takes."""

NO_GPU_ADVICE = '. Without GPUs, use num_gpus=0, and transport="gloo" or "auto" in hints'


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return list(_installed_gpus())
    return [name for each in listed.split(",") if (name := each.strip()) not in ("", "-1", "NoDevFiles")]


@functools.cache
def _installed_gpus() -> tuple[str, ...]:
    if shutil.which("nvidia-smi") is None:
        return ()
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    return tuple(found.stdout.split()) if found.returncode == 0 else ()


def share_out(
    gpus: Sequence[str], taken: Sequence[Shares], wanted: Mapping[Key, float], names: Mapping[Key, str]
) -> dict[Key, Shares]:
    """Place the largest demands first, each on the first GPUs with room."""
    free = {gpu: 1 - sum(shares.get(gpu, Fraction()) for shares in taken) for gpu in gpus}
    given = {}
    for key in sorted(wanted, key=lambda key: -wanted[key]):
        each = min(Fraction(wanted[key]).limit_denominator(10_000), Fraction(1))
        count = max(1, int(wanted[key]))
        chosen = [gpu for gpu in gpus if free[gpu] >= each][:count]
        if len(chosen) < count:
            raise GraphError(
                f"{names[key]} asks for num_gpus={wanted[key]:g}, but this machine has {len(gpus)} GPUs, "
                f"with {float(sum(free.values())):g} left after the other actors" + ("" if gpus else NO_GPU_ADVICE)
            )
        given[key] = dict.fromkeys(chosen, each)
        for gpu in chosen:
            free[gpu] -= each
    return given
