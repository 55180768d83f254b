"""Chooses the `num_gpus` of models' actors, so that a launcher spreads them over the GPUs by their size.

A launcher knows nothing of sizes. It packs actors onto as few GPUs as it can, so only their shares can spread them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_PARTS = 10_000
"""Launchers count a GPU in so many parts."""


@dataclass(frozen=True)
class Demand:
    size: float
    has_cache: bool
    """It is true for a language model's stage, which takes free memory for its KV cache."""


@dataclass(frozen=True)
class Share:
    num_gpus: float
    cache: float
    """It may count on this part of its GPU's free memory."""


def shares_in_order(demands: Sequence[Demand], gpus: int) -> list[Share]:
    """These suit the local launcher, which gives each actor in turn the first GPU with room.

    A whole GPU stands for the least size with which that order still fits, so no GPU gets more than that size.
    """
    if len(demands) <= gpus:
        return [Share(1.0, 1.0)] * len(demands)

    def parts_at(capacity: float) -> list[int]:
        return [max(1, int(_PARTS * each.size / capacity)) for each in demands]

    least, enough = max(each.size for each in demands), 2 * sum(each.size for each in demands)
    while enough > least * (1 + 1 / _PARTS):
        middle = (least + enough) / 2
        least, enough = (least, middle) if max(_first_fit(parts_at(middle))) < gpus else (middle, enough)
    parts = parts_at(enough)
    places = _first_fit(parts)
    caches = [place for place, each in zip(places, demands, strict=True) if each.has_cache]
    return [Share(own / _PARTS, 1 / max(1, caches.count(place))) for own, place in zip(parts, places, strict=True)]


def _first_fit(parts: Sequence[int]) -> list[int]:
    free, places = [_PARTS] * len(parts), []
    for own in parts:
        places.append(place := next(at for at, room in enumerate(free) if room >= own))
        free[place] -= own
    return places


def spare_share(per_gpu: float) -> float:
    """Return what so many large actors on a GPU leave to small ones. It is too little for one more large one."""
    return 1 / (5 * (per_gpu + 1))


def shares_in_any_order(demands: Sequence[Demand], gpus: int) -> list[Share]:
    """These suit Ray, which places actors in any order, and again after a death. Shares by size might then not fit."""
    if len(demands) <= gpus:
        return [Share(1.0, 1.0)] * len(demands)
    ranked = sorted(range(len(demands)), key=lambda at: (not demands[at].has_cache, -demands[at].size))
    sizes = [demands[at].size for at in ranked]
    # The small ones, such as an embedder beside a language model's stages, add up to well under any large one.
    fewest = max(gpus, sum(each.has_cache for each in demands))
    count = next(count for count in range(fewest, len(sizes) + 1) if sum(sizes[count:]) < 2 / 3 * min(sizes[:count]))
    large, small = ranked[:count], ranked[count:]
    per_gpu = math.ceil(count / gpus)
    # Every GPU keeps room for all the small ones.
    spare = spare_share(per_gpu) if small else 0
    # The largest have a GPU to themselves if the others can pair up. Other mixed fractions would not always fit.
    alone = 2 * gpus - count if per_gpu == 2 else 0
    shares = {at: (1 - spare) / (1 if rank < alone else per_gpu) for rank, at in enumerate(large)}
    shares |= {at: spare / len(small) for at in small}
    return [Share(int(shares[at] * _PARTS) / _PARTS, shares[at]) for at in range(len(demands))]
