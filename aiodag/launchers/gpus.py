"""Shares this machine's GPUs out among local actors, without loading torch."""

import functools
import itertools
import os
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Generic

from aiodag.compiler.placement import Affinity, Key, Tie
from aiodag.errors import GraphError

Shares = dict[str, Fraction]
"""Shares say how much of each GPU an actor has, by its name in CUDA_VISIBLE_DEVICES.

The first is the actor's device 0.
"""

NO_GPU_ADVICE = '. Without GPUs, use num_gpus=0, and transport="gloo" or "auto" in hints'

_BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
"""nvidia-smi numbers GPUs so. By default CUDA puts the fastest first."""
_MOST_TRIES = 2000


def visible_gpus() -> tuple[list[str], dict[str, str]]:
    """Gives their names, and the variables under which those hold. vLLM takes only indexes, so those are preferred."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(_installed_gpus().values()), _BY_BUS
    names = [name for each in listed.split(",") if (name := each.strip())]
    names = list(dict.fromkeys(itertools.takewhile(lambda name: name not in ("-1", "NoDevFiles"), names)))
    if names and all(name.startswith("GPU-") for name in names):
        # CUDA also takes the start of a UUID.
        found = [[index for uuid, index in _installed_gpus().items() if uuid.startswith(name)] for name in names]
        if all(len(each) == 1 for each in found):
            return [each[0] for each in found], _BY_BUS
    return names, {}


@functools.cache
def _installed_gpus() -> dict[str, str]:
    """Gives the index of each UUID."""
    if shutil.which("nvidia-smi") is None:
        return {}
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    return {} if found.returncode else {uuid: str(index) for index, uuid in enumerate(found.stdout.split())}


def share_out(
    gpus: Sequence[str],
    taken: Mapping[Key, Shares],
    wanted: Mapping[Key, float],
    names: Mapping[Key, str],
    ties: Collection[Tie[Key]] = (),
) -> dict[Key, Shares]:
    """Place the largest demands first, each on the first GPUs with room, so that whole GPUs stay free for later.

    If not all `ties` can hold, the kind that matters least is given up, and then the next.
    """
    for bound in range(len(Affinity), -1, -1):
        search = _Search(gpus, taken, wanted, [tie for tie in ties if tie.affinity < bound])
        if search.run():
            return {key: search.placed[key] for key in wanted}
    assert search.obstacle is not None
    key, left = search.obstacle
    raise GraphError(
        f"{names[key]} asks for num_gpus={wanted[key]:g}, but this machine has {len(gpus)} GPUs, "
        f"with {float(left):g} left after the other actors" + ("" if gpus else NO_GPU_ADVICE)
    )


class _Search(Generic[Key]):
    """This searches by first fit, and takes choices back when a later demand does not fit."""

    def __init__(
        self, gpus: Sequence[str], taken: Mapping[Key, Shares], wanted: Mapping[Key, float], ties: Sequence[Tie[Key]]
    ) -> None:
        self.placed = dict(taken)
        self.obstacle: tuple[Key, Fraction] | None = None
        """This is the first demand that did not fit, and how much was free then."""
        self._wanted = wanted
        self._free = {gpu: Fraction(1) - sum(shares.get(gpu, 0) for shares in taken.values()) for gpu in gpus}
        self._partners: dict[Key, list[tuple[Key, bool]]] = {key: [] for key in (*taken, *wanted)}
        """Each is tied to these others, which are either to share its GPU or not to."""
        for tie in ties:
            for key, partner in ((tie.one, tie.other), (tie.other, tie.one)):
                self._partners[key].append((partner, tie.affinity is Affinity.TOGETHER))

    def run(self) -> bool:
        order = self._order()
        untried: list[list[Shares]] = []  # For each demand that is placed, its other choices.
        for _ in range(len(order) + _MOST_TRIES):
            if len(untried) == len(order):
                return True
            choices = self._choices(order[len(untried)])
            if not choices and self.obstacle is None:
                self.obstacle = (order[len(untried)], sum(self._free.values(), Fraction()))
            while not choices:
                if not untried:
                    return False
                choices = untried.pop()
                self._count(self.placed.pop(order[len(untried)]), 1)
            self.placed[order[len(untried)]] = choices[0]
            self._count(choices[0], -1)
            untried.append(choices[1:])
        return len(untried) == len(order)

    def _order(self) -> list[Key]:
        """Puts the largest first. Each is followed by those that must share its GPU, before others fill that."""
        order: dict[Key, None] = {}
        for first in (*self.placed, *sorted(self._wanted, key=lambda key: -self._wanted[key])):
            group = [first]
            for key in group:
                if key not in order:
                    order[key] = None
                    group += [partner for partner, together in self._partners[key] if together]
        return [key for key in order if key in self._wanted]

    def _count(self, shares: Shares, sign: int) -> None:
        for gpu, share in shares.items():
            self._free[gpu] += sign * share

    def _choices(self, key: Key) -> list[Shares]:
        each = min(Fraction(self._wanted[key]).limit_denominator(10_000), Fraction(1))
        ties = [
            (next(iter(self.placed[other])), is_with) for other, is_with in self._partners[key] if other in self.placed
        ]
        able = [
            gpu
            for gpu, free in self._free.items()
            if free >= each and all((gpu == theirs) == is_with for theirs, is_with in ties)
        ]
        if (count := int(self._wanted[key])) > 1:
            return [dict.fromkeys(able[:count], each)] if len(able) >= count else []
        unused = [gpu for gpu in able if self._free[gpu] == 1]
        return [{gpu: each} for gpu in able if gpu not in unused[1:]]  # Unused GPUs are all alike.
