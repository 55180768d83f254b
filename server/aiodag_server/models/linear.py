"""Makes linear layers, which on a CPU are quicker than torch's own.

torch's rearranges the weights on every call, which for a few rows is half the work. oneDNN lets that be done once.
"""

from collections.abc import Callable

import torch

Linear = Callable[[torch.Tensor], torch.Tensor]


def _can_be_packed(weight: torch.Tensor) -> bool:
    return weight.is_cpu and weight.dtype is torch.float32 and torch.backends.mkldnn.is_available()


def make_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """The layer is for inference only."""
    if not _can_be_packed(weight):
        return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)
    packed, multiply = torch.ops.mkldnn._reorder_linear_weight(weight, None), torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


def pack_linear_layers(model: torch.nn.Module) -> None:
    """Each layer keeps its own weight too, because some models read it directly."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and _can_be_packed(module.weight):
            bias = None if module.bias is None else module.bias.detach()
            module.forward = make_linear(module.weight.detach(), bias)  # type: ignore[assignment,method-assign]
