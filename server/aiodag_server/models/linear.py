"""Makes linear layers for inference that are quicker on a CPU than torch's own, in float32.

torch's rearranges the weights on every call, which for a few rows is half the work. Here that is done once.
"""

from collections.abc import Callable

import torch

Linear = Callable[[torch.Tensor], torch.Tensor]

_PANEL = 32
"""A panel has the weights of this many outputs. With 16 or 48, a single row was slower."""


def is_cpu_float(weight: torch.Tensor) -> bool:
    return weight.is_cpu and weight.dtype is torch.float32


def make_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """This layer suits a decoder, which often has a single row. Each thread reads its own panels from end to end."""
    if not (is_cpu_float(weight) and torch.backends.mkl.is_available()):
        return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)
    outputs, width = weight.shape
    padding = -outputs % _PANEL
    panels = torch.nn.functional.pad(weight, (0, 0, 0, padding)).view(-1, _PANEL, width).transpose(1, 2).contiguous()
    count = len(panels)

    def linear(inputs: torch.Tensor) -> torch.Tensor:
        rows, products = inputs.shape[0], torch.bmm(inputs.expand(count, -1, -1), panels)
        result = products.view(1, -1) if rows == 1 else products.transpose(0, 1).reshape(rows, -1)
        if padding:
            result = result[:, :outputs].contiguous()
        return result if bias is None else result.add_(bias)

    return linear


def pack_linear_layers(model: torch.nn.Module) -> None:
    """This suits an encoder, which has many rows. Each layer keeps its own weight too, because some models read it."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and is_cpu_float(module.weight) and torch.backends.mkldnn.is_available():
            module.forward = _packed(module)  # type: ignore[assignment,method-assign]


def _packed(module: torch.nn.Linear) -> Linear:
    weight = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), None)
    bias = None if module.bias is None else module.bias.detach()
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
