"""Says which texts may share a forward pass, in which they are padded to the longest."""

from collections.abc import Iterator
from typing import Any

MOST_PADDING = 48
"""A pass of its own costs about as much as this many tokens."""
_PASS_TOKENS = 2048
"""One forward pass takes at most this many tokens, padding included."""
_MIXES_PADDING_IN = ("fnet", "convbert", "funnel", "mobilebert", "nystromformer", "yoso", "canine", "big_bird", "rwkv")
"""Their convolutions, transforms, blocks or states do not heed the mask."""
_FIXED_ROTATIONS = ("default", "linear", "yarn", "llama3")
"""With others, such as longrope, transformers may choose the frequencies by the furthest position in a batch."""


def ignores_padding(config: Any) -> bool:
    """Say whether a text's result is the same however much it is padded."""
    parameters = getattr(config, "rope_parameters", None) or {}
    rotations = (parameters, *(each for each in parameters.values() if isinstance(each, dict)))
    is_fixed = all(each.get("rope_type", "default") in _FIXED_ROTATIONS for each in rotations)
    return is_fixed and config.model_type not in _MIXES_PADDING_IN


def by_length(lengths: list[int], most_padding: int = MOST_PADDING) -> Iterator[list[int]]:
    """Yield groups of indexes. A group's texts are so alike in length that padding costs less than another pass."""
    group: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if group:
            longest = lengths[group[0]]
            padding += longest - lengths[index]
            if padding > most_padding or longest * (len(group) + 1) > _PASS_TOKENS:
                yield group
                group, padding = [], 0
        group.append(index)
    if group:
        yield group
