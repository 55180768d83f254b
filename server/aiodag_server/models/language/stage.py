"""A stage is an actor that holds a run of a causal model's layers, and their part of the KV cache."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import aiodag
from aiodag_server.models.checkpoints import BUILDING
from aiodag_server.models.hardware import avoid_cudnn_attention, host_memory
from aiodag_server.models.language.attention import PagedAttention, to_device
from aiodag_server.models.language.batches import BLOCK_TOKENS, Batch, CacheLostError, Hidden, Limits, Picks
from aiodag_server.models.language.layers import Layer, make_norm
from aiodag_server.models.language.rotary import Rotary
from aiodag_server.models.language.rules import read_rules
from aiodag_server.models.language.sampling import Sampler
from aiodag_server.models.language.spec import Spec
from aiodag_server.models.language.weights import Weights
from aiodag_server.models.linear import make_linear

_USUAL_MEMORY = {"cpu": 0.25, "cuda": 0.7}
_MOST_MEMORY = 0.9
"""The cache takes up to this share of the memory if its size is set."""
_BATCH_TOKENS = {"cpu": 256, "cuda": 2048}
_GATHERED_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30}


@aiodag.actor(scalable=False)
class Stage:
    def __init__(self, spec: Spec, index: int, ranks: int) -> None:
        self._hardware = hardware = spec.hardware[index]
        self._spec, self._ranks = spec, ranks
        self._is_last, layers = index == spec.stages - 1, range(*spec.cuts[index : index + 2])
        avoid_cudnn_attention(hardware)
        config, rank = AutoConfig.from_pretrained(spec.folder), dist.get_rank() if ranks > 1 else 0
        with BUILDING, torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        self._rotary = Rotary(type(model.model.rotary_emb)(config), spec, hardware.dtype, hardware.device)
        self._sampler: Sampler | None = None
        with Weights(spec.folder, config.tie_word_embeddings, hardware, rank, ranks) as weights:
            self._layers = [Layer(model, each, weights) for each in layers]
            self._layer_bytes = weights.bytes_read // len(layers)
            self._embedding = None if index else weights.embedding()
            if self._is_last and not rank:  # Only rank 0's result counts.
                self._norm = make_norm(weights.read("model.norm.weight"), config.rms_norm_eps)
                self._head = make_linear(weights.head(self._embedding), None)
                self._sampler = Sampler(read_rules(spec.folder), spec.vocabulary, hardware.device)
        self._width = config.hidden_size
        self._windows = {layer.window for layer in self._layers}
        self._groups = config.num_attention_heads // config.num_key_value_heads
        self._slot_shape = (2 * config.num_key_value_heads // ranks, model.model.layers[0].self_attn.head_dim)
        self._caches: list[torch.Tensor] = []
        """Each layer has one, from the first batch on. By then the other models have taken their memory."""
        self._last_batch: int | None = None
        part = f"layers {layers.start} to {layers.stop - 1}" + (f", rank {rank}," if ranks > 1 else "")
        print(f"Loaded {part} on {hardware.device}: {weights.bytes_read / 1e6:.0f} MB", file=sys.stderr)

    def limits(self) -> Limits:
        hardware = self._hardware
        slot_bytes = torch.Size(self._slot_shape).numel() * hardware.dtype.itemsize
        if hardware.device == "cuda":
            memory = torch.cuda.mem_get_info()[0] * hardware.cache_share
        else:
            memory = host_memory() / self._spec.actors_in_all
        room = memory * (_MOST_MEMORY if self._spec.kv_cache_tokens else _USUAL_MEMORY[hardware.device])
        slots = len(self._caches[0]) if self._caches else int(room / (slot_bytes * len(self._layers)))
        if self._ranks > 1:
            dist.all_reduce(least := torch.tensor(slots), dist.ReduceOp.MIN)
            slots = int(least)
        return Limits(
            cache_tokens=slots // BLOCK_TOKENS * BLOCK_TOKENS,
            batch_tokens=_BATCH_TOKENS[hardware.device],
            gathered_tokens=_GATHERED_BYTES[hardware.device] // slot_bytes,
            # A gathered key is read, written and read again, where a weight is read once.
            free_padding=self._layer_bytes // (3 * slot_bytes),
        )

    @torch.inference_mode()
    def forward(self, batch: Batch, before: Hidden | None, picks: Picks | None = None) -> Any:
        """Take the previous stage's hidden states, and return this stage's. The last stage returns the picks."""
        previous, self._last_batch = self._last_batch, None
        if batch.follows not in (None, previous):
            raise CacheLostError
        device, dtype = self._hardware.device, self._hardware.dtype
        self._allocate(batch.blocks * BLOCK_TOKENS)
        threads = self._hardware.threads_alone if batch.is_alone else self._hardware.threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        hidden = self._input(batch, before)
        attend = PagedAttention(batch, self._windows, self._groups, dtype, device)
        rotations = self._rotary(attend.positions, batch.chunks[attend.owners, 2])
        for layer, cache in zip(self._layers, self._caches, strict=True):
            hidden = layer(hidden, rotations, attend, cache)
        self._last_batch = batch.number
        if not self._is_last:
            return Hidden(hidden)
        if picks is None or self._sampler is None:
            return []
        hidden = hidden.index_select(0, to_device(picks.rows, device))
        return self._sampler(self._head(self._norm(hidden)).float(), picks)

    def _input(self, batch: Batch, before: Hidden | None) -> torch.Tensor:
        device, dtype = self._hardware.device, self._hardware.dtype
        if before is None:
            assert self._embedding is not None
            return self._embedding.index_select(0, to_device(batch.tokens, device))
        hidden: torch.Tensor | None = before.tensor
        if hidden is None:
            hidden = torch.empty(len(batch.tokens), self._width, dtype=dtype, device=device)
        if self._ranks > 1:
            dist.broadcast(hidden, 0)
        return hidden

    def _allocate(self, slots: int) -> None:
        if not self._caches or len(self._caches[0]) != slots:
            self._caches = []
            shape = (len(self._layers), slots, *self._slot_shape)
            self._caches = list(torch.empty(shape, dtype=self._hardware.dtype, device=self._hardware.device))
