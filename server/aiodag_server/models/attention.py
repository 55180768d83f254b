"""This attention takes a packed batch: the new tokens of many sequences in one row, each with its own cache.

Everything else in a layer treats tokens one by one, so prefill and decode share a forward pass with no padding.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ATTENTION_NAME = "aiodag_packed"


@dataclass(frozen=True)
class Span:
    """A span is one sequence's share of a batch."""

    cache: torch.Tensor
    """It is indexed by layer, keys or values, head and position."""
    position: int
    """This is the position of its first new token."""
    count: int


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    spans: list[Span],
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    counts = [span.count for span in spans]
    heads, width = query.shape[1], query.shape[3]
    outputs = []
    for span, queries, new in zip(spans, query.split(counts, 2), torch.cat([key, value]).split(counts, 2), strict=True):
        end = span.position + span.count
        start = max(0, span.position + 1 - sliding_window) if sliding_window else 0
        cache = span.cache[module.layer_idx]
        cache.narrow(2, span.position, span.count).copy_(new)
        keys, values = cache.narrow(2, start, end - start).split(1)
        # The heads that share keys stand in for more positions, so the keys need not be repeated. `enable_gqa` would
        # do that too, but on a GPU only the math kernel takes it together with a mask.
        grouped = queries.reshape(1, keys.shape[1], -1, width)
        mask = None
        if span.count > 1:
            mask = _visible(span.position, start, end, sliding_window, query.device).repeat(heads // keys.shape[1], 1)
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scaling)
        outputs.append(output.reshape(1, heads, span.count, width).transpose(1, 2))
    return torch.cat(outputs, 1), None


def _visible(position: int, start: int, end: int, window: int | None, device: torch.device) -> torch.Tensor:
    distance = torch.arange(position, end, device=device)[:, None] - torch.arange(start, end, device=device)
    return (distance >= 0) & (distance < (window or end))


AttentionInterface.register(ATTENTION_NAME, packed_attention)
