"""A stage is an actor that holds a run of a causal model's layers."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import aiodag
from aiodag_server.models.attention import ATTENTION_NAME, Span
from aiodag_server.models.checkpoints import BUILDING
from aiodag_server.models.hardware import Hardware, avoid_cudnn_attention, host_memory
from aiodag_server.models.linear import pack_linear_layers
from aiodag_server.models.rotary import Rotary
from aiodag_server.models.rules import read_rules
from aiodag_server.models.sampling import Sampler, Sampling
from aiodag_server.models.weights import read_weights

BATCH_TOKENS = 256
"""A forward pass takes at most this many tokens.

A longer prompt goes in chunks, so that it stalls no other sequence.
"""


class Step(NamedTuple):
    """Every stage must know this much about one step of a sequence."""

    count: int  # type: ignore[assignment]
    """The step has this many new tokens."""
    peers: int
    """Its batch should hold at most this many sequences. It is 0 if there is no other."""
    capacity: int
    """The sequence can come to at most this many tokens."""
    prompt_length: int
    samples: bool = True
    sampling: Sampling | None = None
    prompt: Sequence[int] = ()
    """These two come with the first step that samples."""


@dataclass
class KVCache:
    """A stage keeps one sequence's keys and values here. The last stage also keeps the sequence's sampler."""

    tensor: Any = None
    length: int = 0
    sampler: Sampler | None = None


def _share_of_a_batch(inputs: Any, step: Step, cache: KVCache) -> float:
    return max(step.count / BATCH_TOKENS, 1 / (step.peers or 1))


@aiodag.actor
class Stage:
    """A stage is built as a whole model with fewer layers, which are numbered from 0."""

    def __init__(self, folder: Path, layers: range, hardware: Hardware, actors_in_all: int) -> None:
        avoid_cudnn_attention(hardware)
        config = AutoConfig.from_pretrained(folder)
        is_first, is_last = layers.start == 0, layers.stop == config.num_hidden_layers
        config.num_hidden_layers = len(layers)
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[layers.start : layers.stop]
        with BUILDING, torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=hardware.dtype).eval()
        model.config._attn_implementation = ATTENTION_NAME
        body = model.model
        if not is_first:
            body.embed_tokens = None
        if not is_last:
            body.norm = model.lm_head = None
        # Its buffers are computed, not stored.
        body.rotary_emb = type(body.rotary_emb)(config).to(hardware.device)
        self._rotary = Rotary(body.rotary_emb, config)
        self._rules = read_rules(folder)
        model.load_state_dict(read_weights(folder, model, layers.start, hardware.dtype, hardware.device), assign=True)
        megabytes = sum({each.data_ptr(): each.nbytes for each in model.parameters()}.values()) / 1e6
        pack_linear_layers(model)
        self._body, self._head = body, model.lm_head
        self._hardware, self._actors_in_all = hardware, actors_in_all
        self._cache_shape = (len(layers), 2, config.num_key_value_heads, body.layers[0].self_attn.head_dim)
        print(
            f"Loaded layers {layers.start} to {layers.stop - 1} on {hardware.device}: {megabytes:.0f} MB",
            file=sys.stderr,
        )

    def cache_room(self) -> int:
        """Return how many tokens' keys and values fit this stage's share of the memory."""
        if self._hardware.device == "cuda":
            room = 0.7 * torch.cuda.mem_get_info()[0] * self._hardware.cache_share
        else:
            room = 0.25 * host_memory() / self._actors_in_all
        return int(room / (torch.Size(self._cache_shape).numel() * self._hardware.dtype.itemsize))

    @aiodag.batch(max_size=BATCH_TOKENS, max_cost=1, cost=_share_of_a_batch)
    @torch.inference_mode()
    def forward(self, inputs: list[Any], steps: list[Step], caches: list[KVCache]) -> list[Any]:
        """Take new tokens or the previous stage's hidden states. Return this stage's, or else the next token."""
        body, device = self._body, self._hardware.device
        # A lone sequence is in one stage at a time, which can then have the others' cores too.
        threads = self._hardware.threads if steps[0].peers else self._hardware.threads_alone
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        spans = [self._extend(cache, step) for cache, step in zip(caches, steps, strict=True)]
        if body.embed_tokens is None:
            hidden = torch.cat(inputs).to(device)[None]
        else:
            hidden = body.embed_tokens(torch.tensor([[token for tokens in inputs for token in tokens]], device=device))
        positions = [range(span.position, span.position + span.count) for span in spans]
        rotations = self._rotary(hidden, positions, [step.prompt_length for step in steps])
        for layer in body.layers:
            hidden = layer(hidden, position_embeddings=rotations, spans=spans)
        outputs = list(hidden[0].split([step.count for step in steps]))
        return outputs if self._head is None else self._sample(outputs, steps, caches)

    def _extend(self, cache: KVCache, step: Step) -> Span:
        if cache.tensor is None:
            *outer, width = self._cache_shape
            cache.tensor = torch.empty(
                *outer, step.capacity, width, dtype=self._hardware.dtype, device=self._hardware.device
            )
        cache.length += step.count
        return Span(cache.tensor, cache.length - step.count, step.count)

    def _sample(self, outputs: list[torch.Tensor], steps: list[Step], caches: list[KVCache]) -> list[Any]:
        tokens: list[Any] = [None] * len(steps)
        if sampled := [index for index, step in enumerate(steps) if step.samples]:
            logits = self._head(self._body.norm(torch.stack([outputs[index][-1] for index in sampled]))).float()
            for index, row in zip(sampled, logits, strict=True):
                step, cache = steps[index], caches[index]
                if step.sampling is not None:
                    cache.sampler = Sampler(
                        step.sampling, self._rules, step.prompt, step.capacity, self._hardware.device
                    )
                assert cache.sampler is not None
                try:
                    tokens[index] = cache.sampler.pick(row)
                except RuntimeError as error:  # Its logits overflowed, which need not fail the others.
                    tokens[index] = error
        return tokens
