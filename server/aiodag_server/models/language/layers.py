"""This is one rank's share of a decoder layer. Every supported model has this form.

Each rank has some of the heads and some of the MLP's width. Their results are added up after each of the two.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import rms_norm

from aiodag_server.models.language.attention import PagedAttention
from aiodag_server.models.language.rotary import rotate
from aiodag_server.models.language.weights import Weights
from aiodag_server.models.linear import Linear, is_cpu_float, make_linear


def make_norm(weight: torch.Tensor, epsilon: float) -> Callable[[torch.Tensor], torch.Tensor]:
    width = weight.shape[-1]
    if not is_cpu_float(weight):
        return lambda values: rms_norm(values, [width], weight, epsilon)
    # On a CPU torch's own is a dozen operations, which for a single token take longer than attention does.
    scale, floor = weight * math.sqrt(width), torch.tensor(math.sqrt(width * epsilon))
    return lambda values: (values * scale).div_(torch.linalg.vector_norm(values, 2, -1, True).hypot_(floor))


class Layer:
    def __init__(self, model: Any, index: int, weights: Weights) -> None:
        """`model` is transformers' own, without weights. It says which tensors and settings the layer has."""
        config, module, prefix = model.config, model.model.layers[index], f"model.layers.{index}"
        attention, self._weights = module.self_attn, weights
        default_window = config.sliding_window if config.model_type == "mistral" else None
        self.window: int | None = getattr(attention, "sliding_window", default_window)
        self._has_peers = weights.ranks > 1
        self._heads = config.num_attention_heads // weights.ranks
        self._key_heads = config.num_key_value_heads // weights.ranks
        self._width, self._scale, self._epsilon = attention.head_dim, attention.scaling, config.rms_norm_eps
        self._activation = module.mlp.act_fn.forward
        self._before_attention = make_norm(weights.read(f"{prefix}.input_layernorm.weight"), self._epsilon)
        self._before_mlp = make_norm(weights.read(f"{prefix}.post_attention_layernorm.weight"), self._epsilon)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            for_queries, for_keys = (weights.read(f"{prefix}.self_attn.{each}_norm.weight") for each in "qk")
            self._head_norms = torch.stack([for_queries] * self._heads + [for_keys] * self._key_heads)
        self._qkv = self._side_by_side(f"{prefix}.self_attn", attention, ("q_proj", "k_proj", "v_proj"))
        self._output = self._partial(f"{prefix}.self_attn.o_proj", attention.o_proj)
        self._gate_and_up = self._side_by_side(f"{prefix}.mlp", module.mlp, ("gate_proj", "up_proj"))
        self._down = self._partial(f"{prefix}.mlp.down_proj", module.mlp.down_proj)

    def _side_by_side(self, prefix: str, module: Any, names: tuple[str, ...]) -> Linear:
        """Projections of the same input become one, which gives this rank's share of each."""

        def joined(part: str) -> torch.Tensor:
            return torch.cat([self._weights.read(f"{prefix}.{name}.{part}", split=0) for name in names])

        return make_linear(joined("weight"), None if getattr(module, names[0]).bias is None else joined("bias"))

    def _partial(self, prefix: str, module: Any) -> Linear:
        has_bias = module.bias is not None and self._weights.rank == 0  # The sum must have it once.
        weight = self._weights.read(f"{prefix}.weight", split=1)
        return make_linear(weight, self._weights.read(f"{prefix}.bias") if has_bias else None)

    def __call__(
        self, hidden: torch.Tensor, rotations: Any, attend: PagedAttention, cache: torch.Tensor
    ) -> torch.Tensor:
        heads = self._qkv(self._before_attention(hidden)).view(attend.tokens, -1, self._width)
        queries_and_keys = heads.narrow(1, 0, self._heads + self._key_heads)
        if self._head_norms is not None:
            queries_and_keys.copy_(rms_norm(queries_and_keys, [self._width], None, self._epsilon) * self._head_norms)
        rotate(queries_and_keys, *rotations)
        queries, new = heads.split_with_sizes([self._heads, 2 * self._key_heads], 1)
        attended = attend(queries, new, cache, self.window, self._scale)
        hidden = self._summed(self._output(attended)).add_(hidden)
        gate, up = self._gate_and_up(self._before_mlp(hidden)).chunk(2, 1)
        return self._summed(self._down(self._activation(gate) * up)).add_(hidden)

    def _summed(self, partial: torch.Tensor) -> torch.Tensor:
        if self._has_peers:
            dist.all_reduce(partial)
        return partial
