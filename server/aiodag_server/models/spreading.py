"""Chooses the `num_gpus` of models' actors, so that a launcher spreads them over the GPUs by their size. Pure.

A launcher packs fractions onto the first GPU with room, and the models' graphs open one by one in any order. So the
fractions are chosen to give a good spread, and to fit, whatever that order is.
"""

import math
from collections.abc import Sequence

_RAYS_STEP = 10_000
"""Ray counts a GPU in so many parts."""


def gpu_shares(sizes: Sequence[float], gpus: int) -> list[float]:
    """A share for each of the actors that have these sizes."""
    if len(sizes) <= gpus:
        return [1.0] * len(sizes)
    ranked = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    # The small ones, such as an embedder beside a language model's stages, add up to half a large one at most.
    count = next(
        count
        for count in range(gpus, len(sizes) + 1)
        if sum(sizes[index] for index in ranked[count:]) <= sizes[ranked[count - 1]] / 2
    )
    large, small = ranked[:count], ranked[count:]
    per_gpu = math.ceil(count / gpus)
    # Every GPU keeps room for all the small ones, but too little for one more large one.
    spare = 1 / (5 * (per_gpu + 1)) if small else 0
    # The largest have a GPU to themselves if the others can pair up. Other mixed fractions would not always fit.
    alone = 2 * gpus - count if per_gpu == 2 else 0
    shares = {index: (1 - spare) / (1 if at < alone else per_gpu) for at, index in enumerate(large)}
    shares |= {index: spare / len(small) for index in small}
    return [math.floor(shares[index] * _RAYS_STEP) / _RAYS_STEP for index in range(len(sizes))]
