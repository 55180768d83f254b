"""Makes linear layers quicker on a CPU.

torch's own rearranges the weights on every call, which for a few rows is half the work. oneDNN lets that be done once.
"""

import torch


class _PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")  # type: ignore[no-any-return]


def pack_linear_layers(model: torch.nn.Module) -> None:
    """The packed layers are for inference only. Layers that are not float32 on a CPU with oneDNN stay as they are."""
    for name in [name for name, _ in model.named_children()]:
        child = getattr(model, name)
        if type(child) is not torch.nn.Linear:
            pack_linear_layers(child)
        elif child.weight.is_cpu and child.weight.dtype is torch.float32 and torch.backends.mkldnn.is_available():
            setattr(model, name, _PackedLinear(child))
