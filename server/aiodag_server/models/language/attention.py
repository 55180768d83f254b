"""Attention for a whole batch over a paged KV cache, as one call of torch's own kernel for each layer.

That kernel takes rectangles. So each chunk is cut into *tiles* of equally many queries, and each tile gathers its
sequence's keys from their blocks. Padding repeats a tile's own last query and last key. It never reads another
sequence's slots or an unwritten one, where a NaN would pass through the mask.
"""

from collections.abc import Collection
from typing import Any

import numpy
import torch
from torch.nn.functional import scaled_dot_product_attention

from aiodag_server.models.language.batches import BLOCK_TOKENS, Batch

_GATHER_COST = 12
"""Gathering a tile's keys costs about as much as attending to them with this many queries."""
_ALIGNMENT = 16
"""A GPU's kernel would copy a mask whose rows were not a multiple of this."""


def to_device(values: Any, device: str) -> torch.Tensor:
    """From pinned memory, the host does not wait for the device."""
    tensor = torch.from_numpy(values)
    return tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _tile_size(counts: Any) -> int:
    longest = int(counts.max())
    sizes = {-(-longest // (1 << halvings)) for halvings in range(longest.bit_length() + 1)}
    return min(sorted(sizes), key=lambda size: int((-(-counts // size)).sum()) * (size + _GATHER_COST))


class PagedAttention:
    """It works out a batch's layout once, for all layers."""

    def __init__(
        self, batch: Batch, windows: Collection[int | None], groups: int, dtype: torch.dtype, device: str
    ) -> None:
        """`windows` are the layers' sliding windows, and `groups` heads of queries share one head of keys."""
        starts, counts = batch.chunks[:, 0], batch.chunks[:, 1]
        self.owners = owners = numpy.repeat(numpy.arange(len(counts)), counts)
        """It gives the chunk of each token."""
        offsets = numpy.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        self.positions = positions = starts[owners] + offsets
        slots = batch.tables[owners, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        self._slots, self._size, self._groups = to_device(slots, device), _tile_size(counts), groups

        begins_a_tile = offsets % self._size == 0
        firsts = numpy.flatnonzero(begins_a_tile)
        lasts = numpy.append(firsts[1:], len(owners)) - 1
        queries = numpy.minimum(firsts[:, None] + numpy.arange(self._size), lasts[:, None])
        if self._size > 1:
            places = (begins_a_tile.cumsum() - 1) * self._size + offsets % self._size
            self._padded, self._unpadded = to_device(queries.ravel(), device), to_device(places, device)
        self.tokens, self._tiles = len(owners), len(firsts)
        tables = to_device(batch.tables[owners[firsts]], device)
        self._keys = {window: self._keys_of(positions[queries], tables, window, dtype, device) for window in windows}

    def _keys_of(
        self, positions: Any, tables: torch.Tensor, window: int | None, dtype: torch.dtype, device: str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the slots that the tiles gather, and the mask. `positions` has a row of queries for each tile."""
        first = numpy.maximum(0, positions[:, :1] + 1 - window) if window else numpy.zeros_like(positions[:, :1])
        width = -(-int((positions[:, -1:] + 1 - first).max()) // _ALIGNMENT) * _ALIGNMENT
        queries = to_device(positions.repeat(self._groups, 1), device)[:, None, :, None]
        keys = to_device(first, device) + torch.arange(width, device=device)
        is_hidden = keys[:, None, None] > queries
        if window:
            is_hidden |= keys[:, None, None] <= queries - window
        mask = torch.zeros(is_hidden.shape, dtype=dtype, device=device).masked_fill_(is_hidden, -torch.inf)
        keys = keys.minimum(queries[:, 0, -1])
        return (tables.gather(1, keys // BLOCK_TOKENS) * BLOCK_TOKENS + keys % BLOCK_TOKENS).ravel(), mask

    def __call__(
        self, queries: torch.Tensor, new: torch.Tensor, cache: torch.Tensor, window: int | None, scale: float
    ) -> torch.Tensor:
        """`new` has each token's heads of keys and then of values, as `cache` has for each slot."""
        cache.index_copy_(0, self._slots, new)
        (slots, mask), tiles, size, (_, both, width) = self._keys[window], self._tiles, self._size, new.shape
        keys, values = cache.index_select(0, slots).view(tiles, -1, both, width).transpose(1, 2).chunk(2, 1)
        # The heads that share keys stand in for more queries, so the keys need not be repeated. `enable_gqa` would
        # do that too, but on a GPU only the math kernel takes it together with a mask.
        if size == 1:  # Every sequence is decoding, so nothing needs to be moved.
            queries = queries.view(tiles, both // 2, -1, width)
            return scaled_dot_product_attention(queries, keys, values, mask, scale=scale).reshape(tiles, -1)
        queries = queries.index_select(0, self._padded).view(tiles, size, both // 2, -1).transpose(1, 2)
        queries = queries.reshape(tiles, both // 2, -1, width)
        output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        return (
            output.reshape(tiles, both // 2, size, -1)
            .transpose(1, 2)
            .reshape(tiles * size, -1)
            .index_select(0, self._unpadded)
        )
